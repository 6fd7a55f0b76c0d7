//! The fast path of small blocks: a thread alone in its lane, and a shelf that is neither empty nor full.
//!
//! It is inlined into the caller, and calls nothing. Whatever it can't do, it leaves untouched.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use usmpool_providers::Address;

use super::cache::{Class, FreeBlock, SlabSpan};
use crate::classes::{Classes, TABLE_UNITS};
use crate::lanes::Lanes;
use crate::map::{FREE, LIVE};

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

impl Lanes {
    /// Hands out the top block of a shelf, and says whether it is time to look at the clock.
    #[inline(always)]
    pub fn allocate_quickly(&self, class: usize) -> Option<(Address, bool)> {
        let (lane, mut cache) = self.enter_biased()?;
        let shelf = cache.shelves.get_mut(class)?;
        let block = *shelf.ready.last()?;
        let balance = lane.ledger.after_adding(shelf.class.size)?;
        shelf.ready.pop();
        shelf.allocations += 1;
        block.state.store(LIVE, Relaxed);
        Some((block.address, lane.ledger.added(balance)))
    }

    /// Moves a block of the caller's own lane between states, one of which is `LIVE`. Returns its size,
    /// and whether it is time to look at the clock.
    #[inline(always)]
    pub fn change_quickly(
        &self,
        span: SlabSpan,
        address: Address,
        from: u8,
        to: u8,
    ) -> Option<(u64, bool)> {
        span.prefetch_states();
        let (lane, mut cache) = self.enter_biased()?;
        if span.detail.home.load(Relaxed) != lane.home {
            return None;
        }
        let shared = cache.shared;
        let shelf = cache
            .shelves
            .get_mut(usize::from(span.detail.class.load(Relaxed)))?;
        let (block, size) = (
            block_starting(span, shelf.class, address)?,
            shelf.class.size,
        );
        let balance = if to == LIVE {
            lane.ledger.after_adding(size)
        } else {
            lane.ledger.after_subtracting(size)
        }?;
        let ready = &mut shelf.ready;
        if (to == FREE && ready.len() == ready.capacity()) || !change_own(block, shared, from, to) {
            return None;
        }
        if to == FREE && ready.len() < ready.capacity() {
            ready.push(block);
        }
        if to == LIVE {
            return Some((size, lane.ledger.added(balance)));
        }
        lane.ledger.subtracted(balance);
        Some((size, false))
    }
}
