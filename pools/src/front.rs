//! What every kind of pool shares: argument checks, decay, observers and the end of its life.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use usmpool_ctl::Bytes;
use usmpool_providers::{Address, Result, StreamHandle, catch_panic};

use crate::arena::Request;
use crate::arena::Store;
use crate::detours::{self, CAPTURING, LEAKING, OBSERVED, ORDERED, SWEEP, WATCHED};
use crate::heap::GRANULE;
use crate::lock::{Lock, ORDER};
use crate::map::{FREE, LIVE, SLABS};
use crate::observer::{self, Observer, PoolInfo};
use crate::order::{Book, stream_key};
use crate::pool::ensure;
use crate::slab::Quick;
use crate::{Backing, Leak, Pool, PoolStats};

/// Every provider can align this far.
const COMMON_ALIGN: u64 = 4096;

pub(crate) struct Front {
    pub quick: Quick,
    pub pool: Box<dyn Pool>,
    /// The heap of large blocks, where the pool has one: it can hold pending memory itself.
    pub heap: Option<Arc<Store>>,
    pub backing: Arc<Backing>,
    pub kind: &'static str,
    pub book: Lock<Book, ORDER>,
    pub recoveries: AtomicU64,
}

impl Front {
    /// Whether a request needs no closer check and no detour.
    #[inline(always)]
    pub fn is_routine(&self, size: u64, align: u64, detours: u32) -> bool {
        size.wrapping_sub(1) < self.backing.provider().largest_request()
            && align & align.wrapping_sub(1) == 0
            && align <= COMMON_ALIGN
            && !self.backing.detours.any(detours)
    }

    #[inline(always)]
    pub fn allocate(&self, size: u64, align: u64) -> Result<Address> {
        let backing = &*self.backing;
        if let Some(class) = self.quick.class_for(size, align)
            && !backing.detours.any(detours::OF_SMALL_ALLOCATE)
            && let Some((address, ticks)) = backing.lanes.allocate_quickly(class)
        {
            return self.after_tick(ticks, address);
        }
        self.allocate_otherwise(size, align)
    }

    #[inline(always)]
    fn after_tick(&self, ticks: bool, address: Address) -> Result<Address> {
        Ok(if ticks { self.tick(address) } else { address })
    }

    /// Passes the address through, so that the fast path keeps nothing across a call.
    #[cold]
    #[inline(never)]
    fn tick(&self, address: Address) -> Address {
        self.backing.tick();
        address
    }

    #[inline(never)]
    fn allocate_otherwise(&self, size: u64, align: u64) -> Result<Address> {
        if !self.is_routine(size, align, detours::OF_ALLOCATE) {
            return self.allocate_with_care(size, align);
        }
        if let Some((heap, request)) = self.heap_request(size, align)
            && !heap.turns_away()
            && let Some(block) = heap.reuse(&request)
        {
            self.backing.note_allocated(block.size);
            return Ok(block.address);
        }
        self.pool
            .allocate(size, align)
            .or_else(|error| self.recover_plain(size, align, error))
    }

    /// The heap and its request, if such a block would come from there.
    #[inline(always)]
    pub fn heap_request(&self, size: u64, align: u64) -> Option<(&Store, Request)> {
        let heap = self
            .heap
            .as_deref()
            .filter(|heap| size.max(align) > GRANULE || heap.serves_all())?;
        Some((heap, heap.request(size, align)))
    }

    #[inline(always)]
    pub fn unpark(&self, address: Address) -> Result<Address> {
        match SLABS
            .likely(address)
            .and_then(|slab| self.backing.lanes.unpark_quickly(slab, address))
        {
            Some(ticks) => self.after_tick(ticks, address),
            None => self.pool.unpark(address).map(|()| address),
        }
    }

    #[cold]
    fn recover_plain(
        &self,
        size: u64,
        align: u64,
        error: usmpool_providers::Error,
    ) -> Result<Address> {
        self.recover(size, error, |need| self.attempt(size, align, need))
    }

    #[inline(never)]
    fn allocate_with_care(&self, size: u64, align: u64) -> Result<Address> {
        self.with_care(size, align, None, false, || {
            let finished = self
                .backing
                .detours
                .any(ORDERED)
                .then(|| self.allocate_finished(size, align))
                .flatten();
            let allocated = finished.map_or_else(|| self.pool.allocate(size, align), Ok);
            Ok((
                allocated.or_else(|error| self.recover_plain(size, align, error))?,
                (),
            ))
        })
        .map(|(address, ())| address)
    }

    /// Runs `allocate` after the checks and any decay that is due, and tells the observer.
    pub fn with_care<T>(
        &self,
        size: u64,
        align: u64,
        stream: Option<&StreamHandle>,
        ordered: bool,
        allocate: impl FnOnce() -> Result<(Address, T)>,
    ) -> Result<(Address, T)> {
        let outcome = self
            .backing
            .provider()
            .check(size, align)
            .and_then(|()| allocate());
        // Afterwards, so that memory which this very request needs is not released first.
        if self.backing.detours.take(SWEEP) {
            self.sweep(ordered);
        }
        self.tell(|observer, pool| match &outcome {
            Ok((address, _)) => observer.allocated(
                pool,
                *address,
                size,
                align,
                stream.map(|it| stream_key(it) as u64),
            ),
            Err(_) => observer.failed(pool, size, align),
        });
        outcome
    }

    /// # Safety
    ///
    /// Nothing uses the block any more, but for streams whose use was recorded.
    #[inline(always)]
    pub unsafe fn free(&self, address: Address) -> Result<()> {
        let Some(slab) = SLABS.likely(address) else {
            // SAFETY: the caller's promise.
            return unsafe { self.free_large(address) };
        };
        let backing = &*self.backing;
        if !backing.detours.any(detours::OF_FREE)
            && backing.lanes.end_quickly(slab, address, FREE).is_some()
        {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.free_otherwise(address) }
    }

    #[inline(never)]
    unsafe fn free_large(&self, address: Address) -> Result<()> {
        let heap = self
            .heap
            .as_ref()
            .filter(|_| !self.backing.detours.any(detours::OF_FREE));
        let Some(size) = heap.and_then(|heap| heap.free(address, LIVE, false)) else {
            // SAFETY: the caller's promise.
            return unsafe { self.free_otherwise(address) };
        };
        self.backing.note_freed(size);
        Ok(())
    }

    #[inline(never)]
    unsafe fn free_otherwise(&self, address: Address) -> Result<()> {
        if self.backing.detours.any(detours::OF_FREE)
            && let Some(held) = self.divert_free(address)
        {
            return held;
        }
        // SAFETY: the caller's promise.
        unsafe { self.pool.free(address) }
    }

    #[cold]
    fn divert_free(&self, address: Address) -> Option<Result<()>> {
        self.tell_freed(address, None);
        self.backing
            .detours
            .any(WATCHED | CAPTURING)
            .then(|| self.hold_if_watched(address))
            .flatten()
    }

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
            && let Some(observer) = observer::current()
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
        while let observed = observer::current().is_some()
            && observed != self.backing.detours.any(OBSERVED)
        {
            self.backing.detours.set(OBSERVED, observed);
        }
    }

    pub fn sweep(&self, ordered: bool) {
        if !self.backing.is_frozen()
            && let Some(sweep) = self.backing.schedule.sweep(ordered)
        {
            self.poll_in_passing(ordered);
            self.pool.decay(&sweep);
        }
    }

    /// Returns the bytes released.
    pub fn trim(&self, keep: u64) -> Result<u64> {
        if self.backing.is_frozen() {
            return Ok(0);
        }
        let before = self.backing.released();
        self.poll(false);
        self.pool.trim(keep)?;
        Ok(self.backing.released() - before)
    }

    pub fn release(&self, bytes: u64) -> Result<u64> {
        self.trim(self.backing.cached().saturating_sub(bytes))
    }

    pub fn reserve(&self, bytes: u64) -> Result<()> {
        let provider = self.backing.provider();
        if bytes > provider.info().total_memory {
            return provider.check(bytes, 0);
        }
        self.pool
            .reserve(bytes)
            .or_else(|error| self.recover(bytes, error, |_| self.pool.reserve(bytes)))
    }

    pub fn set_limit(&self, limit: Option<u64>) {
        self.backing.set_limit(limit);
        if let Some(excess @ 1..) = limit.map(|limit| self.backing.held().saturating_sub(limit)) {
            // A failure has been counted, and the limit holds for growth either way.
            let _ = self.release(excess);
        }
    }

    pub fn stats(&self) -> PoolStats {
        let usage = self.backing.lanes.usage();
        let cached = usage.held.saturating_sub(usage.in_use);
        PoolStats {
            in_use: usage.in_use,
            in_use_peak: usage.in_use_peak,
            held: usage.held,
            held_peak: usage.held_peak,
            cached,
            cached_peak: usage.cached_peak,
            pending: self.pending_bytes().min(cached),
            live_blocks: usage.allocations.saturating_sub(usage.frees),
            allocations: usage.allocations,
            recoveries: self.recoveries.load(Relaxed),
            failed_frees: self.backing.failed_frees.load(Relaxed),
            fallbacks: self.backing.fallbacks.load(Relaxed),
        }
    }

    pub fn check(&self) -> Result<()> {
        self.pool.check()?;
        let stats = self.stats();
        let regions: u64 = self
            .backing
            .regions()
            .iter()
            .map(|region| region.size)
            .sum();
        ensure(regions <= stats.held, "every region counts as held")?;
        ensure(
            self.kind == crate::builder::CUSTOM || stats.in_use <= stats.held,
            "no more is in use than is held",
        )
    }

    pub fn leak(&self) -> Leak {
        let stats = self.stats();
        Leak {
            blocks: stats.live_blocks,
            bytes: stats.in_use,
        }
    }
}

impl Drop for Front {
    fn drop(&mut self) {
        let name = self.backing.name();
        self.tell(|observer, pool| observer.destroyed(pool));
        if let Err(error) = self.wait_for_pending() {
            self.backing.detours.set(LEAKING, true);
            log::warn!(
                "pool {name:?} leaves its memory allocated, since the device may still be using it: {error}"
            );
        }
        let Leak { blocks, bytes } = self.leak();
        if blocks != 0 {
            self.backing.provider().note_leak(blocks, bytes);
            log::warn!(
                "pool {name:?} was destroyed with {blocks} live blocks of {} in all",
                Bytes(bytes)
            );
        }
    }
}
