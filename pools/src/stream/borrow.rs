//! Taking memory that another stream has not finished with, behind a wait on the device.

#![forbid(unsafe_code)]

use std::ops::RangeInclusive;

use usmpool_providers::{Address, EventHandle, catch_panic};

use super::collect::FEW_DEFERRED;
use super::deferred::{DeferredFree, Wait};
use super::state::StreamState;
use super::{Ordered, StreamOrder, StreamRequest, User};
use crate::base::{BlockState, FreePoint, StreamId};
use crate::pool::{ArenaHeap, Request};

/// Pending memory is borrowed only once it would hold this many such blocks. Until then the pool grows,
/// so that a producer and its consumer can overlap.
const PIPELINE_DEPTH: u64 = 2;

/// When a request takes pending memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Borrow {
    /// If growing would hold much more than is live. It looks only at the oldest deferred frees.
    IfPlenty,
    /// Memory has run out, so any block will do.
    Anything,
}

impl Borrow {
    /// How many blocks of the size must be pending, and how many deferred frees are looked at.
    fn terms(self) -> (u64, usize) {
        match self {
            Self::IfPlenty => (PIPELINE_DEPTH, FEW_DEFERRED),
            Self::Anything => (0, usize::MAX),
        }
    }
}

impl StreamState {
    /// Takes the smallest parked block within `sizes`, if there are enough such.
    fn take_parked(
        &mut self,
        sizes: RangeInclusive<u64>,
        align: u64,
        when: Borrow,
    ) -> Option<DeferredFree> {
        let (enough, reach) = when.terms();
        let mut waits = Vec::new();
        waits.try_reserve_exact(1).ok()?;
        let withheld = self
            .withheld
            .cache
            .sizes(align)
            .map(|row| row.0)
            .filter(|it| sizes.contains(it))
            .min();
        if let Some(size) = withheld {
            let address = self
                .withheld
                .cache
                .take_oldest(size, align, u64::MAX)?
                .address;
            return Some(DeferredFree {
                address,
                size,
                waits,
                home: StreamId::NONE,
            });
        }
        let rows = || {
            let caches = self.ids().zip(&self.timelines);
            let rows = caches.flat_map(|(id, it)| {
                it.cache
                    .sizes(align)
                    .map(move |(size, count)| (size, id, count))
            });
            rows.filter(|row| sizes.contains(&row.0))
        };
        let deferred = || {
            let oldest = self.deferred.from(0).take(reach);
            oldest
                .filter(|(_, block)| sizes.contains(&block.size) && block.address.is_aligned(align))
        };
        if ((deferred().count() + rows().map(|row| row.2).sum::<usize>()) as u64) < enough {
            return None;
        }
        let Some((size, stream, _)) = rows().min() else {
            let (ticket, _) = deferred().min_by_key(|(_, block)| block.size)?;
            return self.deferred.remove(ticket);
        };
        let block = self
            .timeline(stream)
            .cache
            .take_oldest(size, align, u64::MAX)?;
        waits.push(Wait::Point(FreePoint {
            stream,
            sequence: block.sequence,
        }));
        Some(DeferredFree {
            address: block.address,
            size,
            waits,
            home: stream,
        })
    }
}

impl StreamOrder {
    /// Allocates pending memory, if the request's user can be made to wait for it.
    pub fn borrow(&self, request: &StreamRequest<'_>, when: Borrow) -> Option<Ordered> {
        let mut state = self.state.lock();
        let can_wait = match request.user {
            User::Anyone => false,
            User::Events => true,
            // The host would not wait with the stream.
            User::Stream(..) if self.backing.provider().info().host_accessible => false,
            User::Stream(_, id) => when == Borrow::Anything || !state.timeline(id).cannot_wait,
        };
        // A borrowed block gets a claim, and is deferred again if the wait fails.
        let has_room = can_wait
            && state
                .claims
                .reserve()
                .and(state.deferred.reserve(1))
                .is_ok();
        drop(state);
        if !has_room || self.backing.is_capturing() {
            return None;
        }
        let size = self.pool.block_size(request.size, request.align);
        if let Some((heap, mut large)) = self.heap_request(request) {
            large.exact = when == Borrow::Anything;
            while request.own != StreamId::NONE && self.absorb_oldest(request, heap, size, when) {
                if let Some(block) = heap.reuse_any_run(&large) {
                    return Some((self.backing.hand_out(block), Vec::new()));
                }
            }
            if let Some(block) = self.borrow_from_heap(heap, &large, size, when) {
                return self.order_after(request, block);
            }
        }
        let most = if when == Borrow::Anything {
            u64::MAX
        } else {
            size + size / 8
        };
        let block = self
            .state
            .lock()
            .take_parked(size..=most, request.align, when)?;
        self.order_after(request, block)
    }

    /// Parks a block made of other streams' pending extents.
    fn borrow_from_heap(
        &self,
        heap: &ArenaHeap,
        request: &Request,
        size: u64,
        when: Borrow,
    ) -> Option<DeferredFree> {
        let state = self.state.lock();
        let lends = |id| id != request.own && !state.is_captured_memory(id);
        let lenders = state
            .ids()
            .zip(&state.timelines)
            .filter(|(id, _)| lends(*id));
        let pending = lenders
            .map(|(_, it)| it.freed_since_checkpoint())
            .fold(0, u64::saturating_add);
        if pending < size.saturating_mul(when.terms().0).max(1) {
            return None;
        }
        // One wait for each stream is enough: its latest.
        let mut waits = Vec::new();
        waits.try_reserve(state.timelines.len()).ok()?;
        let block = heap.borrow(request, lends, |point| {
            match waits
                .iter_mut()
                .find(|wait: &&mut Wait| wait.is_on(point.stream))
            {
                Some(Wait::Point(known)) => known.sequence = known.sequence.max(point.sequence),
                _ => waits.push(Wait::Point(point)),
            }
        })?;
        Some(DeferredFree {
            address: block.address,
            size: block.size,
            waits,
            home: StreamId::NONE,
        })
    }

    /// Makes the stream wait for the oldest large deferred free, which then becomes its own free memory.
    fn absorb_oldest(
        &self,
        request: &StreamRequest<'_>,
        heap: &ArenaHeap,
        size: u64,
        when: Borrow,
    ) -> bool {
        let (enough, reach) = when.terms();
        let mut state = self.state.lock();
        let large = || {
            (state.deferred.from(0).take(reach))
                .filter(|(_, block)| heap.holds(block.address, BlockState::PARKED))
        };
        let is_plenty = large().count() as u64 >= enough
            && large().map(|(_, block)| block.size).sum::<u64>() >= size * enough.min(1);
        let oldest = large()
            .next()
            .filter(|_| is_plenty)
            .map(|(ticket, _)| ticket);
        let Some(block) = oldest.and_then(|ticket| state.deferred.remove(ticket)) else {
            return false;
        };
        drop(state);
        let waited = self.wait_on_device(request, &block.waits).is_some();
        let mut state = self.state.lock();
        if waited {
            heap.free_pending(block.address, BlockState::PARKED, state.mark(request.own));
            state.timeline(request.own).freed += block.size;
            drop(state);
            self.record_or_warn(request.own, request.stream());
        } else {
            state.deferred.push(block);
        }
        waited
    }

    /// Orders the request's user after a parked block's waits and hands the block out, or defers it again.
    fn order_after(&self, request: &StreamRequest<'_>, block: DeferredFree) -> Option<Ordered> {
        // The wait comes first, so that a block which stays pending never counts as in use.
        let Some(events) = self.wait_on_device(request, &block.waits) else {
            self.state.lock().deferred.push(block);
            return None;
        };
        self.pool.unpark(block.address).ok()?;
        self.inherit(block.address, block.waits, request.stream_id());
        Some((block.address, events))
    }

    /// Notes what a borrowed block was waiting for. `heir` is the stream that has been ordered behind that, if any.
    fn inherit(&self, address: Address, waits: Vec<Wait>, heir: StreamId) {
        if !waits.is_empty() {
            let mut state = self.state.lock();
            let heir = state.identity(heir);
            let claims = state.claims.entry(address, &self.backing);
            (claims.inherited, claims.heir) = (waits, heir);
        }
    }

    /// Makes the stream wait. With no stream, returns the events for the user to wait for.
    fn wait_on_device(
        &self,
        request: &StreamRequest<'_>,
        waits: &[Wait],
    ) -> Option<Vec<EventHandle>> {
        let mut events = Vec::new();
        for wait in waits.iter().filter(|wait| !wait.is_on(request.own)) {
            let Some(event) = self.event_for(wait, request.stream()).ok()? else {
                continue;
            };
            let User::Stream(stream, id) = request.user else {
                events.try_reserve(1).ok()?;
                events.push(event);
                continue;
            };
            if !catch_panic("a stream", || stream.wait_for(&event)).ok()? {
                // It may only be the type of a user's event that it can't wait for.
                self.state.lock().timeline(id).cannot_wait |= wait.point().is_some();
                return None;
            }
        }
        Some(events)
    }
}
