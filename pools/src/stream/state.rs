//! Everything that a pool knows of streams, under one lock. Nothing here calls a driver.

#![forbid(unsafe_code)]

use std::sync::Arc;

use hashbrown::HashMap;
use usmpool_providers::{Error, ErrorKind, ProviderInfo, Result, StreamHandle, StreamInfo};

use super::capture::{CaptureId, CaptureState};
use super::claims::Claims;
use super::collect::Withheld;
use super::deferred::{DeferredFrees, Wait};
use super::timeline::{StreamIdentity, Timeline};
use crate::base::{FreePoint, StreamId};
use crate::pool::ArenaHeap;

/// How many streams may have work pending on one pool at a time.
pub const MAX_STREAMS: usize = 4096;

#[derive(Default)]
pub(super) struct StreamState {
    /// For each timeline, the address of its stream, or zero.
    keys: Vec<usize>,
    pub timelines: Vec<Timeline>,
    /// The sequence number of the last free point.
    sequence: u64,
    pub deferred: DeferredFrees,
    pub withheld: Withheld,
    pub claims: Claims,
    pub captures: HashMap<CaptureId, CaptureState>,
    /// How many more large allocations ask the streams how far they are before they choose a place.
    pub eager_polls: u32,
}

/// Tells a stream from every other live one.
#[inline(always)]
pub(crate) fn stream_key(stream: &StreamHandle) -> usize {
    Arc::as_ptr(stream).addr()
}

impl StreamState {
    /// Linear in the streams.
    #[inline(always)]
    pub fn id_of(&self, stream: &StreamHandle) -> Option<StreamId> {
        let key = stream_key(stream);
        // Most programs have one stream.
        if self.keys.first() == Some(&key) {
            return Some(StreamId::new(1));
        }
        let index = self.keys.iter().position(|&other| other == key)?;
        Some(StreamId::new(index + 1))
    }

    pub fn enroll(
        &mut self,
        stream: &StreamHandle,
        info: StreamInfo,
        memory: &ProviderInfo,
        heap: Option<&ArenaHeap>,
    ) -> Result<StreamId> {
        if let Some(id) = self.id_of(stream) {
            return Ok(id);
        }
        // Collecting its blocks needs a spare place there.
        self.deferred.reserve(1)?;
        let id = self.vacant_id(heap)?;
        self.keys[id.number() - 1] = stream_key(stream);
        let timeline = self.timeline(id);
        timeline.stream = Some(stream.clone());
        timeline.records_anywhere = info.records_anywhere;
        timeline.reuses_at_once = info.in_order && !memory.host_accessible;
        Ok(id)
    }

    /// An id that nothing needs any more, or a new one. Sequence numbers are the pool's, so the free points
    /// of the id's last stream stay complete.
    pub fn vacant_id(&mut self, heap: Option<&ArenaHeap>) -> Result<StreamId> {
        let vacant = self.timelines.iter().position(Timeline::is_vacant);
        let id = StreamId::new(vacant.unwrap_or(self.timelines.len()) + 1);
        if id.number() > MAX_STREAMS {
            let message = format_args!(
                "more than {MAX_STREAMS} streams and captures are pending on one pool"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if vacant.is_none() {
            heap.map(|heap| heap.add_stream(id)).transpose()?;
            self.keys.try_reserve(1)?;
            self.timelines.try_reserve(1)?;
            self.keys.push(0);
            self.timelines.push(Timeline::default());
        }
        self.timeline(id).start_generation();
        Ok(id)
    }

    /// Lets go of a timeline's stream, for the caller to drop once the lock is released.
    pub fn dismiss(&mut self, id: StreamId) -> Option<StreamHandle> {
        self.keys[id.number() - 1] = 0;
        self.timeline(id).stream.take()
    }

    #[inline(always)]
    pub fn timeline(&mut self, id: StreamId) -> &mut Timeline {
        &mut self.timelines[id.number() - 1]
    }

    /// The stream that has an id now. `None` for no stream.
    pub fn identity(&self, id: StreamId) -> Option<StreamIdentity> {
        let generation = self.timelines[id.number().checked_sub(1)?].generation;
        Some(StreamIdentity { id, generation })
    }

    pub fn ids(&self) -> impl Iterator<Item = StreamId> + use<> {
        (1..=self.timelines.len()).map(StreamId::new)
    }

    pub fn timelines_in_use(&self) -> usize {
        self.timelines.iter().filter(|it| !it.is_vacant()).count()
    }

    /// The point that the next free on a stream will get.
    #[inline(always)]
    pub fn next_point(&self, stream: StreamId) -> FreePoint {
        let sequence = self.sequence + 1;
        FreePoint { stream, sequence }
    }

    /// A new point behind all the work that a stream has been given so far. A retired one has its last.
    #[inline(always)]
    pub fn mark(&mut self, stream: StreamId) -> FreePoint {
        self.sequence += 1;
        let (next, timeline) = (self.sequence, self.timeline(stream));
        if timeline.stream.is_some() {
            timeline.last_free = next;
        }
        let sequence = timeline.last_free;
        FreePoint { stream, sequence }
    }

    /// Notes that a block of `size` has gone into the heap at [`Self::next_point`].
    #[inline(always)]
    pub fn note_heap_free(&mut self, stream: StreamId, size: u64) {
        self.sequence += 1;
        let (sequence, timeline) = (self.sequence, self.timeline(stream));
        timeline.last_free = sequence;
        timeline.freed += size;
        timeline.heap_frees = timeline.heap_frees.wrapping_add(1);
    }

    /// As [`Self::mark`], for any thread. A stream that only its owner may record on has had a point at each free and
    /// use, so there the last one serves.
    pub fn mark_if_recordable(&mut self, stream: StreamId) -> FreePoint {
        match self.timeline(stream) {
            timeline if timeline.records_anywhere => self.mark(stream),
            timeline => FreePoint {
                stream,
                sequence: timeline.last_free,
            },
        }
    }

    pub fn is_complete(&self, point: FreePoint) -> bool {
        is_complete(&self.timelines, point)
    }

    /// Whether a wait is known to be over, with no call to the driver.
    pub fn is_over(&self, wait: &Wait) -> bool {
        wait.point().is_some_and(|point| self.is_complete(point))
    }
}

pub(super) fn is_complete(timelines: &[Timeline], point: FreePoint) -> bool {
    point.stream == StreamId::NONE
        || point.sequence <= timelines[point.stream.number() - 1].completed
}
