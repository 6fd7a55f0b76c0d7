//! A provider ends on its last user's thread, before that user goes on to destroy the context. Its
//! siblings and ctl only visit.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

use super::Shared;
use crate::budget::Activity;

/// The wait for visitors ends after about two seconds, since one of them may be this very thread.
const PAUSE: Duration = Duration::from_micros(200);
const PAUSES: u32 = 10_000;

pub(super) struct Owner(ManuallyDrop<Arc<Shared>>);

impl Owner {
    pub fn first(shared: Arc<Shared>) -> Self {
        Self(ManuallyDrop::new(shared))
    }
}

impl Clone for Owner {
    fn clone(&self) -> Self {
        self.handles.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Deref for Owner {
    type Target = Shared;

    #[inline]
    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut shared = unsafe { ManuallyDrop::take(&mut self.0) };
        if shared.handles.fetch_sub(1, AcqRel) > 1 || Activity::is_any_running() {
            return;
        }
        for _ in 0..PAUSES {
            let Err(visited) = Arc::try_unwrap(shared) else {
                return;
            };
            shared = visited;
            std::thread::sleep(PAUSE);
        }
    }
}
