//! The fast path of small blocks: a thread alone in its lane, and a shelf that is neither empty nor full.
//!
//! It is inlined into the caller. Whatever it can't do, it leaves as it was.

#![forbid(unsafe_code)]

use std::hint::cold_path;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use usmpool_providers::Address;

use super::cache::{Cache, Class, FreeBlock, Shelf, SlabSpan};
use crate::classes::{Classes, TABLE_UNITS};
use crate::lanes::{Lane, Lanes};
use crate::map::{FREE, LIVE, PARKED};

/// Which requests are small, for a caller that does not know the pool's type.
#[derive(Clone, Copy)]
pub(crate) struct Quick {
    table: &'static [u8; TABLE_UNITS],
    unit_bits: u32,
    /// Zero where there are no slabs.
    largest: u64,
    max_align: u64,
}

impl Quick {
    pub const NONE: Self = Self {
        table: &[0; _],
        unit_bits: 0,
        largest: 0,
        max_align: 0,
    };

    pub(super) fn new(classes: Classes, largest: u64, max_align: u64) -> Self {
        let largest = largest.min(classes.smallest() * TABLE_UNITS as u64);
        Self {
            table: classes.table(),
            unit_bits: classes.smallest().ilog2(),
            largest,
            max_align,
        }
    }

    /// The class of a valid small request. Any other gets `None`.
    #[inline(always)]
    pub fn class_for(&self, size: u64, align: u64) -> Option<usize> {
        let mask = align.saturating_sub(1);
        let last = size.wrapping_sub(1) | mask;
        let is_small = last < self.largest && align & mask == 0 && align <= self.max_align;
        is_small.then(|| self.table[(last >> self.unit_bits) as usize % TABLE_UNITS].into())
    }
}

/// The block that starts at `address`, if one does.
#[inline(always)]
pub(super) fn block_starting(span: SlabSpan, class: Class, address: Address) -> Option<FreeBlock> {
    let offset = address.get().wrapping_sub(span.base());
    let index = class.index(offset);
    let state = span.detail.states.get(index as usize)?;
    (index * class.size == offset).then_some(FreeBlock { address, state })
}

/// Changes the state of a block whose lane is locked.
#[inline(always)]
pub(super) fn change_own(block: FreeBlock, shared: bool, from: u8, to: u8) -> bool {
    if shared {
        return block
            .state
            .compare_exchange(from, to, Acquire, Relaxed)
            .is_ok();
    }
    let matches = block.state.load(Relaxed) == from;
    if matches {
        block.state.store(to, Relaxed);
    }
    matches
}

/// The shelf of a slab and its block at `address`, if the slab is this lane's.
#[inline(always)]
fn own_block<'a>(
    lane: &Lane,
    cache: &'a mut Cache,
    span: SlabSpan,
    address: Address,
) -> Option<(&'a mut Shelf, FreeBlock)> {
    if span.detail.home.load(Relaxed) != lane.home {
        return None;
    }
    let class = usize::from(span.detail.class.load(Relaxed));
    let shelf = cache.shelves.get_mut(class)?;
    let block = block_starting(span, shelf.class, address)?;
    Some((shelf, block))
}

impl Lanes {
    /// Hands out the top block of a shelf, and says whether it is time to look at the clock.
    #[inline(always)]
    pub fn allocate_quickly<const BIASED: bool>(
        &self,
        class: usize,
        in_lane: impl FnOnce(&Lane),
    ) -> Option<(Address, bool)> {
        let (lane, mut cache) = self.try_enter::<BIASED>()?;
        let shelf = cache.shelves.get_mut(class)?;
        let block = *shelf.ready.last()?;
        let rest = shelf.ready.len() - 1;
        let ticks = lane.ledger.try_add(shelf.class.size)?;
        shelf.ready.truncate(rest);
        shelf.allocations += 1;
        block.state.store(LIVE, Relaxed);
        in_lane(lane);
        Some((block.address, ticks))
    }

    /// Frees or parks a live block of the caller's own lane, and returns its size.
    #[inline(always)]
    pub fn end_quickly<const BIASED: bool>(
        &self,
        span: SlabSpan,
        address: Address,
        to: u8,
        in_lane: impl FnOnce(&Lane),
    ) -> Option<u64> {
        span.prefetch_states();
        let (lane, mut cache) = self.try_enter::<BIASED>()?;
        let shared = cache.shared;
        let (shelf, block) = own_block(lane, &mut cache, span, address)?;
        let size = shelf.class.size;
        if to == FREE && !shelf.try_push(block) {
            return None;
        }
        if change_own(block, shared, LIVE, to) {
            if lane.ledger.try_subtract(size) {
                in_lane(lane);
                return Some(size);
            }
            block.state.store(LIVE, Relaxed);
        }
        cold_path();
        if to == FREE {
            shelf.ready.pop();
        }
        None
    }

    /// Makes a parked block of the caller's own lane live, and says whether it is time to look at the clock.
    #[inline(always)]
    pub fn unpark_quickly(&self, span: SlabSpan, address: Address) -> Option<bool> {
        let (lane, mut cache) = self.try_enter::<true>()?;
        let shared = cache.shared;
        let (shelf, block) = own_block(lane, &mut cache, span, address)?;
        change_own(block, shared, PARKED, LIVE)
            .then(|| lane.ledger.add(&self.totals, shelf.class.size))
    }
}
