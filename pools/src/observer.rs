//! Watching every call, to record it.

use std::sync::{Arc, PoisonError, RwLock};

use usmpool_providers::{Address, StreamHandle, catch_panic};

use crate::PoolHandle;
use crate::detours::OBSERVED;
use crate::front::Front;
use crate::order::stream_key;

/// The pool that a call went to.
#[derive(Clone, Copy, Debug)]
pub struct PoolInfo<'a> {
    /// Its id.
    pub id: u64,
    /// `arena`, `disjoint`, `proxy` or `custom`.
    pub kind: &'a str,
    /// Its name.
    pub name: &'a str,
}

/// Hears of the calls to pools, on the calling thread and with no lock held. A stream is named by a
/// number that no other live stream has.
pub trait Observer: Send + Sync {
    /// A request for `size` bytes has succeeded.
    fn allocated(
        &self,
        pool: &PoolInfo<'_>,
        address: Address,
        size: u64,
        align: u64,
        stream: Option<u64>,
    );

    /// A request has been refused.
    fn failed(&self, pool: &PoolInfo<'_>, size: u64, align: u64);

    /// A live block is about to be freed.
    fn freed(&self, pool: &PoolInfo<'_>, address: Address, stream: Option<u64>);

    /// Another stream uses a block.
    fn used(&self, pool: &PoolInfo<'_>, address: Address, stream: u64);

    /// The pool has ended, with any blocks that were still live.
    fn destroyed(&self, pool: &PoolInfo<'_>);
}

static OBSERVER: RwLock<Option<Arc<dyn Observer>>> = RwLock::new(None);

fn current() -> Option<Arc<dyn Observer>> {
    OBSERVER
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .clone()
}

/// Sets the observer of every pool, those created later too, or ends it.
pub fn observe_all(observer: Option<Arc<dyn Observer>>) {
    let previous = std::mem::replace(
        &mut *OBSERVER.write().unwrap_or_else(PoisonError::into_inner),
        observer,
    );
    drop(previous);
    crate::owner::open_pools()
        .iter()
        .map(PoolHandle::front)
        .for_each(Front::follow_observer);
}

impl Front {
    #[inline]
    pub fn tell_freed(&self, address: Address, stream: Option<&StreamHandle>) {
        self.tell(|observer, pool| {
            if self.pool.usable_size(address).is_some() {
                observer.freed(pool, address, stream.map(|it| stream_key(it) as u64));
            }
        });
    }

    #[inline]
    pub fn tell(&self, news: impl FnOnce(&dyn Observer, &PoolInfo<'_>)) {
        if self.backing.detours.any(OBSERVED)
            && let Some(observer) = current()
        {
            let pool = PoolInfo {
                id: self.backing.identity.id(),
                kind: self.kind,
                name: self.backing.name(),
            };
            let told = catch_panic("an observer", || {
                news(&*observer, &pool);
                Ok(())
            });
            told.unwrap_or_else(|error| log::warn!("{error}"));
        }
    }

    pub fn follow_observer(&self) {
        // If the observer changes in between, the one who changed it comes here too.
        while let observed = current().is_some()
            && observed != self.backing.detours.any(OBSERVED)
        {
            self.backing.detours.set(OBSERVED, observed);
        }
    }
}
