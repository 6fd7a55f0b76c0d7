//! Graph captures: a graph's blocks stay at their addresses for as long as the graph may run.
//!
//! Each stream of a capture has *captured memory*, under a stream id of its own whose free points complete
//! only when the capture is dropped. A large block that the stream frees in order goes into the heap under
//! that id, where it splits and merges like any other. All other blocks stay parked in the capture.

#![forbid(unsafe_code)]

mod lifetime;

use hashbrown::HashMap;
use usmpool_providers::{Address, Result, StreamHandle, catch_panic};

use super::deferred::{DeferredFree, Wait};
use super::state::StreamState;
use super::{StreamOrder, StreamRequest, User};
use crate::base::{BlockState, FreePoint, StreamId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CaptureId(u64);

#[derive(Default)]
pub(super) struct CaptureState {
    /// The streams being captured, each of them pinned. Empty while the capture is closed.
    streams: Vec<StreamId>,
    /// The captured memory of the first stream to join, of the second, and so on.
    memories: Vec<StreamId>,
    /// Blocks that a graph may take, by size. Each is for its `home` stream alone, or for any if it has none.
    ready: HashMap<u64, Vec<DeferredFree>>,
    /// Blocks that several streams of the open graph use. The next graph may take them, since graphs that
    /// share memory run one after another.
    shared: Vec<DeferredFree>,
    shared_bytes: u64,
    /// Blocks that wait for work outside the capture. A later graph may take them once that has finished.
    busy: Vec<DeferredFree>,
    /// Blocks that were allocated outside the capture, which a graph may only read. One that another capture
    /// allocated goes back to that.
    inputs: Vec<(DeferredFree, Option<CaptureId>)>,
    /// The blocks in those four lists, and their bytes.
    count: usize,
    bytes: u64,
    /// Whether it has been closed before.
    has_graph: bool,
    /// Each stream's work before the capture was opened again. It may use an earlier graph's block that the later
    /// graph frees, and that graph may never run.
    earlier_work: Vec<FreePoint>,
    /// Its user has dropped it, and the pool has yet to take its blocks back.
    is_dropped: bool,
}

impl CaptureState {
    /// Makes room to keep one more block.
    pub fn reserve(&mut self) -> Result<()> {
        self.shared.try_reserve(1)?;
        self.busy.try_reserve(1)?;
        Ok(self.inputs.try_reserve(1)?)
    }

    /// With no host memory for it, the block comes back.
    fn make_ready(&mut self, block: DeferredFree) -> Option<DeferredFree> {
        if self.ready.try_reserve(1).is_ok()
            && let row = self.ready.entry(block.size).or_default()
            && row.try_reserve(1).is_ok()
        {
            row.push(block);
            return None;
        }
        Some(block)
    }

    /// Linear in the sizes.
    fn take_ready(&mut self, stream: StreamId, size: u64, align: u64) -> Option<DeferredFree> {
        let fits = |block: &DeferredFree| {
            [StreamId::NONE, stream].contains(&block.home) && block.address.is_aligned(align)
        };
        let rows = self
            .ready
            .iter_mut()
            .filter(|(found, _)| (size..=size.saturating_mul(2)).contains(*found));
        let places = rows.filter_map(|(&size, row)| Some((size, row.iter().rposition(fits)?, row)));
        let (size, place, row) = places.min_by_key(|place| place.0)?;
        (self.count, self.bytes) = (self.count - 1, self.bytes - size);
        Some(row.swap_remove(place))
    }
}

impl StreamState {
    /// The open capture that a stream is part of.
    pub fn capture_of(&self, stream: StreamId) -> Option<CaptureId> {
        let mut captures = self.captures.iter();
        captures
            .find(|(_, it)| it.streams.contains(&stream))
            .map(|(&id, _)| id)
    }

    /// The capture that keeps a block which `owner` allocated and which is freed on `stream`.
    pub fn keeper_of(&self, stream: StreamId, owner: Option<CaptureId>) -> Option<CaptureId> {
        self.capture_of(stream).or(owner)
    }

    pub fn captured_memory_of(&self, capture: CaptureId, stream: StreamId) -> StreamId {
        let mut pairs = self
            .captures
            .get(&capture)
            .into_iter()
            .flat_map(|it| it.streams.iter().zip(&it.memories));
        pairs
            .find(|pair| *pair.0 == stream)
            .map_or(StreamId::NONE, |pair| *pair.1)
    }

    pub fn is_captured_memory(&self, id: StreamId) -> bool {
        self.timelines[id.number() - 1].is_captured_memory
    }
}

impl StreamOrder {
    /// The bytes that graphs have freed, or that were freed during their capture.
    pub(super) fn captured_bytes(&self, state: &StreamState) -> u64 {
        let memories = state
            .captures
            .values()
            .flat_map(|capture| &capture.memories);
        let in_heap: u64 = memories.map(|&id| self.pending_in_heap(state, id)).sum();
        in_heap
            + state
                .captures
                .values()
                .map(|capture| capture.bytes)
                .sum::<u64>()
    }

    /// Keeps a freed block if a graph may use it, or gives it back. `owner` is the capture that allocated it.
    pub(super) fn keep_for_capture(
        &self,
        state: &mut StreamState,
        mut block: DeferredFree,
        owner: Option<CaptureId>,
    ) -> Option<DeferredFree> {
        let id = state.keeper_of(block.home, owner);
        let Some((id, capture)) = id.and_then(|id| Some((id, state.captures.get(&id)?))) else {
            return Some(block);
        };
        let is_inside = |wait: &Wait| {
            capture.streams.iter().any(|&stream| wait.is_on(stream)) || state.is_over(wait)
        };
        let is_own = owner == Some(id);
        let is_reusable = is_own && block.waits.iter().all(is_inside);
        let is_open = !capture.streams.is_empty();
        let is_in_order = block.waits.len() == 1
            && block.waits[0].is_on(block.home)
            && is_open
            && state.timeline(block.home).reuses_at_once;
        if is_reusable && is_in_order && self.free_captured(state, id, &block) {
            return None;
        }
        let capture = state.captures.get_mut(&id)?;
        (capture.count, capture.bytes) = (capture.count + 1, capture.bytes + block.size);
        if is_reusable && is_open && !is_in_order {
            capture.shared_bytes += block.size;
            capture.shared.push(block);
            return None;
        }
        if is_reusable {
            block.home = if is_open { block.home } else { StreamId::NONE };
            block = capture.make_ready(block)?;
        }
        match is_own {
            true => capture.busy.push(block),
            false => capture.inputs.push((block, owner)),
        }
        None
    }

    /// Frees a parked block into its home stream's captured memory, if it is one of the heap's.
    fn free_captured(
        &self,
        state: &mut StreamState,
        capture: CaptureId,
        block: &DeferredFree,
    ) -> bool {
        let memory = state.captured_memory_of(capture, block.home);
        let (heap, point) = (
            self.heap.as_ref().filter(|_| memory != StreamId::NONE),
            state.next_point(memory),
        );
        let Some(size) =
            heap.and_then(|heap| heap.free_pending(block.address, BlockState::PARKED, point))
        else {
            return false;
        };
        state.mark(memory);
        state.timeline(memory).freed += size;
        true
    }

    /// Takes a block that the capture has freed and keeps parked.
    pub fn reuse_captured(
        &self,
        capture: CaptureId,
        request: &StreamRequest<'_>,
    ) -> Result<Option<Address>> {
        let User::Stream(stream, id) = request.user else {
            return Ok(None);
        };
        let size = self.pool.block_size(request.size, request.align);
        self.join_streams(capture, stream, id);
        let mut state = self.state.lock();
        state.claims.reserve()?;
        let block = state
            .captures
            .get_mut(&capture)
            .and_then(|it| it.take_ready(id, size, request.align));
        drop(state);
        block
            .map(|block| self.pool.unpark(block.address).map(|()| block.address))
            .transpose()
    }

    /// Once too much is shared between the capture's streams, has `stream` wait for the others within the
    /// graph. It can then reuse all of that.
    fn join_streams(&self, capture: CaptureId, stream: &StreamHandle, id: StreamId) {
        let other = |index| {
            let mut state = self.state.lock();
            let found = state
                .captures
                .get(&capture)
                .filter(|it| self.is_past_bound(it.shared_bytes))?;
            let other = *found.streams.get(index)?;
            Some(state.timeline(other).stream.clone().filter(|_| other != id))
        };
        let mut state = self.state.lock();
        let count = state.captures.get(&capture).map_or(0, |it| it.shared.len());
        let may_join =
            count != 0 && state.timeline(id).reuses_at_once && !state.timeline(id).cannot_wait;
        drop(state);
        if !may_join || other(0).is_none() {
            return;
        }
        let joins = |other: StreamHandle| {
            catch_panic("a stream", || stream.wait_in_capture(&other)).unwrap_or(false)
        };
        if (0..).map_while(other).flatten().all(joins) {
            self.make_shared_ready(&mut self.state.lock(), capture, id, count);
        }
    }

    /// Gives the oldest `count` shared blocks to `home`, or to every stream if that is none.
    fn make_shared_ready(
        &self,
        state: &mut StreamState,
        id: CaptureId,
        home: StreamId,
        count: usize,
    ) {
        let Some(capture) = state.captures.get_mut(&id) else {
            return;
        };
        let mut shared = std::mem::take(&mut capture.shared);
        for place in (0..count.min(shared.len())).rev() {
            let block = DeferredFree {
                home,
                ..shared.swap_remove(place)
            };
            let (size, is_freed) = (block.size, self.free_captured(state, id, &block));
            let Some(capture) = state.captures.get_mut(&id) else {
                break;
            };
            if is_freed {
                (capture.count, capture.bytes) = (capture.count - 1, capture.bytes - size);
            } else if let Some(block) = capture.make_ready(block) {
                shared.push(block);
                continue;
            }
            capture.shared_bytes -= size;
        }
        state
            .captures
            .entry(id)
            .and_modify(|capture| capture.shared = shared);
    }

    /// Notes that a live block belongs to a capture. [`Self::reuse_captured`] has made room for that.
    pub fn note_captured(&self, capture: CaptureId, address: Address) {
        self.state
            .lock()
            .claims
            .entry(address, &self.backing)
            .capture = Some(capture);
    }
}
