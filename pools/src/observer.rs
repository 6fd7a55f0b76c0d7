//! Watching every call, to record it.

use std::sync::{Arc, PoisonError, RwLock};

use usmpool_providers::Address;

use crate::PoolHandle;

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

pub(crate) fn current() -> Option<Arc<dyn Observer>> {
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
        .for_each(crate::front::Front::follow_observer);
}
