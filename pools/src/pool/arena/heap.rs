//! An extent table behind a lock, with the memory that it describes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};

use usmpool_providers::{Address, Result};

use super::islands::Islands;
use super::policy::{Policy, TUNING};
use super::reservation::Reservation;
use super::{ArenaParams, SLABS, countdown, try_collect};
use crate::backing::{Backing, Memory};
use crate::base::{
    BlockState, Evidence, FreePoint, Home, HostUse, Idleness, Range, StreamId, Sweep, round_up,
};
use crate::extent::{Extent, ExtentTable, GRANULE, Id};
use crate::pagemap::{REGIONS, RegionSpan};
use crate::sync::{Guard, HEAP, Lock, Thread};

#[derive(Clone, Copy)]
pub(crate) struct Request {
    /// The size of the block, if it shares its area.
    pub size: u64,
    /// The least that a region of its own must have.
    pub(super) needed: u64,
    pub(super) align: u64,
    pub(super) state: BlockState,
    /// The stream whose pending memory is as good as clean.
    pub own: StreamId,
    /// Whether the host should not wait for the device.
    pub ordered: bool,
    /// Whether memory is so short that any fit will do, and no spare byte may be asked for.
    pub exact: bool,
    pub(super) host: HostUse,
}

impl Request {
    /// The same request from a stream-ordered call.
    #[inline(always)]
    pub fn ordered(self, own: StreamId) -> Self {
        Self {
            own,
            ordered: true,
            ..self
        }
    }

    /// How far a search goes.
    pub(super) fn depth(&self, usual: usize) -> usize {
        if self.exact { usize::MAX } else { usual }
    }
}

/// Whether growth may ask its caller to wait for the request's own stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Waiting {
    Allowed,
    Never,
}

pub(super) enum Growth {
    Block(Range),
    /// Memory that is pending until this point would save growing.
    WaitFor(FreePoint),
}

pub(super) struct HeapState {
    pub table: ExtentTable,
    pub policy: Policy,
    /// By area.
    pub regions: Vec<Option<RegionSpan>>,
    /// The largest block of the small zone.
    pub small_block: u64,
    pub islands: Islands,
    /// Whether each block must have its region to itself.
    pub whole: bool,
    /// Whether the user has reserved any area.
    pub has_reserve: bool,
}

pub(crate) struct ArenaHeap {
    pub(super) state: Lock<HeapState, HEAP>,
    pub(super) backing: Arc<Backing>,
    pub(super) params: ArenaParams,
    /// Tells this heap's regions from those of the pool's other heaps.
    pub(super) number: u16,
    /// What every block's address and size are a multiple of.
    pub(super) unit: u64,
    /// As in `state`, for use without the lock.
    pub(super) whole: bool,
    /// Whether growth maps chunks. It ends if no range can be reserved.
    pub(super) maps: AtomicBool,
    /// The thread that is mapping chunks, or zero.
    pub(super) mapper: AtomicUsize,
    pub(super) reservation: OnceLock<Reservation>,
    /// How often an allocation has found the heap in use since the last sweep, up to `most_collisions`.
    collisions: AtomicU32,
}

impl ArenaHeap {
    pub(super) fn new(backing: Arc<Backing>, params: ArenaParams, number: u16, unit: u64) -> Self {
        let whole = params.whole_allocations == Some(true);
        let maps = params.virtual_memory == Some(true);
        let small_block = match params.region_size {
            _ if whole || number == SLABS => u64::MAX,
            Some(least) if !maps => least.max(TUNING.small_block),
            _ => TUNING.small_block,
        };
        let state = HeapState {
            table: ExtentTable::default(),
            policy: Policy::new(params.slack_percent),
            regions: Vec::new(),
            small_block,
            islands: Islands::default(),
            whole,
            has_reserve: false,
        };
        Self {
            state: Lock::new(state),
            backing,
            params,
            number,
            unit,
            whole,
            maps: maps.into(),
            mapper: 0.into(),
            reservation: OnceLock::new(),
            collisions: 0.into(),
        }
    }

    #[inline(always)]
    pub fn request(&self, size: u64, align: u64) -> Request {
        let needed = round_up(size, self.unit);
        Request {
            size: match self.whole {
                true => self.whole_pages(needed),
                false => needed.max(GRANULE),
            },
            needed,
            align: align.max(self.unit),
            state: BlockState::LIVE,
            own: StreamId::NONE,
            ordered: false,
            exact: false,
            host: HostUse::Never,
        }
    }

    /// What a region of `size` takes from the driver. The rest of its last page costs nothing.
    #[inline(never)]
    pub(super) fn whole_pages(&self, size: u64) -> u64 {
        self.backing.provider().footprint(size)
    }

    /// Whether small blocks come from here too, and not from slabs.
    #[inline(always)]
    pub fn serves_all(&self) -> bool {
        self.whole || self.unit > GRANULE
    }

    pub fn moves_chunks(&self) -> bool {
        self.maps.load(Relaxed)
    }

    /// Whether a block in `state` starts at `address`.
    pub fn holds(&self, address: Address, state: BlockState) -> bool {
        self.with_block(address, state, |_, _| ()).is_some()
    }

    /// Whether the calling thread should take a plain allocation to a side heap. Each side heap has a peak of
    /// its own, so only small blocks go there.
    #[inline(always)]
    pub fn turns_away(&self, request: &Request) -> bool {
        self.collisions.load(Relaxed) >= TUNING.most_collisions
            && request.size <= TUNING.small_block
            && self.backing.lanes.own_number() != 0
    }

    #[inline(never)]
    fn lock_counting(&self) -> Guard<'_, HeapState> {
        self.state.try_use().unwrap_or_else(|| {
            // Chunks move only within one heap, so with virtual memory there is just the one.
            if !self.moves_chunks() && self.collisions.load(Relaxed) < TUNING.most_collisions {
                self.collisions.fetch_add(1, Relaxed);
            }
            self.state.lock()
        })
    }

    /// Allocates from one free extent, with no driver call.
    #[inline(always)]
    pub fn reuse(&self, request: &Request) -> Option<Range> {
        let locked = self.state.lock_biased(Thread::current());
        let state = &mut *locked.unwrap_or_else(|| self.lock_counting());
        let fast = match request.own {
            _ if request.exact || self.whole || request.align > self.unit => None,
            StreamId::NONE => state.take_clean_fast(request.size, request.state),
            own => state.take_own_fast(request.size, request.state, own),
        };
        let size = request.size;
        (fast.map(|address| Range { address, size })).or_else(|| state.take(&{ *request }, size))
    }

    /// Allocates where the block could double without moving, if the heap has such a place.
    pub fn reuse_with_room(&self, request: &Request) -> Option<Range> {
        if self.whole || self.turns_away(request) {
            return None;
        }
        self.state.lock().take(request, 2 * request.size)
    }

    /// Allocates where [`Self::reuse`] found nothing: on chunks that it maps, or else in a new region. Rather
    /// than hold far more than the live peak, it may once call `wait`, which blocks the host until the
    /// request's stream has passed a point.
    #[inline(never)]
    pub fn grow(&self, request: &Request, mut wait: Option<&dyn Fn(FreePoint)>) -> Result<Range> {
        loop {
            let waiting = wait.map_or(Waiting::Never, |_| Waiting::Allowed);
            let mapped = match self.moves_chunks() {
                true => self.grow_mapped(request, waiting)?,
                false => None,
            };
            match mapped.map_or_else(|| self.grow_plain(request, waiting), Ok)? {
                Growth::Block(block) => return Ok(block),
                Growth::WaitFor(point) => wait.take().into_iter().for_each(|wait| wait(point)),
            }
        }
    }

    /// How many more bytes the limits and the budget allow. It may ask the driver.
    pub(super) fn room(&self) -> u64 {
        match self.home() {
            Home::Host => self.backing.overflow.room(),
            _ => self.backing.provider().room().min(self.backing.room()),
        }
    }

    /// Whether returning memory would block a call that should not wait.
    pub(super) fn release_blocks(
        &self,
        request: &Request,
        memory: Memory,
        evidence: Evidence,
    ) -> bool {
        request.ordered && self.backing.release_would_block(memory, evidence)
    }

    /// Makes room for `bytes`, in as few pieces as the provider allows.
    pub(super) fn reserve(&self, bytes: u64) -> Result<()> {
        let largest = self.backing.provider().largest_request().max(1);
        let mut blocks = try_collect((0..bytes.div_ceil(largest)).map(|_| None))?;
        let outcome = (0..).zip(&mut blocks).try_for_each(|(index, block)| {
            let mut request = self.request(largest.min(bytes - index * largest), 0);
            request.state = BlockState::LENT;
            let usual = (self.reuse(&request)).map_or_else(|| self.grow(&request, None), Ok);
            request.exact = true;
            *block = Some(usual.or_else(|error| match error.is_out_of_memory() {
                true => self.grow(&request, None),
                false => Err(error),
            })?);
            Ok(())
        });
        for block in blocks.into_iter().flatten() {
            self.with_block(block.address, BlockState::LENT, |table, id| {
                table.set_reserved(table.extent(id).area);
                table.free(id, FreePoint::NONE, Evidence::Events);
            });
            self.state.lock().has_reserve = true;
        }
        outcome
    }

    /// Returns the idle regions and chunks that `choose` picks, given their size.
    pub(super) fn shrink(&self, mut choose: impl FnMut(u64, &mut Idleness) -> bool) -> Result<()> {
        let before = self.state.visit().table.held();
        let outcome =
            (self.release_regions(&mut choose)).and(self.release_chunks(Home::Device, &mut choose));
        let state = &mut *self.state.visit();
        if state.table.held() < before {
            state.policy.forget_peaks(&mut state.table);
            state.islands.have_stranded = false;
        }
        outcome
    }

    /// Returns idle memory until at most `keep` bytes of the pool's are cached.
    pub(super) fn trim(&self, keep: u64) -> Result<()> {
        let mut wanted = countdown(self.backing.cached().saturating_sub(keep));
        self.shrink(|size, _| wanted(size))
    }

    pub(super) fn decay(&self, sweep: &Sweep) {
        // Once threads use side heaps they stop colliding here, so a count that has reached its bound stays.
        let forget = |count| (count < TUNING.most_collisions).then_some(0);
        let _ = self.collisions.fetch_update(Relaxed, Relaxed, forget);
        let mut held = self.backing.held();
        // Failures have been counted, and the memory stays for the next sweep.
        let _ = self.shrink(|size, idleness| {
            let goes = idleness.has_expired(sweep) && sweep.allows(held, size);
            held -= if goes { size.min(held) } else { 0 };
            goes
        });
    }

    /// What a trim could return now. It looks at every free extent.
    pub(super) fn idle_bytes(&self) -> u64 {
        let state = self.state.visit();
        let table = &state.table;
        let regions = table.idle_regions(StreamId::NONE);
        regions
            .map(|it| table.areas[it.0 as usize].size)
            .sum::<u64>()
            + state.releasable_chunks(Home::Device).count() as u64 * table.chunks.size()
    }

    /// Runs `change` on this heap's block in `state` at `address`, and returns the block's size.
    #[inline(always)]
    pub(super) fn with_block(
        &self,
        address: Address,
        state: BlockState,
        change: impl FnOnce(&mut ExtentTable, Id),
    ) -> Option<u64> {
        let area = self.area_at(address)?;
        let table = &mut self.state.lock().table;
        let id = table.block_starting(area, address.get(), state)?;
        let size = table.extent(id).size;
        change(table, id);
        Some(size)
    }

    #[inline(always)]
    pub(super) fn area_at(&self, address: Address) -> Option<u32> {
        // A block in the reserved range needs no look at the page map.
        if let Some(area) = self.reservation.get().and_then(|it| it.area_at(address)) {
            return Some(area);
        }
        let region = &REGIONS.owned(address, self.backing.record)?.detail;
        (region.group.load(Relaxed) == self.number).then(|| region.index.load(Relaxed))
    }

    /// Frees a block in `state` that the device has finished with, and returns its size.
    #[inline(always)]
    pub fn free(&self, address: Address, state: BlockState, evidence: Evidence) -> Option<u64> {
        self.free_block(address, state, FreePoint::NONE, evidence)
    }

    /// Frees a block in `state` that is pending until `point`, and returns its size.
    #[inline]
    pub fn free_pending(
        &self,
        address: Address,
        state: BlockState,
        point: FreePoint,
    ) -> Option<u64> {
        self.free_block(address, state, point, Evidence::Events)
    }

    #[inline(always)]
    fn free_block(
        &self,
        address: Address,
        state: BlockState,
        point: FreePoint,
        evidence: Evidence,
    ) -> Option<u64> {
        let area = self.area_at(address)?;
        self.state
            .lock()
            .table
            .free_at(area, address.get(), state, point, evidence)
    }

    /// Makes a live block `size` long where it is, if the policy allows, and returns its old size.
    pub(super) fn resize(&self, address: Address, size: u64) -> Option<u64> {
        let area = self.area_at(address).filter(|_| !self.whole)?;
        let HeapState { table, policy, .. } = &mut *self.state.lock();
        let id = table.block_starting(area, address.get(), BlockState::LIVE)?;
        let old_size = table.extent(id).size;
        let allowed = table.areas[area as usize].risk_of(size) <= policy.spare_risk(table);
        (allowed && table.resize(id, size)).then_some(old_size)
    }

    pub(super) fn change(&self, address: Address, from: BlockState, to: BlockState) -> Option<u64> {
        self.with_block(address, from, |table, id| table.set_state(id, to))
    }

    pub(super) fn block_at(&self, address: Address) -> Option<Range> {
        let area = self.area_at(address)?;
        let state = self.state.lock();
        let block = state
            .table
            .block_holding(area, address.get(), BlockState::LIVE)?;
        Some(Range {
            address: Address::new(block.start)?,
            size: block.size,
        })
    }

    /// Stops clean memory from merging with pending neighbours.
    pub fn keep_clean(&self) {
        self.state.lock().table.keeps_clean = true;
    }

    /// Notes that a stream has passed `point`.
    pub fn complete(&self, point: FreePoint) {
        self.state.lock().table.complete(point);
    }

    /// Lets every stream use what is complete, but for the extents of `except`.
    pub fn clean(&self, except: StreamId) {
        self.state.lock().table.clean(except);
    }

    pub fn pending_bytes(&self, stream: StreamId) -> u64 {
        self.state.visit().table.pending_bytes(stream)
    }

    /// It looks at every free extent.
    pub(super) fn largest_free(&self) -> u64 {
        let table = &self.state.visit().table;
        let free = table.free_extents(0).map(|id| table.extent(id));
        let backed = |extent: &Extent| match table.area_of(extent).is_range {
            true => table.chunks.longest_ready(extent.start..extent.end()),
            false => extent.size,
        };
        let ready = free.filter(|extent| table.is_complete(extent.point()));
        ready.map(backed).max().unwrap_or(0)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.state.visit().table.check()
    }
}
