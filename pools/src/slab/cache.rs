//! A lane's small blocks: a shelf of ready ones for each class, and the slabs behind the shelves.
//!
//! A free block is in exactly one place: its slab's vacancies, its own lane's shelf, or the mail on its
//! way there. So a lane hands out only blocks of its own slabs, and two busy threads write to no common
//! cache line.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use usmpool_providers::{Address, Result};

use crate::map::{FREE, LIVE, SLABS, Slab, Span};
use crate::owner::Identity;
use crate::pool::ensure;
use crate::{BucketStats, Idleness, Range, Sweep};

pub(crate) type SlabSpan = &'static Span<Slab>;

const SHELF_BYTES: u64 = 256 << 10;

/// How many blocks of `size` a shelf holds.
pub(super) fn shelf_capacity(size: u64) -> usize {
    (SHELF_BYTES / size).clamp(2, 256) as usize
}

#[derive(Clone, Copy)]
pub(super) struct FreeBlock {
    pub address: Address,
    pub state: &'static AtomicU8,
}

/// Blocks that other lanes freed, on their way home.
#[derive(Default)]
pub(crate) struct Parcel {
    pub(super) blocks: Vec<Posted>,
    pub(super) bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Posted {
    pub block: FreeBlock,
    pub home: u64,
    pub class: u32,
    pub size: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Class {
    pub size: u64,
    reciprocal: u64,
}

impl Class {
    pub fn new(size: u64) -> Self {
        Self {
            size,
            reciprocal: (1u64 << 32).div_ceil(size),
        }
    }

    /// `offset / size`, if a block starts at `offset`.
    #[inline(always)]
    pub fn index(self, offset: u64) -> u64 {
        offset.wrapping_mul(self.reciprocal) >> 32
    }
}

#[repr(C, align(128))]
pub(super) struct Shelf {
    /// Its capacity is the shelf's: zero until the class is first used, and then never grown.
    pub ready: Vec<FreeBlock>,
    pub class: Class,
    pub allocations: u64,
    /// The slots of the slabs that have vacancies.
    partial: Vec<u32>,
    slabs: u64,
    slabs_peak: u64,
    allocations_at_sweep: u64,
    idleness: Idleness,
}

impl Shelf {
    /// Says whether there was room.
    #[inline(always)]
    pub fn try_push(&mut self, block: FreeBlock) -> bool {
        let has_room = self.ready.len() != self.ready.capacity();
        if has_room {
            self.ready.push(block);
        }
        has_room
    }
}

/// The vacancies of one slab.
struct Stock {
    span: SlabSpan,
    vacant: Box<[u64]>,
    vacancies: u32,
    /// Its place in its shelf's `partial`, while it has vacancies.
    position: u32,
}

#[derive(Default)]
pub(crate) struct Cache {
    pub(super) shelves: Box<[Shelf]>,
    /// Whether other lanes change the states of this lane's blocks, so that it must use atomics too.
    pub(super) shared: bool,
    pub(super) outbox: Parcel,
    /// An empty parcel to trade for the inbox, so that collecting mail allocates nothing.
    pub(super) spare: Parcel,
    /// Slabs that have become empty. They go back to their source once the lock is released.
    pub(super) retired: Vec<SlabSpan>,
    stocks: Vec<Stock>,
}

impl Cache {
    #[cold]
    pub(super) fn furnish(&mut self, classes: &[Class]) {
        let shelf = |&class| Shelf {
            ready: Vec::new(),
            class,
            allocations: 0,
            partial: Vec::new(),
            slabs: 0,
            slabs_peak: 0,
            allocations_at_sweep: 0,
            idleness: Idleness::USED,
        };
        self.shelves = classes.iter().map(shelf).collect();
    }

    /// Makes `range` a slab of this lane.
    pub(super) fn add_slab(
        &mut self,
        range: Range,
        class: usize,
        home: u64,
        owner: &'static Identity,
    ) -> Result<()> {
        let shelf = &mut self.shelves[class];
        let blocks = (range.size / shelf.class.size) as usize;
        let slot = self.stocks.len() as u32;
        let span = SLABS.insert(range, owner, blocks.max(64), |slab| {
            slab.class.store(class as u16, Relaxed);
            slab.slot.store(slot, Relaxed);
            slab.home.store(home, Relaxed);
        })?;
        let vacant = (0..blocks)
            .step_by(64)
            .map(|first| u64::MAX >> (64 - (blocks - first).min(64)))
            .collect();
        self.stocks.push(Stock {
            span,
            vacant,
            vacancies: blocks as u32,
            position: shelf.partial.len() as u32,
        });
        shelf
            .ready
            .reserve_exact(shelf_capacity(shelf.class.size) - shelf.ready.len());
        shelf.partial.push(slot);
        shelf.slabs += 1;
        shelf.slabs_peak = shelf.slabs_peak.max(shelf.slabs);
        Ok(())
    }

    /// Half fills an empty shelf from the lane's slabs, as far as they have vacancies.
    pub(super) fn restock(&mut self, class: usize) {
        let shelf = &mut self.shelves[class];
        let wanted = shelf.ready.capacity() / 2;
        while shelf.ready.len() < wanted
            && let Some(&slot) = shelf.partial.last()
        {
            let stock = &mut self.stocks[slot as usize];
            let (base, states) = (stock.span.range().address, stock.span.detail.states);
            for (number, word) in stock.vacant.iter_mut().enumerate() {
                while *word != 0 && shelf.ready.len() < wanted {
                    let index = number * 64 + word.trailing_zeros() as usize;
                    *word &= *word - 1;
                    stock.vacancies -= 1;
                    shelf.ready.push(FreeBlock {
                        address: base.offset(index as u64 * shelf.class.size),
                        state: &states[index],
                    });
                }
            }
            if stock.vacancies == 0 {
                shelf.partial.pop();
            }
        }
        // The lowest address goes out first.
        shelf.ready.reverse();
    }

    /// Puts one of this lane's blocks on its shelf, making room if need be.
    #[inline]
    pub(super) fn shelve(&mut self, class: usize, block: FreeBlock, owner: &Identity) {
        let ready = &self.shelves[class].ready;
        if ready.len() == ready.capacity() {
            self.unshelve(class, ready.len().div_ceil(2), owner);
        }
        self.shelves[class].ready.push(block);
    }

    /// Returns the oldest `count` blocks of a shelf to their slabs.
    pub(super) fn unshelve(&mut self, class: usize, count: usize, owner: &Identity) {
        let mut ready = std::mem::take(&mut self.shelves[class].ready);
        for block in ready.drain(..count) {
            if let Some(span) = SLABS.owned(block.address, owner) {
                self.vacate(class, span, block.address);
            }
        }
        self.shelves[class].ready = ready;
    }

    fn vacate(&mut self, class: usize, span: SlabSpan, address: Address) {
        let (shelf, slot) = (&mut self.shelves[class], span.detail.slot.load(Relaxed));
        let stock = &mut self.stocks[slot as usize];
        let index = shelf.class.index(address.get() - span.base()) as usize;
        stock.vacant[index / 64] |= 1 << (index % 64);
        stock.vacancies += 1;
        if stock.vacancies == 1 {
            stock.position = shelf.partial.len() as u32;
            shelf.partial.push(slot);
        }
        self.retire_if_empty(class, slot);
    }

    #[inline]
    fn retire_if_empty(&mut self, class: usize, slot: u32) {
        let stock = &self.stocks[slot as usize];
        if u64::from(stock.vacancies + 1) * self.shelves[class].class.size > stock.span.size() {
            self.retire(class, slot);
        }
    }

    fn retire(&mut self, class: usize, slot: u32) {
        let (shelf, position) = (
            &mut self.shelves[class],
            self.stocks[slot as usize].position,
        );
        shelf.slabs -= 1;
        shelf.partial.swap_remove(position as usize);
        if let Some(&moved) = shelf.partial.get(position as usize) {
            self.stocks[moved as usize].position = position;
        }
        let span = self.stocks.swap_remove(slot as usize).span;
        if let Some(moved) = self.stocks.get(slot as usize) {
            moved.span.detail.slot.store(slot, Relaxed);
            if moved.vacancies != 0 {
                let class = usize::from(moved.span.detail.class.load(Relaxed));
                self.shelves[class].partial[moved.position as usize] = slot;
            }
        }
        span.detail.home.store(0, Relaxed);
        self.retired.push(span);
    }

    /// Empties every shelf or, given a sweep, those that have not been used within its window.
    pub(super) fn clear_shelves(&mut self, sweep: Option<&Sweep>, owner: &Identity) {
        for class in 0..self.shelves.len() {
            let shelf = &mut self.shelves[class];
            if std::mem::replace(&mut shelf.allocations_at_sweep, shelf.allocations)
                != shelf.allocations
            {
                shelf.idleness = Idleness::USED;
            }
            if sweep.is_none_or(|sweep| shelf.idleness.has_expired(sweep)) {
                let count = shelf.ready.len();
                self.unshelve(class, count, owner);
                self.retire_untouched(class);
            }
        }
    }

    /// A new slab goes unused if another thread restocked the shelf while it was being fetched.
    fn retire_untouched(&mut self, class: usize) {
        for position in (0..self.shelves[class].partial.len()).rev() {
            let slot = self.shelves[class].partial[position];
            self.retire_if_empty(class, slot);
        }
    }

    pub(super) fn shelved_bytes(&self) -> u64 {
        self.shelves
            .iter()
            .map(|shelf| shelf.ready.len() as u64 * shelf.class.size)
            .sum()
    }

    /// Takes every slab out of the map, live blocks or not.
    pub(super) fn abandon_slabs(&mut self) {
        for span in self
            .stocks
            .drain(..)
            .map(|stock| stock.span)
            .chain(self.retired.drain(..))
        {
            span.detail.home.store(0, Relaxed);
            span.detail
                .states
                .iter()
                .for_each(|state| state.store(FREE, Relaxed));
            SLABS.remove(span);
        }
    }

    /// Adds this lane's share to the statistics of each class.
    pub(super) fn count(&self, buckets: &mut [BucketStats]) {
        for (shelf, bucket) in self.shelves.iter().zip(&mut *buckets) {
            bucket.allocations += shelf.allocations;
            bucket.allocations_from_pool =
                bucket.allocations_from_pool.wrapping_add(shelf.allocations);
            bucket.frees += shelf.allocations;
            bucket.slabs_in_use_peak += shelf.slabs_peak;
        }
        for stock in &self.stocks {
            let bucket = &mut buckets[usize::from(stock.span.detail.class.load(Relaxed))];
            let live = stock
                .span
                .detail
                .states
                .iter()
                .filter(|it| it.load(Relaxed) == LIVE)
                .count();
            bucket.frees = bucket.frees.saturating_sub(live as u64);
            *if live == 0 {
                &mut bucket.slabs_idle
            } else {
                &mut bucket.slabs_in_use
            } += 1;
        }
    }

    /// Once no mail is on its way.
    pub(super) fn check(&self, home: u64) -> Result<()> {
        let mut unaccounted: Vec<i64> = self
            .shelves
            .iter()
            .map(|shelf| -(shelf.ready.len() as i64))
            .collect();
        for (slot, stock) in self.stocks.iter().enumerate() {
            let slab = &stock.span.detail;
            let class = usize::from(slab.class.load(Relaxed));
            let shelf = &self.shelves[class];
            ensure(
                slab.home.load(Relaxed) == home && slab.slot.load(Relaxed) as usize == slot,
                "a slab knows its place",
            )?;
            ensure(
                stock
                    .vacant
                    .iter()
                    .map(|word| word.count_ones())
                    .sum::<u32>()
                    == stock.vacancies,
                "vacancies are counted",
            )?;
            let listed = shelf.partial.get(stock.position as usize) == Some(&(slot as u32));
            ensure(
                listed == (stock.vacancies != 0),
                "a slab is listed while it has vacancies",
            )?;
            let blocks = (stock.span.size() / shelf.class.size) as usize;
            let free = slab.states[..blocks]
                .iter()
                .filter(|state| state.load(Relaxed) == FREE)
                .count();
            unaccounted[class] += free as i64 - i64::from(stock.vacancies);
        }
        ensure(
            unaccounted.iter().all(|&blocks| blocks == 0),
            "a free block is vacant or shelved",
        )?;
        let mut shelved = self.shelves.iter().flat_map(|shelf| &shelf.ready);
        ensure(
            shelved.all(|block| block.state.load(Relaxed) == FREE),
            "a shelved block is free",
        )
    }
}
