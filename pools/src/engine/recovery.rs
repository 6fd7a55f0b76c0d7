//! What a pool adds to the provider's steps before a refusal, and what it says if they fail.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use usmpool_ctl::Bytes;
use usmpool_providers::{
    Effort, Error, ErrorKind, OutOfMemory, Reclaim, Requester, Result, Shortage,
};

use super::PoolCore;
use crate::base::HostUse;
use crate::stream::HostWait;

/// How tightly an attempt places the block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// With the pool's usual rounding and spare room.
    Usual,
    /// Any fit, and no spare byte.
    Exact,
    /// The same, with host memory for what the device lacks.
    Host(HostUse),
}

struct Refused<'a, F> {
    core: &'a PoolCore,
    size: u64,
    attempt: F,
}

impl<T, F: Fn(Need) -> Result<T>> Requester for Refused<'_, F> {
    type Granted = T;

    fn try_again(&mut self) -> Result<T> {
        (self.attempt)(Need::Usual).or_else(|error| {
            match error.is_shortage() || error.kind() == ErrorKind::TooLarge {
                true => (self.attempt)(Need::Exact),
                false => Err(error),
            }
        })
    }

    fn release_own(&mut self, effort: Effort) -> Result<bool> {
        let core = self.core;
        let mut waited = false;
        if effort == Effort::Wait {
            let pending = core.streams.known_pending_bytes();
            waited = core.backing.releases.wait();
            core.streams.wait_for_awaitable()?;
            waited |= core.streams.known_pending_bytes() < pending;
        }
        Ok(core.trim_device(0).unwrap_or(0) != 0 || waited)
    }

    fn may_release(&self) -> bool {
        !self.core.backing.is_capturing()
    }

    fn is_at_own_limit(&self) -> bool {
        let backing = &self.core.backing;
        backing.room() < backing.provider().footprint(self.size)
    }
}

impl PoolCore {
    /// Frees what can be freed and tries again, if `error` is for want of memory.
    #[cold]
    pub(super) fn recover<T>(
        &self,
        size: u64,
        mut error: Error,
        attempt: impl Fn(Need) -> Result<T>,
    ) -> Result<T> {
        let provider = self.backing.provider();
        let on_device = size.saturating_sub(self.backing.overflow.most());
        let is_hopeless = on_device > self.backing.held()
            && ((self.backing.limit()).is_some_and(|limit| provider.footprint(on_device) > limit)
                || !provider.could_ever_fit(on_device));
        // The request has been checked, so what is too large is the pool's rounding or padding.
        if error.kind() == ErrorKind::TooLarge {
            error = match attempt(Need::Exact) {
                Ok(granted) => return Ok(granted),
                Err(again) => again,
            };
        }
        if !error.is_shortage() {
            return Err(error);
        }
        if is_hopeless {
            return Err(self.explain(size, error).never_fits());
        }
        if let Some(granted) = self.continue_overflow(size, &attempt) {
            return Ok(granted);
        }
        let mut request = Refused {
            core: self,
            size,
            attempt: &attempt,
        };
        let recovered = match provider.recover(size, error, &mut request) {
            Ok(recovered) => recovered,
            Err(error) => return self.overflow_or_refuse(self.explain(size, error), &attempt),
        };
        // Taking less than usual near a limit is no fault.
        if recovered.reclaimed {
            self.recoveries.fetch_add(1, Relaxed);
            let (name, size) = (self.backing.name(), Bytes(size));
            log::warn!("pool {name:?} ran out of memory for {size}, and recovered");
        }
        Ok(recovered.granted)
    }

    /// Adds the pool's figures and the true cause to a refusal.
    fn explain(&self, requested: u64, error: Error) -> Error {
        // One with no figures is not about the pool's memory, but about the host's for the pool's tables.
        let Some(&OutOfMemory { limit, cause, .. }) = error.shortage() else {
            return error;
        };
        let stats = self.known_stats();
        let free = stats.cached - stats.pending;
        let room = match cause {
            // The accounts promise room that the driver does not give.
            Shortage::Driver => 0,
            _ => self.backing.room().min(self.backing.provider().room()),
        };
        let would_fit_in = |bytes: u64| bytes.saturating_add(room) >= requested;
        // The driver's rounding to pages counts as cached, but no placement could use it.
        let usable = free.saturating_sub(self.backing.page_rounding());
        let cause = if self.backing.is_capturing() && would_fit_in(usable + stats.pending) {
            Shortage::Capture
        } else if usable != 0 && would_fit_in(usable) {
            Shortage::Fragmentation
        } else {
            cause
        };
        let shortage = OutOfMemory {
            requested,
            limit,
            live: stats.in_use,
            cached: free,
            pending: stats.pending,
            largest_free: self.pool.largest_free(),
            cause,
        };
        error.with_shortage(shortage)
    }

    /// Whether a request would succeed now without overflow, if need be by waiting and by releasing idle memory.
    pub fn fits(&self, size: u64) -> bool {
        let provider = self.backing.provider();
        if provider.check(size, 0).is_err() || self.is_suspended() {
            return false;
        }
        let (mut needed, mut becomes_idle) = (provider.footprint(size), 0);
        if let Some(heap) = &self.heap {
            needed = provider.footprint(heap.request(size, 0).size);
            if needed <= self.backing.room().min(provider.room()) {
                return true;
            }
            // Only with finished frees collected and the thread caches drained does it show what is idle.
            // Neither releases anything.
            self.streams.poll(HostWait::Avoided);
            let _ = self.pool.trim(u64::MAX);
            let outlook = self.streams.outlook(heap, size);
            (needed, becomes_idle) = (outlook.growth, outlook.becomes_idle);
        }
        let idle = self.streams.idle_bytes_with(becomes_idle);
        // The provider counts only what is idle now.
        let uncounted = idle.saturating_sub(self.streams.idle_bytes());
        let room = self.backing.room_without(idle);
        needed <= room.min(provider.room_after_reclaim_with(uncounted)) || self.pool.can_serve(size)
    }
}

impl Reclaim for PoolCore {
    fn reclaim(&self, bytes: u64, effort: Effort) -> u64 {
        let before = self.backing.released();
        // The budget has no use for an error: it goes by what was released.
        let _ = self.release(bytes);
        if effort == Effort::Wait && self.backing.released() - before < bytes {
            self.backing.releases.wait();
            let _ = self.streams.wait_for_pending().and(self.release(bytes));
        }
        self.backing.released() - before
    }

    fn reclaimable(&self) -> u64 {
        self.streams.idle_bytes()
    }

    fn in_use(&self) -> u64 {
        self.backing.lanes.usage().in_use
    }
}
