//! Parked blocks that each wait for one sequence number, by size.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use hashbrown::HashMap;
use usmpool_providers::{Address, Result};

use crate::base::{Range, no_host_memory};

/// A cache may grow this far before its stream is asked how far it has come.
const ALLOWANCE: u64 = 4 << 20;

#[derive(Clone, Copy)]
pub(super) struct Parked {
    pub address: Address,
    pub sequence: u64,
}

#[derive(Default)]
pub(super) struct StreamCache {
    /// By usable size, the oldest first.
    rows: HashMap<u64, VecDeque<Parked>>,
    pub bytes: u64,
    /// Twice what was left after the last look at the stream, so that one that is stuck is asked ever
    /// more seldom.
    tolerated: u64,
}

impl StreamCache {
    /// Fails only for want of host memory, and never for a block that was just taken.
    #[inline]
    pub fn push(&mut self, size: u64, block: Parked) -> Result<()> {
        let row = match self.rows.get_mut(&size) {
            Some(row) => row,
            None => {
                self.rows.try_reserve(1).map_err(no_host_memory)?;
                self.rows.entry(size).or_default()
            }
        };
        row.try_reserve(1)?;
        row.push_back(block);
        self.bytes += size;
        Ok(())
    }

    #[inline(always)]
    pub fn is_overfull(&self) -> bool {
        self.bytes > ALLOWANCE + self.tolerated
    }

    /// Whether a request may pass over blocks that would serve it. That lasts beyond the second look at the
    /// stream, which finds finished what the first recorded an event for.
    pub fn may_grow(&self) -> bool {
        self.bytes <= 4 * ALLOWANCE
    }

    pub fn newest(&self, size: u64) -> Option<Address> {
        Some(self.rows.get(&size)?.back()?.address)
    }

    #[inline]
    pub fn take_newest(&mut self, size: u64, align: u64) -> Option<Parked> {
        let row = self.rows.get_mut(&size)?;
        let block = row.pop_back_if(|block| block.address.is_aligned(align))?;
        self.bytes -= size;
        Some(block)
    }

    /// Takes the oldest block of a size, if it was freed no later than `through`.
    pub fn take_oldest(&mut self, size: u64, align: u64, through: u64) -> Option<Parked> {
        let fits =
            |block: &mut Parked| block.address.is_aligned(align) && block.sequence <= through;
        let block = self.rows.get_mut(&size)?.pop_front_if(fits)?;
        self.bytes -= size;
        Some(block)
    }

    /// Each size whose oldest block has this alignment, with the number of its blocks.
    pub fn sizes(&self, align: u64) -> impl Iterator<Item = (u64, usize)> {
        let is_aligned = move |row: &VecDeque<Parked>| {
            row.front().is_some_and(|it| it.address.is_aligned(align))
        };
        (self.rows.iter().filter(move |(_, row)| is_aligned(row)))
            .map(|(&size, row)| (size, row.len()))
    }

    /// Fills `batch` with blocks freed no later than `through`, and says whether there may be more.
    /// Linear in the sizes.
    pub fn take_through(&mut self, through: u64, batch: &mut [Option<Range>]) -> bool {
        let mut places = batch.iter_mut().peekable();
        self.rows.retain(|&size, row| {
            while places.peek().is_some()
                && let Some(Parked { address, .. }) = row.pop_front_if(|it| it.sequence <= through)
                && let Some(place) = places.next()
            {
                *place = Some(Range { address, size });
                self.bytes -= size;
            }
            !row.is_empty()
        });
        self.tolerated = 2 * self.bytes;
        places.peek().is_none()
    }

    /// The bytes of the blocks freed after a sequence number. Linear in the sizes.
    pub fn bytes_after(&self, sequence: u64) -> u64 {
        let later =
            |row: &VecDeque<Parked>| row.len() - row.partition_point(|it| it.sequence <= sequence);
        self.rows
            .iter()
            .map(|(size, row)| size * later(row) as u64)
            .sum()
    }
}
