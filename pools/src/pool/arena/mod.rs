//! The `arena` pool: slabs for small blocks, over heaps of extents.
//!
//! Slabs have a heap of their own, so that a few tiny blocks never pin a large idle region. Other blocks
//! share one heap, which wastes least. If threads keep colliding there, each lane takes those
//! of up to 1 MiB to a side heap.

mod fit;
mod heap;
mod islands;
mod mapping;
mod ordered;
mod outlook;
mod overflow;
mod params;
mod pieces;
mod policy;
mod range;
mod regions;
mod reservation;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;
use usmpool_ctl::Knobs;
use usmpool_providers::{Address, Result};

use crate::backing::Backing;
use crate::base::{
    BlockState, Classes, Evidence, Range, Sweep, no_room_for_slab, not_a_block, round_up,
};
use crate::cache::ADDING;
use crate::extent::GRANULE;
use crate::pagemap::REGIONS;
use crate::pool::{Pool, SlabPool, SlabSource};
use crate::sync::ForkGuards;
use crate::sync::locked;
pub(crate) use heap::{ArenaHeap, Request};
pub(crate) use outlook::Outlook;
pub use params::ArenaParams;
pub(crate) use params::PARAMS;
pub(crate) use pieces::{Piece, Pieces};
use policy::{TUNING, most_with_side_heaps};

/// The heaps' numbers.
const LARGE: u16 = 0;
const SLABS: u16 = 1;
const HOST: u16 = 2;
const FIRST_SIDE: u16 = 3;

/// Collects, and fails if the host has no memory for that.
fn try_collect<T>(items: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    for item in items {
        all.try_reserve(1)?;
        all.push(item);
    }
    Ok(all)
}

/// Says yes to each size until they add up to `bytes`.
fn countdown(mut bytes: u64) -> impl FnMut(u64) -> bool {
    move |size| {
        let wanted = bytes != 0;
        bytes = bytes.saturating_sub(size);
        wanted
    }
}

pub(crate) struct Arena {
    backing: Arc<Backing>,
    pub large: Arc<ArenaHeap>,
    slabs: ArenaHeap,
    /// Has the overflow, where that is whole blocks.
    host: ArenaHeap,
    sides: OnceLock<Vec<CachePadded<ArenaHeap>>>,
    /// Whether the user has reserved memory, which the other heaps then draw on too.
    has_reserve: AtomicBool,
}

impl Arena {
    pub fn create(backing: Arc<Backing>, mut params: ArenaParams) -> Result<SlabPool<Self>> {
        params.resolve(backing.provider())?;
        if let Some(most) = params.lanes {
            backing.lanes.set_most(most as usize);
        }
        let smallest = params.min_block.unwrap_or(1);
        // A unit beyond the driver's alignment would have every region padded.
        let least_unit = TUNING
            .least_unit
            .min(backing.provider().info().max_alignment);
        let unit = smallest.max(least_unit);
        let plain = ArenaParams {
            virtual_memory: Some(false),
            keep_regions: true,
            ..params.clone()
        };
        backing
            .maps_regions
            .store(params.virtual_memory == Some(true), Relaxed);
        let on_host = ArenaParams {
            virtual_memory: Some(false),
            region_size: None,
            slack_percent: Some(0),
            ..params.clone()
        };
        let host = ArenaHeap::new(backing.clone(), on_host, HOST, unit);
        let slabs = ArenaHeap::new(backing.clone(), plain, SLABS, least_unit);
        let large = Arc::new(ArenaHeap::new(backing.clone(), params, LARGE, unit));
        let largest_small = if large.whole { 0 } else { GRANULE };
        let source = Self {
            backing: backing.clone(),
            large,
            slabs,
            host,
            sides: OnceLock::new(),
            has_reserve: false.into(),
        };
        Ok(SlabPool::new(
            backing,
            Classes::new(smallest, TUNING.classes_per_doubling),
            largest_small,
            GRANULE,
            source,
        ))
    }

    fn all_heaps(&self) -> impl Iterator<Item = &ArenaHeap> {
        self.heaps().chain([&self.host])
    }

    /// Those of the device's memory.
    fn heaps(&self) -> impl Iterator<Item = &ArenaHeap> {
        let sides = self.sides.get().into_iter().flatten().map(|side| &**side);
        [&*self.large, &self.slabs].into_iter().chain(sides)
    }

    /// The heap whose memory holds `address`.
    fn heap_at(&self, address: Address) -> Option<&ArenaHeap> {
        match REGIONS
            .owned(address, self.backing.record)?
            .detail
            .group
            .load(Relaxed)
        {
            LARGE => Some(&self.large),
            SLABS => Some(&self.slabs),
            HOST => Some(&self.host),
            side => Some(self.sides.get()?.get(usize::from(side - FIRST_SIDE))?),
        }
    }

    /// The heap for the calling thread's block.
    fn own_heap(&self, request: &Request) -> &ArenaHeap {
        if !self.large.turns_away(request) {
            return &self.large;
        }
        // With no host memory for side heaps, threads go on sharing.
        let sides = self.sides.get().or_else(|| self.create_sides());
        sides.map_or(&self.large, |it| &it[self.backing.lanes.own_number() - 1])
    }

    #[cold]
    fn create_sides(&self) -> Option<&Vec<CachePadded<ArenaHeap>>> {
        // A fork must see every heap that a thread may be in.
        let _adding = locked(&ADDING);
        let ArenaHeap { params, unit, .. } = &*self.large;
        let side = |number| ArenaHeap::new(self.backing.clone(), params.clone(), number, *unit);
        let numbers = (FIRST_SIDE..).take(self.backing.lanes.most() - 1);
        let sides = try_collect(numbers.map(side).map(CachePadded::new)).ok()?;
        Some(self.sides.get_or_init(|| sides))
    }

    /// Allocates from another lane's heap, once the pool holds too much. Where threads free each other's blocks,
    /// every side heap would otherwise grow to the peak of them all.
    #[inline(never)]
    fn reuse_elsewhere(&self, own: &ArenaHeap, request: &Request) -> Option<Range> {
        let sides = self.sides.get()?;
        if own.number == SLABS || request.size > TUNING.small_block {
            return None;
        }
        let usage = self.backing.lanes.usage();
        if usage.held <= most_with_side_heaps(usage.in_use_peak, self.large.params.slack_percent) {
            return None;
        }
        // Each lane starts with the next, so that they do not all crowd one heap.
        let (before, after) = sides.split_at(self.backing.lanes.own_number());
        let others = after.iter().chain(before).map(|side| &**side);
        (others.chain([&*self.large])).find_map(|heap| heap.reuse(request))
    }

    /// Allocates from what `heap` holds, else from the user's reserve or another lane, and else from new memory.
    #[inline(always)]
    fn block_from(&self, heap: &ArenaHeap, request: &Request) -> Result<Range> {
        let from_reserve = || {
            (heap.number != LARGE && self.has_reserve.load(Relaxed))
                .then(|| self.large.reuse(request))?
        };
        match (heap.reuse(request).or_else(from_reserve))
            .or_else(|| self.reuse_elsewhere(heap, request))
        {
            Some(block) => Ok(block),
            None if heap.number == SLABS
                && request.size > self.backing.provider().largest_request() =>
            {
                Err(no_room_for_slab())
            }
            None => heap.grow(request, None),
        }
    }

    fn change(&self, address: Address, from: BlockState, to: BlockState) -> Result<u64> {
        self.heap_at(address)
            .and_then(|heap| heap.change(address, from, to))
            .ok_or_else(|| not_a_block(address))
    }

    fn free_from(&self, address: Address, state: BlockState) -> Result<u64> {
        let evidence = match state {
            BlockState::PARKED => Evidence::Events,
            _ => Evidence::UsersWord,
        };
        self.heap_at(address)
            .and_then(|heap| heap.free(address, state, evidence))
            .ok_or_else(|| not_a_block(address))
    }
}

impl SlabSource for Arena {
    fn take_slab(&self, _class: usize, block: u64, _align: u64) -> Result<Range> {
        // A slab on a granule of the page map is found without a guess, and is aligned for any class.
        let request = Request {
            state: BlockState::LENT,
            ..self.slabs.request(
                round_up(block * TUNING.slab_blocks, TUNING.slab_unit),
                TUNING.slab_unit,
            )
        };
        self.block_from(&self.slabs, &request)
    }

    fn return_slab(&self, _class: usize, slab: Range) {
        // Only a slab that was lent comes back.
        let _ = self.free_from(slab.address, BlockState::LENT);
    }
}

// SAFETY: the heap's extents tile its regions, and it changes them under its lock.
unsafe impl Pool for Arena {
    #[inline(never)]
    fn allocate(&self, size: u64, align: u64) -> Result<Address> {
        let request = self.large.request(size, align);
        let block = self.block_from(self.own_heap(&request), &request)?;
        Ok(self.backing.hand_out(block))
    }

    #[inline]
    unsafe fn free(&self, address: Address) -> Result<()> {
        self.backing
            .note_freed(self.free_from(address, BlockState::LIVE)?);
        Ok(())
    }

    fn block_at(&self, address: Address) -> Option<Range> {
        self.heap_at(address)?.block_at(address)
    }

    fn trim(&self, keep: u64) -> Result<()> {
        let outcomes = self.heaps().map(|heap| heap.trim(keep));
        outcomes.fold(Ok(()), Result::and)
    }

    fn allocate_exact(&self, size: u64, align: u64) -> Result<Address> {
        let request = Request {
            exact: true,
            ..self.large.request(size, align)
        };
        let held = self
            .heaps()
            .filter(|heap| heap.number != SLABS)
            .find_map(|heap| heap.reuse(&request));
        let block = held.map_or_else(|| self.large.grow(&request, None), Ok);
        let block = block.or_else(|error| self.slabs.reuse(&request).ok_or(error))?;
        Ok(self.backing.hand_out(block))
    }

    fn block_size(&self, size: u64, align: u64) -> u64 {
        self.large.request(size, align).size
    }

    fn resize(&self, address: Address, size: u64) -> bool {
        let size = self.block_size(size, 0);
        let old_size = self
            .heap_at(address)
            .and_then(|heap| heap.resize(address, size));
        old_size
            .inspect(|&old_size| self.backing.note_resized(old_size, size))
            .is_some()
    }

    fn park(&self, address: Address) -> Result<u64> {
        let size = self.change(address, BlockState::LIVE, BlockState::PARKED)?;
        self.backing.note_freed(size);
        Ok(size)
    }

    fn unpark(&self, address: Address) -> Result<()> {
        self.backing
            .note_allocated(self.change(address, BlockState::PARKED, BlockState::LIVE)?);
        Ok(())
    }

    unsafe fn free_parked(&self, address: Address) -> Result<()> {
        self.free_from(address, BlockState::PARKED).map(drop)
    }

    fn decay(&self, sweep: &Sweep) {
        self.heaps().for_each(|heap| heap.decay(sweep));
    }

    fn reserve(&self, bytes: u64) -> Result<()> {
        self.has_reserve.store(true, Relaxed);
        self.large.reserve(bytes)?;
        // Slabs get some room of their own, or a single small block could pin all of the reserve.
        let share = (bytes / TUNING.slab_reserve_divisor).min(TUNING.largest_slab_reserve);
        if share >= TUNING.slab_unit && !self.large.whole {
            // It is an extra: the reserve serves slabs without it.
            let _ = self.slabs.reserve(share);
        }
        Ok(())
    }

    fn largest_free(&self) -> u64 {
        self.heaps().map(ArenaHeap::largest_free).max().unwrap_or(0)
    }

    fn can_serve(&self, size: u64) -> bool {
        self.block_size(size, 0) <= self.largest_free()
    }

    fn idle_bytes(&self) -> u64 {
        self.heaps().map(ArenaHeap::idle_bytes).sum()
    }

    fn lock_for_fork(&'static self, guards: &mut ForkGuards) {
        self.all_heaps()
            .for_each(|heap| heap.state.lock_for_fork(guards));
    }

    fn knobs(&self) -> Knobs<'_> {
        PARAMS.on(&self.large.params)
    }

    fn check(&self) -> Result<()> {
        self.all_heaps().try_for_each(ArenaHeap::check)
    }
}
