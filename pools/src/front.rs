//! The way in for every kind of pool: the fast paths, argument checks, and the detours from them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use usmpool_providers::{Address, Error, Result, StreamHandle};

use crate::arena::{Request, Store};
use crate::detours::{self, CAPTURING, ORDERED, SWEEP, WATCHED};
use crate::heap::GRANULE;
use crate::lanes::Lane;
use crate::lock::{Lock, ORDER};
use crate::map::{FREE, LIVE, SLABS};
use crate::order::{Book, stream_key};
use crate::slab::{Quick, SlabSpan};
use crate::{Backing, Pool};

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
        self.allocate_and(size, align, |_| ())
    }

    /// Allocates. If that takes the fastest path, `in_lane` runs before the lane is unlocked.
    #[inline(always)]
    pub fn allocate_and(
        &self,
        size: u64,
        align: u64,
        in_lane: impl FnOnce(&Lane),
    ) -> Result<Address> {
        let Some(class) = self.quick.class_for(size, align) else {
            return self.allocate_otherwise(size, align);
        };
        match self.allocate_quickly::<true>(class, in_lane) {
            Some(address) => Ok(address),
            None => self.allocate_unbiased(size, align, class),
        }
    }

    /// For a thread that is new, or shares its lane.
    #[inline(never)]
    fn allocate_unbiased(&self, size: u64, align: u64, class: usize) -> Result<Address> {
        self.allocate_quickly::<false>(class, |_| ())
            .map_or_else(|| self.allocate_otherwise(size, align), Ok)
    }

    #[inline(always)]
    fn allocate_quickly<const BIASED: bool>(
        &self,
        class: usize,
        in_lane: impl FnOnce(&Lane),
    ) -> Option<Address> {
        let backing = &*self.backing;
        if backing.detours.any(detours::OF_SMALL_ALLOCATE) {
            return None;
        }
        let (address, ticks) = backing.lanes.allocate_quickly::<BIASED>(class, in_lane)?;
        Some(self.after_tick(ticks, address))
    }

    #[inline(always)]
    fn after_tick(&self, ticks: bool, address: Address) -> Address {
        if ticks { self.tick(address) } else { address }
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
            Some(ticks) => Ok(self.after_tick(ticks, address)),
            None => self.pool.unpark(address).map(|()| address),
        }
    }

    #[cold]
    fn recover_plain(&self, size: u64, align: u64, error: Error) -> Result<Address> {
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
        // SAFETY: the caller's promise.
        unsafe { self.free_and(address, |_| ()) }
    }

    /// Frees. If that takes the fastest path, `in_lane` runs last before the lane is unlocked.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    #[inline(always)]
    pub unsafe fn free_and(&self, address: Address, in_lane: impl FnOnce(&Lane)) -> Result<()> {
        let Some(slab) = SLABS.likely(address) else {
            // SAFETY: the caller's promise.
            return unsafe { self.free_large(address) };
        };
        if self.free_quickly::<true>(slab, address, in_lane) {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.free_unbiased(address, slab) }
    }

    #[inline(never)]
    unsafe fn free_unbiased(&self, address: Address, slab: SlabSpan) -> Result<()> {
        if self.free_quickly::<false>(slab, address, |_| ()) {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.free_otherwise(address) }
    }

    #[inline(always)]
    fn free_quickly<const BIASED: bool>(
        &self,
        slab: SlabSpan,
        address: Address,
        in_lane: impl FnOnce(&Lane),
    ) -> bool {
        let backing = &*self.backing;
        !backing.detours.any(detours::OF_FREE)
            && backing
                .lanes
                .end_quickly::<BIASED>(slab, address, FREE, in_lane)
                .is_some()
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
}
