//! What a pool knows of one stream: how far it has come, and the blocks that wait on it.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::num::Wrapping;

use usmpool_providers::{EventHandle, StreamHandle};

use super::cache::StreamCache;
use crate::base::StreamId;

/// An idle chunk can be released only once an event shows that it is idle. So with virtual memory an event
/// follows each this many large frees.
const FREES_PER_EVENT: u32 = 256;

/// An event that covers every free up to a sequence number.
#[derive(Clone)]
pub(super) struct Checkpoint {
    pub sequence: u64,
    pub event: EventHandle,
    /// The timeline's `freed` at that point.
    pub freed: Wrapping<u64>,
}

/// Names one stream for good. Its id alone goes to another stream once nothing is pending on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct StreamIdentity {
    pub id: StreamId,
    pub generation: u64,
}

/// `completed <= recorded <= last_free`, all of them the pool's sequence numbers.
#[derive(Default)]
pub(super) struct Timeline {
    /// `None` once retired, and for the memory of a capture.
    pub stream: Option<StreamHandle>,
    pub is_captured_memory: bool,
    /// How many streams have had this timeline's id.
    pub generation: u64,
    pub records_anywhere: bool,
    /// Whether the stream may reuse what it freed with no event: it is in order, and the host can't touch
    /// the memory.
    pub reuses_at_once: bool,
    /// Whether it has declined to wait for another stream.
    pub cannot_wait: bool,
    pub last_free: u64,
    pub recorded: u64,
    pub completed: u64,
    pub heap_frees: u32,
    /// Whether the last try to record an event failed.
    pub record_failed: bool,
    pub checkpoints: VecDeque<Checkpoint>,
    /// Bytes ever freed into the heap on this stream, and those of them known to be complete.
    pub freed: Wrapping<u64>,
    pub freed_complete: Wrapping<u64>,
    /// How many calls and captures count on the timeline keeping its id.
    pub pins: u32,
    /// How many lanes have bins for the stream.
    pub lanes: u32,
    /// How many live blocks the stream is known to use.
    pub uses: u64,
    /// How many threads are recording an event on the stream.
    pub recorders: u32,
    pub cache: StreamCache,
}

impl Timeline {
    /// Readies a vacant timeline for another stream.
    pub fn start_generation(&mut self) {
        self.generation += 1;
        (self.uses, self.cannot_wait) = (0, false);
    }

    /// Whether a free on the stream can do without an event until someone needs one.
    #[inline(always)]
    pub fn records_lazily(&self) -> bool {
        self.reuses_at_once && self.records_anywhere
    }

    /// Whether the next free into the heap is one that an event follows.
    #[inline(always)]
    pub fn is_due_an_event(&self) -> bool {
        self.heap_frees % FREES_PER_EVENT == FREES_PER_EVENT - 1
    }

    /// Needs room in `checkpoints`.
    pub fn add_checkpoint(&mut self, checkpoint: Checkpoint) {
        self.recorded = self.recorded.max(checkpoint.sequence);
        let place =
            (self.checkpoints).partition_point(|other| other.sequence <= checkpoint.sequence);
        self.checkpoints.insert(place, checkpoint);
    }

    /// The earliest event that covers a free.
    pub fn event_after(&self, sequence: u64) -> Option<EventHandle> {
        let place = self
            .checkpoints
            .partition_point(|it| it.sequence < sequence);
        Some(self.checkpoints.get(place)?.event.clone())
    }

    /// Notes that the device has passed a checkpoint. Returns the timeline's own copy, to drop once the
    /// lock is released.
    pub fn pass(&mut self, passed: &Checkpoint) -> Option<Checkpoint> {
        if passed.sequence > self.completed {
            (self.completed, self.freed_complete) = (passed.sequence, passed.freed);
        }
        self.checkpoints
            .pop_front_if(|it| it.sequence <= self.completed)
    }

    /// Bytes freed into the heap since the last checkpoint passed. Memory that was reused counts again.
    pub fn freed_since_checkpoint(&self) -> u64 {
        (self.freed - self.freed_complete).0
    }

    /// The last free that any thread can wait for. Where only the owner may record, a later one has no event.
    pub fn last_awaitable(&self) -> u64 {
        match self.records_anywhere {
            true => self.last_free,
            false => self.recorded,
        }
    }

    /// The last free whose call has returned. If its event could not be recorded, it may not be awaitable.
    pub fn last_finished_call(&self) -> u64 {
        match self.record_failed {
            true => self.last_free,
            false => self.last_awaitable(),
        }
    }

    /// Whether the id may go to another stream. Uses by a retired stream end with its last event.
    pub fn is_vacant(&self) -> bool {
        self.stream.is_none() && self.is_finished()
    }

    /// Whether the pool may let go of the stream.
    pub fn is_idle(&self) -> bool {
        self.is_finished() && self.uses == 0
    }

    fn is_finished(&self) -> bool {
        self.completed >= self.last_free && self.pins + self.lanes == 0 && self.cache.bytes == 0
    }
}
