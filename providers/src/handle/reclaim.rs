//! Memory that can be had back: pools' idle memory, deferred frees, and frees that failed.
//!
//! A provider's *siblings* are the other providers that have memory on its device.

use std::sync::{Arc, Weak};

use super::public::ProviderHandle;
use super::retry::Abandoned;
use super::shared::Shared;
use crate::budget::{Activity, Busy};
use crate::sync::Gate;
use crate::{Effort, Reclaim, Registration};

impl ProviderHandle {
    /// Sets or lifts the hard limit. Pools release idle memory above it; live memory stays.
    pub fn set_limit(&self, limit: Option<u64>) {
        self.0.set_limit(limit);
    }

    /// The largest request that the limit and the budget still allow, with nothing reclaimed.
    pub fn room(&self) -> u64 {
        let room = self.0.room_under_limit().min(self.0.room_in_budget(0));
        self.info().largest_within(room)
    }

    /// The same as [`room`](Self::room), once every pool had released its idle memory.
    #[doc(hidden)]
    pub fn room_after_reclaim(&self) -> u64 {
        self.0.room_after_reclaim(0)
    }

    /// The same, with more bytes released that no pool reports as idle yet.
    #[doc(hidden)]
    pub fn room_after_reclaim_with(&self, also_idle: u64) -> u64 {
        self.0.room_after_reclaim(also_idle)
    }

    /// Whether a request for `size` bytes would succeed now, if idle memory were released for it.
    /// It allocates and releases nothing.
    pub fn fits(&self, size: u64) -> bool {
        self.0.fits(size)
    }

    /// Whether the limit and the budget would allow `size` bytes if nothing else were held.
    #[doc(hidden)]
    pub fn could_ever_fit(&self, size: u64) -> bool {
        self.footprint(size) <= self.0.ceiling()
    }

    /// Lets the provider ask a pool for memory, until the result is dropped.
    #[doc(hidden)]
    pub fn register(&self, pool: Weak<dyn Reclaim>) -> Registration {
        self.0.pools.register(pool)
    }

    /// Asks the pools whose memory would help (this provider's, then its device's) for `bytes`; with
    /// [`Effort::Wait`] it also finishes deferred frees. Returns the bytes released. It never recurses.
    pub fn release(&self, bytes: u64, effort: Effort) -> u64 {
        self.0.release(bytes, effort)
    }
}

impl Shared {
    pub(super) fn siblings(&self) -> impl Iterator<Item = Arc<Gate<Self>>> {
        let all = self.budget.iter().flat_map(|budget| budget.providers());
        all.filter(|other| !Arc::ptr_eq(other, &self.gate))
    }

    /// Sums a figure over this provider and its siblings.
    fn total_on_device(&self, own: u64, figure: impl Fn(&Self) -> u64) -> u64 {
        (self.siblings().filter_map(|other| other.visit(&figure))).fold(own, u64::saturating_add)
    }

    pub(super) fn release(&self, bytes: u64, effort: Effort) -> u64 {
        // Siblings' memory is no help while this provider's own limit is tighter than the budget.
        let siblings_help = self.accounts.limit.get().is_none()
            || self.room_in_budget(0) <= self.room_under_limit();
        let Some(busy) = Activity::Reclaim.begin() else {
            return 0;
        };
        let mut released = self.release_own(bytes, effort, &busy);
        for other in self.siblings().take_while(|_| siblings_help) {
            if released >= bytes {
                break;
            }
            let more = other.visit(|other| other.release_own(bytes - released, effort, &busy));
            released = released.saturating_add(more.unwrap_or(0));
        }
        released
    }

    fn release_own(&self, bytes: u64, effort: Effort, busy: &Busy) -> u64 {
        let mut released = self.retry_abandoned();
        let deferred = self.stats().deferred;
        let wanted = bytes.saturating_sub(released);
        released = released.saturating_add(self.pools.reclaim(wanted, effort, busy));
        let left = self.collect_deferred(effort == Effort::Wait);
        // What a pool released under the deferred policy is not back until it completes.
        released.saturating_add(deferred).saturating_sub(left)
    }

    pub(super) fn set_limit(&self, limit: Option<u64>) {
        self.accounts.limit.set(limit);
        let excess = self.outstanding().saturating_sub(limit.unwrap_or(u64::MAX));
        if excess > 0
            && let Some(busy) = Activity::Reclaim.begin()
        {
            self.release_own(excess, Effort::Idle, &busy);
        }
    }

    /// What this provider's pools could release, or `None` from within a reclaim.
    pub(super) fn idle_in_pools(&self) -> Option<u64> {
        self.total_in_pools(|pool| pool.reclaimable())
    }

    fn total_in_pools(&self, figure: fn(&dyn Reclaim) -> u64) -> Option<u64> {
        Some(self.pools.total(figure, &Activity::Reclaim.begin()?))
    }

    /// A figure that falls with every free on the device, whether to a pool or to a provider.
    pub(super) fn in_use_on_device(&self) -> u64 {
        let of = |provider: &Self| {
            let in_pools = provider.total_in_pools(|pool| pool.in_use()).unwrap_or(0);
            in_pools.saturating_add(provider.accounts.limit.held())
        };
        self.total_on_device(of(self), of)
    }

    pub(super) fn fits(&self, size: u64) -> bool {
        (1..=self.largest_request()).contains(&size) && size <= self.room_after_reclaim(0)
    }

    fn room_after_reclaim(&self, also_idle: u64) -> u64 {
        let recoverable = |provider: &Self| {
            let idle = provider.idle_in_pools().unwrap_or(0);
            idle.saturating_add(provider.collect_deferred(false))
        };
        let own = recoverable(self).saturating_add(also_idle);
        let all = self.total_on_device(own, |other| self.gain_from(other, recoverable(other)));
        let kept = self.outstanding().saturating_sub(own);
        let limit = self.accounts.limit.get();
        let under_limit = limit.map_or(u64::MAX, |limit| limit.saturating_sub(kept));
        (self.info).largest_within(under_limit.min(self.room_in_budget(all)))
    }

    /// Tries again the frees that failed, and returns the bytes freed.
    fn retry_abandoned(&self) -> u64 {
        let mut freed = 0;
        for (memory, size) in self.abandoned.drain() {
            // SAFETY: the owner gave it up, and its free failed, so it is still allocated.
            let outcome = unsafe {
                match memory {
                    Abandoned::Allocation(address) => self.free(address, size, self.free_policy()),
                    Abandoned::Chunk(chunk) => self.destroy_chunk(chunk, size),
                    Abandoned::HostChunk(chunk) => self.destroy_host_chunk(chunk, size),
                    Abandoned::Range(address) => (self.uncounted(|it| it.unreserve(address, size)))
                        .map(|()| self.abandoned.return_place()),
                }
            };
            match outcome {
                Ok(()) if matches!(memory, Abandoned::HostChunk(_) | Abandoned::Range(_)) => {}
                Ok(()) => freed += self.info.footprint(size),
                Err(_) => self.abandoned.push(memory, size),
            }
        }
        freed
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.retry_abandoned();
        self.collect_deferred(true);
        self.close_accounts();
    }
}
