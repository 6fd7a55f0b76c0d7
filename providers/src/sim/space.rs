//! Made-up addresses, which no two simulated devices of a process share.

use std::collections::VecDeque;
use std::sync::{LazyLock, Mutex};

use super::Span;
use crate::gaps::Gaps;
use crate::unwind::lock;

/// They begin `0xffff` like Level Zero's, but lie below those that the real driver hands out.
const ALL: Span = 0xffff_0001_0000_0000..0xffff_8000_0000_0000;
const SEGMENT: u64 = 16 << 30;
/// A device claims at least this much at once. Pools break ties by address, so the order of its
/// segments must not depend on what other devices do meanwhile.
const CLAIM: u64 = 8 * SEGMENT;
const QUARANTINE: usize = 64;

static UNCLAIMED: LazyLock<Mutex<Gaps>> = LazyLock::new(|| {
    let mut gaps = Gaps::default();
    gaps.give(ALL);
    Mutex::new(gaps)
});

/// One device's addresses. It claims them as it needs them, and keeps them until it is dropped.
#[derive(Default)]
pub(super) struct Space {
    claimed: Vec<Span>,
    /// The end of the last claim, from which the next segments come.
    untouched: Span,
    free: Gaps,
    resting: VecDeque<Span>,
}

impl Space {
    pub fn take(&mut self, size: u64, align: u64) -> Option<Span> {
        self.free.take(size, align).or_else(|| {
            let length = size.checked_add(align)?.checked_next_multiple_of(SEGMENT)?;
            if self.untouched.end - self.untouched.start < length {
                self.untouched = lock(&UNCLAIMED).take(length.max(CLAIM), SEGMENT)?;
                self.claimed.push(self.untouched.clone());
            }
            let start = self.untouched.start;
            self.untouched.start += length;
            self.free.give(start..start + length);
            self.free.take(size, align)
        })
    }

    pub fn give(&mut self, span: Span, at_once: bool) {
        // Huge ranges would use up the addresses while they rested.
        if at_once || span.end - span.start > SEGMENT {
            return self.free.give(span);
        }
        self.resting.push_back(span);
        if self.resting.len() > QUARANTINE
            && let Some(rested) = self.resting.pop_front()
        {
            self.free.give(rested);
        }
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        let mut unclaimed = lock(&UNCLAIMED);
        self.claimed.drain(..).for_each(|span| unclaimed.give(span));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_devices_do_not_change_where_an_allocation_goes() {
        let [mut older, mut space, mut newer] = [(); 3].map(|()| Space::default());
        older.take(1, 1).unwrap();
        let first = space.take(SEGMENT - 1, 1).unwrap();
        newer.take(1, 1).unwrap();
        drop(older);
        assert_eq!(space.take(SEGMENT - 1, 1).unwrap().start, first.end);
    }
}
