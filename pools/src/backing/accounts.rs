//! The bytes that a pool holds, and its limit. Both count the driver's whole pages.

#![forbid(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use usmpool_providers::{Error, ErrorKind, OutOfMemory, Result, Shortage};

use super::Backing;

/// After growing by this much, the pool has something worth decaying.
const WORTH_DECAYING: u64 = 1 << 20;

static WATCHER: OnceLock<fn(u64, bool, u64)> = OnceLock::new();

/// Has `watcher` called whenever a pool has taken memory from its provider or given some back, until the
/// pool ends. It gets the pool's id, whether the pool grew, and the bytes that it now holds. It must not
/// call a pool. Only the first watcher counts.
pub fn watch_holdings(watcher: fn(u64, bool, u64)) {
    WATCHER.get_or_init(|| watcher);
}

impl Backing {
    /// Bytes taken from the provider.
    pub fn held(&self) -> u64 {
        self.lanes.totals.limit.held()
    }

    /// Bytes held, overflow included, and not in a live block. Linear in the lanes.
    pub fn cached(&self) -> u64 {
        let usage = self.lanes.usage();
        (usage.held + self.overflow.bytes()).saturating_sub(usage.in_use)
    }

    pub(crate) fn limit(&self) -> Option<u64> {
        self.lanes.totals.limit.get()
    }

    pub(crate) fn set_limit(&self, limit: Option<u64>) {
        self.lanes.totals.limit.set(limit);
    }

    /// The bytes that the pool's own limit still allows.
    pub(crate) fn room(&self) -> u64 {
        self.lanes.totals.limit.room(0)
    }

    /// The room once `released` bytes have gone. A limit that was lowered may be below what is held.
    pub(crate) fn room_without(&self, released: u64) -> u64 {
        let kept = self.held().saturating_sub(released);
        (self.limit()).map_or(u64::MAX, |limit| limit.saturating_sub(kept))
    }

    /// Runs `take` with `bytes` set aside under the limit, and counts them as held if it succeeds. If only
    /// other threads' requests are in the way, it first waits to see whether they do.
    pub(crate) fn charge<T>(&self, bytes: u64, take: impl FnOnce() -> Result<T>) -> Result<T> {
        self.charge_more(bytes, take)
            .inspect(|_| self.tell_watcher(true))
    }

    /// The same from within a `take`, whose one allocation has turned out larger.
    pub(super) fn charge_more<T>(&self, bytes: u64, take: impl FnOnce() -> Result<T>) -> Result<T> {
        let reserved = self.lanes.totals.limit.reserve(bytes, 0);
        let reservation = reserved.map_err(|limit| self.over_limit(bytes, limit))?;
        let taken = take()?;
        self.change_held(|| _ = reservation.commit(bytes));
        if bytes >= WORTH_DECAYING {
            self.watch_clock();
        }
        Ok(taken)
    }

    pub(crate) fn discharge(&self, bytes: u64) {
        self.change_held(|| self.lanes.totals.limit.subtract(bytes));
        self.released.fetch_add(bytes, Relaxed);
        self.tell_watcher(false);
    }

    fn tell_watcher(&self, grew: bool) {
        if let Some(watcher) = WATCHER.get() {
            watcher(self.record.id(), grew, self.held());
        }
    }

    /// Follows a split or a merge, which changes the rounding to pages.
    pub(super) fn recharge(&self, before: u64, after: u64) {
        self.change_held(|| {
            self.lanes.totals.limit.add(after);
            self.lanes.totals.limit.subtract(before);
        });
    }

    /// Bytes ever returned to the provider.
    pub(crate) fn released(&self) -> u64 {
        self.released.load(Relaxed)
    }

    fn change_held(&self, change: impl FnOnce()) {
        let (lane, _locked) = self.lanes.enter();
        lane.counters.change_held(&self.lanes.totals, change);
    }

    /// If recovery fails too, it fills in the figures.
    #[cold]
    fn over_limit(&self, requested: u64, limit: u64) -> Error {
        let shortage = OutOfMemory {
            requested,
            limit: Some(limit),
            live: 0,
            cached: 0,
            pending: 0,
            largest_free: 0,
            cause: Shortage::Limit,
        };
        let message = format_args!("pool {:?} would pass its limit", self.name);
        Error::new(ErrorKind::OverLimit, message).with_shortage(shortage)
    }
}
