//! What a provider holds, what it is charged for, and what went softly wrong.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use usmpool_ctl::Bytes;

use super::{ProviderHandle, Shared};
use crate::budget::{Bounds, Budget, Ledger, Reservation};
use crate::unwind::lock;
use crate::{Error, ErrorKind, MemoryKind, OutOfMemory, Result, Shortage};

/// A provider's counters. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ProviderStats {
    /// Allocated and not freed, as requested: without the driver's rounding or alignment padding.
    pub allocated: u64,
    /// The most that `allocated` has been since the last reset.
    pub peak: u64,
    /// Freed under the deferred policy, and not yet known to be complete.
    pub deferred: u64,
    /// Calls to the driver that take, return, map or unmap memory, failed ones included.
    pub driver_calls: u64,
    /// Requests that succeeded only after memory was reclaimed.
    pub recoveries: u64,
    /// Frees that the driver failed.
    pub failed_frees: u64,
    /// Blocks that were live when their pool was destroyed.
    pub leaked_blocks: u64,
    /// The size of those blocks.
    pub leaked_bytes: u64,
}

/// A device's budget. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct BudgetStats {
    /// The device's memory.
    pub capacity: u64,
    /// Left to the driver.
    pub headroom: u64,
    /// Held by all the device's providers, deferred frees included.
    pub charged: u64,
    /// What can still be taken, with nothing reclaimed.
    pub room: u64,
}

/// Frees that stay charged. `issued - settled` bytes are outstanding.
#[derive(Default)]
struct Deferred {
    issued: u128,
    settled: u128,
    /// The budget's charge for rounding, which the provider does not count.
    rounding: u64,
}

#[derive(Default)]
pub(super) struct Accounts {
    /// Holds `allocated`.
    ledger: Ledger,
    peak: AtomicU64,
    pub driver_calls: AtomicU64,
    /// The budget charges multiples of this.
    unit: u64,
    /// This provider's part of the budget's holdings.
    charged: AtomicU64,
    deferred: Mutex<Deferred>,
    deferred_bytes: AtomicU64,
    recoveries: AtomicU64,
    failed_frees: AtomicU64,
    leaked_blocks: AtomicU64,
    leaked_bytes: AtomicU64,
}

impl Accounts {
    pub fn new(unit: u64) -> Self {
        Self {
            unit,
            ..Self::default()
        }
    }

    pub fn pause(&self) -> impl Sized {
        self.ledger.pause()
    }

    fn footprint(&self, size: u64) -> u64 {
        size.checked_next_multiple_of(self.unit).unwrap_or(size)
    }
}

/// The size of an allocation as its owner knows it, and as the driver does.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub requested: u64,
    pub padded: u64,
}

impl Charge {
    #[inline]
    pub fn exactly(size: u64) -> Self {
        Self {
            requested: size,
            padded: size,
        }
    }
}

impl Shared {
    /// Reserves `charge`, makes the driver call, and commits or rolls back.
    #[inline]
    pub(super) fn charged<T>(&self, charge: Charge, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let accounts = &self.accounts;
        let limited = match self.limit() {
            Some(limit) => Some(self.reserve_under_limit(charge.requested, limit)?),
            None => None,
        };
        let footprint = accounts.footprint(charge.padded);
        let budgeted = match &self.budget {
            Some(budget) => Some(self.reserve_in_budget(footprint, budget, charge)?),
            None => None,
        };
        accounts.driver_calls.fetch_add(1, Relaxed);
        let value = call().map_err(|error| self.explain_driver_refusal(error, charge))?;
        if let Some(reservation) = budgeted {
            accounts.charged.fetch_add(footprint, Relaxed);
            reservation.commit();
        }
        let allocated = match limited {
            Some(reservation) => reservation.commit(),
            None => accounts.ledger.add(charge.requested),
        };
        if allocated > accounts.peak.load(Relaxed) {
            accounts.peak.fetch_max(allocated, Relaxed);
        }
        Ok(value)
    }

    fn limit_bounds(&self, limit: u64) -> Bounds {
        Bounds {
            ceiling: limit.saturating_sub(self.collect_deferred(false)),
            headroom: 0,
            page: 1,
        }
    }

    fn reserve_under_limit(&self, size: u64, limit: u64) -> Result<Reservation<'_>> {
        let bounds = self.limit_bounds(limit);
        let reserved = self.accounts.ledger.reserve(size, bounds, || None);
        reserved.map_err(|_| {
            let message = format!("provider {:?} would pass its limit", self.name);
            let shortage = self.shortage(size, Some(limit), Shortage::Limit);
            Error::new(ErrorKind::OverLimit, message).with_shortage(shortage)
        })
    }

    fn reserve_in_budget<'a>(
        &self,
        footprint: u64,
        budget: &'a Budget,
        charge: Charge,
    ) -> Result<Reservation<'a>> {
        let reserve = || {
            let free = || self.free_memory();
            budget
                .ledger
                .reserve(footprint, budget.bounds(self.info.page_size), free)
        };
        let reserved = reserve().or_else(|_| {
            collect_deferred_of_all(budget);
            reserve()
        });
        reserved.map_err(|room| {
            let kind = match self.info.kind {
                MemoryKind::Host => ErrorKind::OutOfHostMemory,
                _ => ErrorKind::OutOfDeviceMemory,
            };
            let device = &budget.device;
            let message = format!(
                "out of memory on {} ({} left of {}, after {} of headroom)",
                device.name,
                Bytes(room),
                Bytes(device.capacity),
                Bytes(budget.headroom.load(Relaxed)),
            );
            let limit = budget.ledger.held().saturating_add(room);
            let shortage = self.shortage(charge.requested, Some(limit), Shortage::Budget);
            Error::new(kind, message).with_shortage(shortage)
        })
    }

    #[cold]
    fn explain_driver_refusal(&self, error: Error, charge: Charge) -> Error {
        if !error.is_out_of_memory() || error.shortage().is_some() {
            return error;
        }
        error.with_shortage(self.shortage(charge.requested, None, Shortage::Driver))
    }

    fn shortage(&self, requested: u64, limit: Option<u64>, cause: Shortage) -> OutOfMemory {
        OutOfMemory {
            requested,
            limit,
            live: self.accounts.ledger.held(),
            cached: 0,
            pending: self.accounts.deferred_bytes.load(Relaxed),
            largest_free: 0,
            cause,
        }
    }

    /// Ends the charge for memory that the driver has taken back.
    #[inline]
    pub(super) fn discharge(&self, charge: Charge) {
        self.accounts.ledger.subtract(charge.requested);
        if let Some(budget) = &self.budget {
            budget.ledger.earn(charge.padded, self.info.page_size);
            self.refund_budget(self.accounts.footprint(charge.padded));
        }
    }

    /// Moves memory from allocated to deferred. The budget's charge stays.
    pub(super) fn defer(&self, charge: Charge) {
        let accounts = &self.accounts;
        let mut deferred = lock(&accounts.deferred);
        deferred.issued += u128::from(charge.padded);
        deferred.rounding += accounts.footprint(charge.padded) - charge.padded;
        accounts.deferred_bytes.fetch_add(charge.padded, Relaxed);
        accounts.ledger.subtract(charge.requested);
    }

    /// Ends the charge for deferred frees that are complete, and returns the bytes that are not.
    pub(super) fn collect_deferred(&self, wait: bool) -> u64 {
        let accounts = &self.accounts;
        if accounts.deferred_bytes.load(Relaxed) == 0 {
            return 0;
        }
        // Read first: the provider's figure then covers at least these frees.
        let issued = lock(&accounts.deferred).issued;
        let unfinished = self.backend.ask(|backend| backend.deferred_bytes(wait));
        let settled = issued.saturating_sub(unfinished.unwrap_or(u64::MAX).into());

        let mut deferred = lock(&accounts.deferred);
        let finished = settled.saturating_sub(deferred.settled) as u64;
        deferred.settled += u128::from(finished);
        let left = accounts.deferred_bytes.fetch_sub(finished, Relaxed) - finished;
        self.refund_budget(finished);
        if left == 0 {
            self.refund_budget(std::mem::take(&mut deferred.rounding));
        }
        left
    }

    /// Follows a split or merge, which changes the rounding.
    pub(super) fn recharge(&self, before: [u64; 2], after: [u64; 2]) {
        let Some(budget) = &self.budget else { return };
        let total = |sizes: [u64; 2]| sizes.map(|s| self.accounts.footprint(s)).iter().sum();
        self.accounts.charged.fetch_add(total(after), Relaxed);
        budget.ledger.add(total(after));
        self.refund_budget(total(before));
    }

    /// Never refunds more than this provider was charged, whatever size a caller freed with.
    fn refund_budget(&self, bytes: u64) {
        let Some(budget) = &self.budget else { return };
        let less = |charged: u64| Some(charged.saturating_sub(bytes));
        let (Ok(before) | Err(before)) = self.accounts.charged.fetch_update(Relaxed, Relaxed, less);
        budget.ledger.subtract(bytes.min(before));
    }

    pub(super) fn close_accounts(&self) {
        let left = self.accounts.ledger.held();
        if left > 0 {
            let (name, left) = (&self.name, Bytes(left));
            log::warn!("provider {name:?} was destroyed with {left} still allocated");
        }
        self.refund_budget(u64::MAX);
    }

    fn free_memory(&self) -> Option<u64> {
        self.backend.ask(|backend| backend.free_memory()).flatten()
    }

    /// What the hard limit counts.
    pub(super) fn outstanding(&self) -> u64 {
        let deferred = self.collect_deferred(false);
        self.accounts.ledger.held().saturating_add(deferred)
    }

    pub(super) fn room_under_limit(&self) -> u64 {
        let room = |limit| self.accounts.ledger.room(self.limit_bounds(limit), None);
        self.limit().map_or(u64::MAX, room)
    }

    pub(super) fn room_in_budget(&self) -> u64 {
        let whole_units = |budget: BudgetStats| budget.room - budget.room % self.accounts.unit;
        self.budget_stats().map_or(u64::MAX, whole_units)
    }

    pub(super) fn budget_stats(&self) -> Option<BudgetStats> {
        let budget = self.budget.as_ref()?;
        collect_deferred_of_all(budget);
        let bounds = budget.bounds(self.info.page_size);
        Some(BudgetStats {
            capacity: budget.device.capacity,
            headroom: bounds.headroom,
            charged: budget.ledger.held(),
            room: budget.ledger.room(bounds, self.free_memory()),
        })
    }

    /// Calls no driver, so it is safe anywhere, in a graph capture too.
    pub(super) fn stats(&self) -> ProviderStats {
        let accounts = &self.accounts;
        let allocated = accounts.ledger.held();
        ProviderStats {
            allocated,
            peak: accounts.peak.load(Relaxed).max(allocated),
            deferred: accounts.deferred_bytes.load(Relaxed),
            driver_calls: accounts.driver_calls.load(Relaxed),
            recoveries: accounts.recoveries.load(Relaxed),
            failed_frees: accounts.failed_frees.load(Relaxed),
            leaked_blocks: accounts.leaked_blocks.load(Relaxed),
            leaked_bytes: accounts.leaked_bytes.load(Relaxed),
        }
    }

    pub(super) fn reset_peak(&self) {
        let Accounts { ledger, peak, .. } = &self.accounts;
        peak.store(0, Relaxed);
        peak.fetch_max(ledger.held(), Relaxed);
    }

    #[cold]
    pub(super) fn note_failed_free(&self, size: u64, error: &Error) {
        // A refused address is the caller's mistake, and has its error.
        if error.kind() != ErrorKind::InvalidPointer {
            self.accounts.failed_frees.fetch_add(1, Relaxed);
            let (name, size) = (&self.name, Bytes(size));
            log::warn!("provider {name:?} failed to free {size}: {error}");
        }
    }

    #[cold]
    pub(super) fn note_recovery(&self, size: u64) {
        self.accounts.recoveries.fetch_add(1, Relaxed);
        let (name, size) = (&self.name, Bytes(size));
        log::warn!("provider {name:?} ran out of memory, and found {size} by reclaiming");
    }
}

fn collect_deferred_of_all(budget: &Budget) {
    for provider in budget.providers() {
        provider.collect_deferred(false);
    }
}

impl ProviderHandle {
    /// Its counters. Reading them calls no driver.
    pub fn stats(&self) -> ProviderStats {
        self.0.stats()
    }

    /// Sets the peak to what is allocated now.
    pub fn reset_peak(&self) {
        self.0.reset_peak();
    }

    /// The budget of its device, if it draws on one.
    pub fn budget(&self) -> Option<BudgetStats> {
        self.0.budget_stats()
    }

    /// Counts blocks that were live when their pool was destroyed. The pool logs the warning.
    pub fn note_leak(&self, blocks: u64, bytes: u64) {
        self.0.accounts.leaked_blocks.fetch_add(blocks, Relaxed);
        self.0.accounts.leaked_bytes.fetch_add(bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::SimDevice;

    #[test]
    fn driver_calls_are_counted_past_32_bits() {
        let provider = SimDevice::default().handle(MemoryKind::Device).unwrap();
        let calls = &provider.0.accounts.driver_calls;
        calls.store(u32::MAX.into(), Relaxed);
        let address = provider.allocate(1, 0).unwrap();
        // SAFETY: just allocated.
        unsafe { provider.free(address, 1) }.unwrap();
        assert_eq!(provider.stats().driver_calls, (1 << 32) + 1);
    }
}
