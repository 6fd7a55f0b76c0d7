//! Choosing a block's place in the reserved range, and the chunks that will back it. Nothing here calls the driver.

#![forbid(unsafe_code)]

use std::cell::{Cell, OnceCell};
use std::cmp::Reverse;
use std::ops::Range;

use usmpool_providers::Result;

use super::heap::{HeapState, Request};
use super::policy::TUNING;
use super::try_collect;
use crate::base::{Evidence, FreePoint, Home, HostUse, StreamId, round_up};
use crate::extent::{Extent, ExtentTable, Id, Mapping, Zone};

/// What it takes to back a slot, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    /// Its chunk is active here, or idle and mapped here too.
    Nothing,
    /// A chunk must be mapped, in place of any stale mapping.
    Chunk,
    /// It can't be backed now.
    Blocked,
}

/// What a call may do to unmap a slot.
#[derive(Clone, Copy, Default)]
pub(super) struct Unmapping {
    /// Whether it may unmap at all.
    pub allowed: bool,
    /// Whether it may unmap where only the user's word says that the device has finished.
    pub unproven: bool,
    /// Whether it may first wait for its own stream.
    pub after_wait: bool,
}

/// A planner sorts the holes once it has had to look through them this often.
const SCANS_BEFORE_SORTING: u32 = 4;

/// Works out what places in the range would cost a stream.
pub(super) struct Planner<'a> {
    table: &'a ExtentTable,
    own: StreamId,
    pub unmapping: Unmapping,
    /// How many of a block's slots may keep the host's chunks that they have. It is zero unless the block overflows.
    pub most_on_host: usize,
    /// The free extent of the last idle chunk found. The next one is likely to be in it too.
    last_hole: Cell<Option<Id>>,
    scans: Cell<u32>,
    /// The free extents that are as long as a chunk, by address, if the host had memory for the list.
    sorted_holes: OnceCell<Option<Vec<Id>>>,
}

impl<'a> Planner<'a> {
    pub fn new(table: &'a ExtentTable, own: StreamId) -> Self {
        Self {
            table,
            own,
            unmapping: Unmapping::default(),
            most_on_host: 0,
            last_hole: Cell::new(None),
            scans: Cell::new(0),
            sorted_holes: OnceCell::new(),
        }
    }

    /// The free extent at `address`, if it is as long as a chunk. A heap that overflows has thousands of stale
    /// slots, each of which asks.
    fn hole_at(&self, address: u64) -> Option<Id> {
        let (table, start) = (self.table, |id: &Id| self.table.extent(*id).start);
        let holds = |id: &Id| (start(id)..table.extent(*id).end()).contains(&address);
        if let Some(hole) = self.last_hole.get().filter(holds) {
            return Some(hole);
        }
        let holes = || table.free_extents(table.chunks.size());
        let sort = || {
            let mut all = try_collect(holes()).ok()?;
            all.sort_unstable_by_key(start);
            Some(all)
        };
        let is_worth_sorting = self.scans.replace(self.scans.get() + 1) >= SCANS_BEFORE_SORTING;
        let sorted = is_worth_sorting.then(|| self.sorted_holes.get_or_init(sort).as_deref());
        match sorted.flatten() {
            Some(all) => all[..all.partition_point(|id| start(id) <= address)]
                .last()
                .copied()
                .filter(holds),
            None => holes().find(holds),
        }
    }

    fn is_ready(&self, slot: usize) -> bool {
        let chunks = &self.table.chunks;
        chunks.is_ready(slot) || self.most_on_host != 0 && chunks.is_ready_in(Home::Host, slot)
    }

    /// Where the chunk of a stale slot is idle, and what it waits for, if a block on `slots` can have it back.
    fn idle_alias(&self, slot: usize, slots: &Range<usize>) -> Option<(usize, FreePoint)> {
        let (table, chunks) = (self.table, &self.table.chunks);
        let stale = chunks.slot(slot);
        if !matches!(stale.mapping, Mapping::Stale(_)) || stale.claimed {
            return None;
        }
        let source = chunks.aliases(slot).find(|&it| self.is_ready(it))?;
        // A chunk can be only one part of the block.
        let taken = |alias: usize| slots.contains(&alias) && (alias < slot || alias == source);
        if chunks.aliases(slot).any(taken) {
            return None;
        }
        let hole = self.hole_at(chunks.address(source))?;
        self.last_hole.set(Some(hole));
        Some((source, table.idle_chunk(hole, source, self.own)?))
    }

    pub fn may_unmap(&self, slot: usize) -> bool {
        let chunks = &self.table.chunks;
        let last_use = chunks.last_use(slot);
        let waits = self.unmapping.after_wait && last_use.stream == self.own;
        self.unmapping.allowed
            && (self.unmapping.unproven || chunks.evidence(slot) == Evidence::Events)
            && (waits || self.table.is_complete(last_use))
    }

    /// What a block on `slots` needs at one of them, for the part that is in the free extent `extent`.
    fn need(&self, extent: &Extent, slot: usize, slots: &Range<usize>) -> Need {
        let table = self.table;
        let state = table.chunks.slot(slot);
        match state.mapping {
            _ if state.claimed => Need::Blocked,
            Mapping::Empty => Need::Chunk,
            Mapping::Active if !self.is_ready(slot) => Need::Blocked,
            Mapping::Active if extent.point().stream == self.own => Need::Nothing,
            Mapping::Active if table.is_complete(table.point_in(extent, slot)) => Need::Nothing,
            Mapping::Stale(_) if self.idle_alias(slot, slots).is_some() => Need::Nothing,
            Mapping::Stale(_) if self.may_unmap(slot) => Need::Chunk,
            _ => Need::Blocked,
        }
    }

    /// Whether each slot under the `size` bytes at `start` is ready, or can have its chunk back.
    pub fn needs_no_call(&self, start: u64, size: u64) -> bool {
        let slots = self.table.chunks.touched(start, size);
        (slots.clone())
            .all(|it| self.table.chunks.is_ready(it) || self.idle_alias(it, &slots).is_some())
    }

    /// The slots under the block that must have a chunk mapped.
    pub fn missing(&self, start: u64, size: u64) -> impl Iterator<Item = usize> {
        let slots = self.table.chunks.touched(start, size);
        (slots.clone())
            .filter(move |&it| !self.is_ready(it) && self.idle_alias(it, &slots).is_none())
    }

    /// How many chunks must be mapped for a block at `start`, which is in the free extent `id`. `None` if it
    /// can't go there, or would need more than `most`.
    fn cost(&self, id: Id, start: u64, size: u64, most: u64) -> Option<u64> {
        let (chunks, end) = (&self.table.chunks, start + size);
        let slots = chunks.touched(start, size);
        let (mut cost, mut on_host, mut counted) = (0, 0, None);
        for extent in self.table.run_from(id).take_while(|it| it.start < end) {
            let from = extent.start.max(start);
            for slot in chunks.touched(from, extent.end().min(end) - from) {
                let need = self.need(extent, slot, &slots);
                if counted.replace(slot) != Some(slot) {
                    cost += u64::from(need == Need::Chunk);
                    on_host +=
                        usize::from(need == Need::Nothing && chunks.slot(slot).home == Home::Host);
                }
                if need == Need::Blocked || cost > most || on_host > self.most_on_host {
                    return None;
                }
            }
        }
        Some(cost)
    }

    /// The place in `zones` that needs the fewest mappings, and among those the best fit. Besides the start of
    /// each hole it tries each slot that needs less than the one before. So it looks at every slot of every
    /// hole that is long enough.
    pub fn best_place(
        &self,
        zones: &[Zone],
        request: &Request,
        hole_cost: u64,
    ) -> Option<(Id, u64)> {
        let (table, chunks, size) = (self.table, &self.table.chunks, request.size);
        let mut best: Option<(u64, u64, u64, Id)> = None;
        let depth = request.depth(TUNING.miss_depth);
        for id in zones.iter().flat_map(|&zone| table.largest(zone, depth)) {
            let extent = table.extent(id);
            let (area, end) = (table.area_of(extent), table.run_from(id).last()?.end());
            if !area.is_range || end - extent.start < size {
                continue;
            }
            let fresh = area.high_water().max(extent.start);
            let need = |slot| self.need(extent, slot, &(slot..slot + 1));
            let better = (chunks.starting_in(extent.start + 1..fresh.min(extent.end())))
                .filter(|&slot| need(slot) < need(slot - 1))
                .map(|slot| chunks.address(slot));
            // When every chunk counts, ending on the neighbour's may save one.
            let last = (request.exact).then(|| (end - size) & !(request.align - 1));
            for start in [extent.start, fresh].into_iter().chain(better).chain(last) {
                let splits = start != extent.start || table.continues_run(id);
                let penalty = u64::from(splits && !request.exact) * hole_cost;
                let start = round_up(start, request.align);
                if (extent.start..extent.end()).contains(&start)
                    && start + size <= end
                    && let Some(most) = best.map_or(u64::MAX, |it| it.0).checked_sub(penalty)
                    && let Some(cost) = self.cost(id, start, size, most)
                {
                    let place = (cost + penalty, end - extent.start, start, id);
                    best = Some(best.map_or(place, |best| best.min(place)));
                }
            }
        }
        best.map(|(_, _, start, id)| (id, start))
    }

    /// The idle chunks of `home` that a block at `start` could take, each with what it waits for. The top of the longest
    /// hole comes first: best fit would fill that last.
    pub fn sources(&self, home: Home, start: u64, size: u64) -> Result<Vec<(usize, FreePoint)>> {
        let chunks = &self.table.chunks;
        let slots = chunks.touched(start, size);
        let outside = |slot: usize| !slots.contains(&slot);
        let idle = (self.table.idle_chunks(chunks.size(), self.own))
            .filter(|&(_, slot, _)| chunks.is_ready_in(home, slot))
            .filter(|&(_, slot, _)| outside(slot) && chunks.aliases(slot).all(outside));
        let mut idle = try_collect(idle.map(|(hole, slot, point)| (hole.size, slot, point)))?;
        idle.sort_unstable_by_key(|&it| Reverse(it));
        try_collect(idle.into_iter().map(|(_, slot, point)| (slot, point)))
    }
}

impl HeapState {
    /// Makes the block at `start`, in the free extent `id`, and gives its stale slots their idle chunks back.
    /// The chunks that the caller will move to its other slots wait for `point`.
    pub fn carve_in_range(
        &mut self,
        id: Id,
        start: u64,
        request: &Request,
        mut point: FreePoint,
    ) -> Id {
        let (chunks, end) = (&self.table.chunks, start + request.size);
        let slots = chunks.touched(start, request.size);
        // What is left of a chunk at either end must wait for what the chunk waits for.
        let widened = |slot: usize, edge: usize, address: u64| match chunks.is_settled(slot) {
            true => address,
            false => chunks.address(edge),
        };
        let whole =
            widened(slots.start, slots.start, start)..widened(slots.end - 1, slots.end, end);
        let mut last_hole = None;
        for slot in slots.clone() {
            let mut planner = Planner::new(&self.table, request.own);
            planner.most_on_host = usize::from(request.host != HostUse::Never);
            planner.last_hole.set(last_hole);
            let idle = planner.idle_alias(slot, &slots);
            last_hole = planner.last_hole.get();
            if let Some((source, pending)) = idle {
                self.table.chunks.moved(source, slot, pending);
                point = point.max(pending);
            }
        }
        let id = self.table.relabel(id, whole, request.own, point);
        self.carve(id, start, request)
    }
}
