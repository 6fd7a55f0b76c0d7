//! How much is pending, and waiting for the device when that is too much.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::deferred::Wait;
use super::events::wait_on_host;
use super::state::StreamState;
use super::{StreamOrder, StreamRequest};
use crate::base::StreamId;
use crate::base::flags::ORDERED;
use crate::pool::{ArenaHeap, Outlook};

/// Stands for the default of `max_pending`.
pub(super) const AUTOMATIC: u64 = u64::MAX;
/// The least default, so that the host of a small job can still run ahead.
const LEAST_BOUND: u64 = 64 << 20;

impl StreamOrder {
    pub fn max_pending(&self) -> Option<u64> {
        Some(self.max_pending.load(Relaxed)).filter(|&bytes| bytes != AUTOMATIC)
    }

    pub fn set_max_pending(&self, bytes: Option<u64>) {
        self.max_pending.store(
            bytes.map_or(AUTOMATIC, |bytes| bytes.min(AUTOMATIC - 1)),
            Relaxed,
        );
    }

    /// Whether the pool should stop growing with this much out of reach. By default it is twice the live
    /// peak, which lets the host prepare one step while the device runs another.
    pub(super) fn is_past_bound(&self, bytes: u64) -> bool {
        match self.max_pending() {
            Some(bound) => bytes > bound,
            None => bytes > LEAST_BOUND && bytes / 2 > self.backing.lanes.usage().in_use_peak,
        }
    }

    /// If more is pending than the bound allows, waits on the host for the oldest of it. Says whether that
    /// made progress.
    pub fn wait_for_backlog(&self, request: &StreamRequest<'_>) -> bool {
        if !self.may_poll() {
            return false;
        }
        let state = self.state.lock();
        if self.is_past_bound(state.withheld.cache.bytes) {
            drop(state);
            self.return_withheld(u64::MAX);
            return false;
        }
        let in_caches = state
            .timelines
            .iter()
            .map(|it| it.cache.bytes.saturating_add(it.freed_since_checkpoint()));
        let at_most = in_caches.fold(state.deferred.bytes(), u64::saturating_add);
        // The exact figure is dearer, and seldom needed.
        if !self.is_past_bound(at_most.min(self.backing.cached())) {
            return false;
        }
        let awaitable = self.count_pending(&state) - self.captured_bytes(&state);
        drop(state);
        self.is_past_bound(awaitable) && self.wait_for_oldest(request)
    }

    fn wait_for_oldest(&self, request: &StreamRequest<'_>) -> bool {
        self.refresh(request.stream());
        let state = self.state.lock();
        let fronts = state
            .ids()
            .zip(&state.timelines)
            .filter_map(|(id, it)| Some((id, it.checkpoints.front()?)));
        let oldest = fronts
            .min_by_key(|(_, it)| it.sequence)
            .map(|(id, it)| (id, it.clone()));
        let has_event = |waits: &[Wait]| waits.iter().any(|wait| wait.point().is_none());
        let behind_event = state
            .deferred
            .from(0)
            .find(|(_, block)| has_event(&block.waits))
            .map(|it| it.0);
        // A stream whose frees have all been reused holds nothing up.
        let streams_hold = self.count_in_streams(&state) != 0 || behind_event.is_none();
        drop(state);
        let waited = match (oldest.filter(|_| streams_hold), behind_event) {
            (Some((id, checkpoint)), _) => {
                wait_on_host(&checkpoint.event).map(|()| self.pass(id, &checkpoint))
            }
            (None, Some(ticket)) => {
                self.end_events(ticket, |event| wait_on_host(event).map(|()| true))
            }
            (None, None) => return false,
        };
        self.collect(request.host_wait());
        waited.is_ok()
    }

    /// Bytes freed that the device may still use, or that a capture keeps. It asks the streams and events, and
    /// is linear in what is pending.
    pub fn pending_bytes(&self) -> u64 {
        thread_local! {
            /// A stream or an event may itself read the statistics.
            static IS_ASKING: Cell<bool> = const { Cell::new(false) };
        }
        if self.known_pending_bytes() != 0 && !IS_ASKING.replace(true) {
            self.refresh_with_lanes();
            self.scan(0, usize::MAX, |_| ());
            IS_ASKING.set(false);
        }
        self.known_pending_bytes()
    }

    /// The same as far as the pool knows, with no call to the driver.
    pub fn known_pending_bytes(&self) -> u64 {
        if !self.backing.flags.any(ORDERED) {
            return 0;
        }
        let state = self.state.visit();
        let any_in_lanes = state.timelines.iter().any(|it| it.lanes != 0);
        let lanes = self.backing.lanes.iter().filter(|_| any_in_lanes);
        lanes
            .map(|lane| lane.cache.visit().parked_bytes)
            .sum::<u64>()
            + self.count_pending(&state)
    }

    /// Leaves out the lanes.
    fn count_pending(&self, state: &StreamState) -> u64 {
        let deferred = state.deferred.from(0).map(|(_, block)| block);
        let waiting = deferred.filter(|block| !block.waits.iter().all(|wait| state.is_over(wait)));
        waiting.map(|block| block.size).sum::<u64>()
            + self.count_in_streams(state)
            + self.captured_bytes(state)
    }

    fn count_in_streams(&self, state: &StreamState) -> u64 {
        let streams = state
            .ids()
            .zip(&state.timelines)
            .filter(|(id, _)| !state.is_captured_memory(*id));
        streams
            .map(|(id, it)| self.pending_in_heap(state, id) + it.cache.bytes_after(it.completed))
            .sum()
    }

    /// Linear in the stream's free extents.
    pub(super) fn pending_in_heap(&self, state: &StreamState, id: StreamId) -> u64 {
        // An extent counts whole although part of it may be finished, so take the closer bound.
        match (
            state.timelines[id.number() - 1].freed_since_checkpoint(),
            &self.heap,
        ) {
            (freed @ 1.., Some(heap)) => freed.min(heap.pending_bytes(id)),
            _ => 0,
        }
    }

    /// What a large block of `size` would get from the heap after a wait for all that is pending.
    pub fn outlook(&self, heap: &ArenaHeap, size: u64) -> Outlook {
        let (may_wait, state) = (!self.backing.is_capturing(), self.state.visit());
        heap.outlook(size, |id| may_wait && !state.is_captured_memory(id))
    }

    pub fn idle_bytes(&self) -> u64 {
        self.idle_bytes_with(0)
    }

    /// About how many bytes a trim could return, with `more` that the caller knows of. Parked blocks count as
    /// finished where they are whole allocations.
    pub fn idle_bytes_with(&self, more: u64) -> u64 {
        if self.backing.is_capturing() {
            return 0;
        }
        let (mut idle, state) = (self.pool.idle_bytes() + more, self.state.visit());
        if self.heap.is_none() {
            let cached: u64 = state.timelines.iter().map(|it| it.cache.bytes).sum();
            idle += cached + state.deferred.bytes() + state.withheld.cache.bytes;
        }
        match self.captured_bytes(&state) {
            0 => idle.min(self.backing.cached()),
            captured => idle.min(self.backing.cached().saturating_sub(captured)),
        }
    }
}
