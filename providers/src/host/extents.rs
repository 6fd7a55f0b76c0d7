//! The allocations in address ranges that a provider already has.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use super::{check_split, not_allocated};
use crate::gaps::Gaps;
use crate::{Address, Result};

/// Free and live ranges, all disjoint.
#[derive(Debug)]
pub struct Extents {
    granule: u64,
    free: Gaps,
    /// Lengths, by start.
    live: BTreeMap<u64, u64>,
}

impl Extents {
    /// Nothing yet. Sizes will be rounded up to `granule`.
    pub fn new(granule: u64) -> Self {
        Self {
            granule,
            free: Gaps::default(),
            live: BTreeMap::new(),
        }
    }

    /// Makes a range free.
    pub fn add(&mut self, address: Address, size: u64) {
        self.free.give(address.get()..address.get() + size);
    }

    /// Takes a range from the smallest free extent that holds it.
    pub fn allocate(&mut self, size: u64, align: u64) -> Option<Address> {
        let size = size.checked_next_multiple_of(self.granule)?;
        let start = self.free.take(size, align)?.start;
        self.live.insert(start, size);
        Address::new(start)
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
        self.free.largest()
    }

    fn live_length(&self, address: Address, size: u64) -> Result<u64> {
        let length = self.live.get(&address.get()).copied();
        length
            .filter(|&length| Some(length) == size.checked_next_multiple_of(self.granule))
            .ok_or_else(|| not_allocated(address, size))
    }
}
