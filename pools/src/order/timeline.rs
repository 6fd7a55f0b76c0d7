//! What a pool knows of one stream: how far it has come, and the blocks that wait on it.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use hashbrown::HashMap;
use usmpool_providers::{Address, EventHandle, StreamHandle};

/// A stash may grow this far before its stream is asked how far it has come.
const STASH_ALLOWANCE: u64 = 4 << 20;

/// An event that covers every free up to a sequence number.
#[derive(Clone)]
pub(super) struct Checkpoint {
    pub sequence: u64,
    pub event: EventHandle,
    /// The timeline's `freed` at that point.
    pub freed: u64,
}

/// `completed <= recorded <= last_free`, all of them the pool's sequence numbers.
#[derive(Default)]
pub(super) struct Timeline {
    /// `None` once retired.
    pub stream: Option<StreamHandle>,
    pub records_anywhere: bool,
    /// Whether the stream may reuse what it freed with no event: it is in order, and the host can't touch
    /// the memory.
    pub immediate: bool,
    pub last_free: u64,
    pub recorded: u64,
    pub completed: u64,
    pub unrecorded_frees: u32,
    pub checkpoints: VecDeque<Checkpoint>,
    /// Bytes ever freed into the heap on this stream, and those of them known to be complete.
    pub freed: u64,
    pub freed_complete: u64,
    /// How many calls, blocks and captures count on this timeline keeping its label.
    pub pins: u32,
    pub stash: Stash,
}

impl Timeline {
    pub fn add_checkpoint(&mut self, checkpoint: Checkpoint) {
        self.recorded = self.recorded.max(checkpoint.sequence);
        let place = self
            .checkpoints
            .partition_point(|other| other.sequence <= checkpoint.sequence);
        self.checkpoints.insert(place, checkpoint);
    }

    /// The earliest event that covers a free.
    pub fn event_after(&self, sequence: u64) -> Option<EventHandle> {
        let place = self
            .checkpoints
            .partition_point(|checkpoint| checkpoint.sequence < sequence);
        Some(self.checkpoints.get(place)?.event.clone())
    }

    /// Notes that a checkpoint has been passed. Returns the events to drop once the lock is released.
    pub fn pass(&mut self, passed: &Checkpoint) -> Vec<Checkpoint> {
        self.completed = self.completed.max(passed.sequence);
        self.freed_complete = self.freed_complete.max(passed.freed);
        let count = self
            .checkpoints
            .partition_point(|checkpoint| checkpoint.sequence <= self.completed);
        self.checkpoints.drain(..count).collect()
    }

    pub fn is_idle(&self) -> bool {
        self.completed >= self.last_free && self.pins == 0 && self.stash.bytes == 0
    }
}

#[derive(Clone, Copy)]
pub(super) struct Stashed {
    pub address: Address,
    pub sequence: u64,
}

/// Parked blocks that were freed on one stream, by usable size, the oldest first.
#[derive(Default)]
pub(super) struct Stash {
    by_size: HashMap<u64, VecDeque<Stashed>>,
    pub bytes: u64,
    /// What was left after the last look at the stream.
    remainder: u64,
}

impl Stash {
    #[inline]
    pub fn push(&mut self, size: u64, block: Stashed) {
        self.by_size.entry(size).or_default().push_back(block);
        self.bytes += size;
    }

    #[inline]
    pub fn is_overfull(&self) -> bool {
        self.bytes > STASH_ALLOWANCE + 2 * self.remainder
    }

    #[inline]
    pub fn take_newest(&mut self, size: u64, align: u64) -> Option<Address> {
        let block = self
            .by_size
            .get_mut(&size)?
            .pop_back_if(|block| block.address.is_aligned(align))?;
        self.bytes -= size;
        Some(block.address)
    }

    pub fn take_oldest(&mut self, size: u64, align: u64, through: u64) -> Option<Stashed> {
        let fits =
            |block: &mut Stashed| block.address.is_aligned(align) && block.sequence <= through;
        let block = self.by_size.get_mut(&size)?.pop_front_if(fits)?;
        self.bytes -= size;
        Some(block)
    }

    /// Each size that has blocks, with their number.
    pub fn sizes(&self) -> impl Iterator<Item = (u64, usize)> {
        self.by_size
            .iter()
            .map(|(&size, blocks)| (size, blocks.len()))
            .filter(|&(_, count)| count != 0)
    }

    /// Takes out the blocks freed up to a sequence number, with their sizes.
    pub fn take_complete(&mut self, through: u64, into: &mut Vec<(Address, u64)>) {
        self.by_size.retain(|&size, blocks| {
            while let Some(block) = blocks.pop_front_if(|block| block.sequence <= through) {
                self.bytes -= size;
                into.push((block.address, size));
            }
            !blocks.is_empty()
        });
        self.remainder = self.bytes;
    }
}
