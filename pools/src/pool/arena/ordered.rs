//! What stream order asks of a heap.

#![forbid(unsafe_code)]

use usmpool_providers::{Address, Result};

use super::heap::{ArenaHeap, Request};
use crate::base::{BlockState, Evidence, FreePoint, Range, StreamId, padded};
use crate::extent::GRANULE;
use crate::sync::Thread;

impl ArenaHeap {
    /// The request for a block that would come from this heap, and not from a slab.
    #[inline(always)]
    pub fn request_if_large(&self, size: u64, align: u64) -> Option<Request> {
        (size.max(align) > GRANULE || self.serves_all()).then(|| self.request(size, align))
    }

    /// The size of the block for a routine request, if it is large, shares its area and has the default
    /// alignment.
    #[inline(always)]
    pub fn usual_size(&self, size: u64, align: u64) -> Option<u64> {
        let is_usual = size > GRANULE && align <= self.unit && !self.whole;
        is_usual.then(|| padded(size, self.unit))
    }

    /// Allocates a block of such a size for a stream, if the thread has the heap's bias.
    #[inline(always)]
    pub fn reuse_own_fast(&self, size: u64, own: StreamId) -> Option<Address> {
        (self.state.lock_biased(Thread::current())?).take_own_fast(size, BlockState::LIVE, own)
    }

    /// Frees a live block that is pending until `point`, if the thread has the heap's bias. Returns its size.
    #[inline(always)]
    pub fn free_pending_fast(&self, address: Address, point: FreePoint) -> Option<u64> {
        let area = self.area_at(address)?;
        let table = &mut self.state.lock_biased(Thread::current())?.table;
        table.free_at(
            area,
            address.get(),
            BlockState::LIVE,
            point,
            Evidence::Events,
        )
    }

    /// Makes the tables for a new stream, so that a free on it needs no memory.
    pub fn add_stream(&self, stream: StreamId) -> Result<()> {
        self.state.lock().table.add_stream(stream)
    }

    /// Allocates from one free extent or from a run of them, all ready for the request.
    pub fn reuse_any_run(&self, request: &Request) -> Option<Range> {
        self.state.lock().take_or_gather(request)
    }

    /// The same, but the pending extents of a stream that `lends` may be among them. The block is parked, and
    /// `wait_for` gets the points that it waits for.
    pub fn borrow(
        &self,
        request: &Request,
        lends: impl Fn(StreamId) -> bool,
        wait_for: impl FnMut(FreePoint),
    ) -> Option<Range> {
        let parked = Request {
            state: BlockState::PARKED,
            ..*request
        };
        self.state.lock().gather(&parked, lends, wait_for)
    }

    /// The point that a live block's memory was waiting for when it was handed out, if the device may not
    /// have passed it.
    pub fn inherited(&self, address: Address) -> Option<FreePoint> {
        let mut pending = None;
        self.with_block(address, BlockState::LIVE, |table, id| {
            pending = Some(table.extent(id).point()).filter(|&point| !table.is_complete(point));
        });
        pending
    }
}
