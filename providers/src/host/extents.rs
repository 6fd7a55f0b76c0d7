//! Best-fit carving of address ranges that a provider already has.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use super::{check_split, not_allocated};
use crate::{Address, Result};

/// How many tight extents a search tries before one that fits at any alignment.
const TIGHT_CANDIDATES: usize = 8;

/// Free and live ranges. They are disjoint, no two free ones touch, and `by_size` mirrors `free`.
#[derive(Debug)]
pub struct Extents {
    granule: u64,
    free: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
    live: BTreeMap<u64, u64>,
}

impl Extents {
    /// Nothing yet. Sizes will be rounded up to `granule`.
    pub fn new(granule: u64) -> Self {
        Self {
            granule,
            free: BTreeMap::new(),
            by_size: BTreeSet::new(),
            live: BTreeMap::new(),
        }
    }

    /// Makes a range free, and joins it to free neighbours.
    pub fn add(&mut self, address: Address, size: u64) {
        let (mut start, mut end) = (address.get(), address.get() + size);
        if let Some((&before, &length)) = self.free.range(..start).next_back()
            && before + length == start
        {
            self.remove_free(before);
            start = before;
        }
        end += self.remove_free(end);
        self.insert_free(start, end);
    }

    /// Takes a range from the smallest free extent that holds it.
    pub fn allocate(&mut self, size: u64, align: u64) -> Option<Address> {
        let size = size.checked_next_multiple_of(self.granule)?;
        let place = |&(length, start): &(u64, u64)| {
            let aligned = start.checked_next_multiple_of(align.max(1))?;
            (aligned.checked_add(size)? <= start + length).then_some((start, aligned))
        };
        let at_least = |length| self.by_size.range((length, 0)..);
        let (start, aligned) = (at_least(size).take(TIGHT_CANDIDATES))
            .chain(at_least(size.saturating_add(align)).take(1))
            .chain(at_least(size))
            .find_map(place)?;
        let end = start + self.remove_free(start);
        self.insert_free(start, aligned);
        self.insert_free(aligned + size, end);
        self.live.insert(aligned, size);
        Address::new(aligned)
    }

    /// Frees a live range.
    pub fn free(&mut self, address: Address, size: u64) -> Result<()> {
        let length = self.live_length(address, size)?;
        self.live.remove(&address.get());
        self.add(address, length);
        Ok(())
    }

    /// Makes two live ranges of one.
    pub fn split(&mut self, address: Address, size: u64, first: u64) -> Result<()> {
        let length = self.live_length(address, size)?;
        check_split(size, first, self.granule)?;
        self.live.extend([
            (address.get(), first),
            (address.get() + first, length - first),
        ]);
        Ok(())
    }

    /// Makes one live range of two that touch.
    pub fn merge(&mut self, low: Address, high: Address, size: u64) -> Result<()> {
        let first = self.live_length(low, high.get().wrapping_sub(low.get()))?;
        let second = self.live_length(high, size.wrapping_sub(first))?;
        self.live.remove(&high.get());
        self.live.insert(low.get(), first + second);
        Ok(())
    }

    /// Refuses a range that no live one covers.
    pub fn check_covered(&self, address: Address, size: u64) -> Result<()> {
        match self.live.range(..=address.get()).next_back() {
            Some((start, length)) if address.offset(size).get() <= start + length => Ok(()),
            _ => Err(not_allocated(address, size)),
        }
    }

    /// The length of the longest free extent.
    pub fn largest_free(&self) -> u64 {
        self.by_size.last().map_or(0, |&(length, _)| length)
    }

    fn live_length(&self, address: Address, size: u64) -> Result<u64> {
        let length = self.live.get(&address.get()).copied();
        length
            .filter(|&length| Some(length) == size.checked_next_multiple_of(self.granule))
            .ok_or_else(|| not_allocated(address, size))
    }

    fn insert_free(&mut self, start: u64, end: u64) {
        if start < end {
            self.free.insert(start, end - start);
            self.by_size.insert((end - start, start));
        }
    }

    /// Returns the length of the free extent at `start`, or zero if there was none.
    fn remove_free(&mut self, start: u64) -> u64 {
        let length = self.free.remove(&start);
        length
            .inspect(|&length| _ = self.by_size.remove(&(length, start)))
            .unwrap_or(0)
    }
}
