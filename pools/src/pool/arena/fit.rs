//! Choosing a block's place in the memory that a heap already holds.

#![forbid(unsafe_code)]

use usmpool_providers::Address;

use super::heap::{HeapState, Request};
use super::policy::TUNING;
use super::range::Planner;
use crate::base::{BlockState, FreePoint, Range, StreamId};
use crate::extent::{Extent, Id, Zone};

impl HeapState {
    #[inline(always)]
    pub fn zone_of(&self, size: u64) -> Zone {
        match size <= self.small_block {
            true => Zone::Small,
            false => Zone::Large,
        }
    }

    /// The best fit for `size` bytes that `accept` takes, among the clean extents and those of `own`.
    #[inline(always)]
    fn choose(
        &self,
        zone: Zone,
        size: u64,
        own: StreamId,
        depth: usize,
        accept: impl Fn(&Extent) -> bool + Copy,
    ) -> Option<Id> {
        let table = &self.table;
        let of_own = match own {
            StreamId::NONE => None,
            _ => table.best_fit(own, zone, size..u64::MAX, depth, accept),
        };
        let to_beat = of_own.map_or(u64::MAX, |id| table.extent(id).size);
        (table.best_fit(StreamId::NONE, zone, size..to_beat, depth, accept)).or(of_own)
    }

    /// The usual case of [`Self::take`]: the default alignment, and a best fit that is ready for use.
    #[inline(always)]
    fn take_fast(&mut self, size: u64, state: BlockState, own: StreamId) -> Option<Address> {
        self.table.keeps_clean |= own == StreamId::NONE;
        let spare = self.policy.spare_risk(&self.table);
        let id = self.choose(
            self.zone_of(size),
            size,
            own,
            TUNING.bin_depth,
            #[inline(always)]
            |extent| self.table.area_of(extent).risk_of(size) <= spare,
        )?;
        let extent = self.table.extent(id);
        let address = Address::new(extent.start)?;
        if !self.table.is_backed(extent, extent.start, size) || self.table.prepare().is_err() {
            return None;
        }
        self.table.take(id, size, state);
        Some(address)
    }

    /// It is a function of its own so that the compiler knows that nothing else points into the table.
    #[inline(never)]
    pub fn take_clean_fast(&mut self, size: u64, state: BlockState) -> Option<Address> {
        self.take_fast(size, state, StreamId::NONE)
    }

    #[inline(never)]
    pub fn take_own_fast(
        &mut self,
        size: u64,
        state: BlockState,
        own: StreamId,
    ) -> Option<Address> {
        self.take_fast(size, state, own)
    }

    /// Whether the rules let the block lie in the area of `extent`, which was found in `zone`.
    fn allows(&self, extent: &Extent, zone: Zone, request: &Request) -> bool {
        let (area, size) = (self.table.area_of(extent), request.size);
        match self.whole {
            true if !extent.start.is_multiple_of(request.align) => false,
            _ if request.exact || area.reserved => true,
            true => area.size - size <= size / 2,
            false if zone != self.zone_of(size) => false,
            false => area.risk_of(size) <= self.policy.spare_risk(&self.table),
        }
    }

    /// The zones to search, the block's own first.
    fn zones(&self, request: &Request) -> impl Iterator<Item = Zone> + use<> {
        let zone = self.zone_of(request.size);
        std::iter::once(zone).chain((request.exact || self.has_reserve).then(|| zone.other()))
    }

    /// Allocates at the start of the best free extent of at least `length`, with no driver call.
    #[inline(never)]
    pub fn take(&mut self, request: &Request, length: u64) -> Option<Range> {
        self.table.keeps_clean |= request.own == StreamId::NONE;
        self.table.prepare().ok()?;
        let planner = Planner::new(&self.table, request.own);
        let depth = request.depth(TUNING.bin_depth);
        let id = self.zones(request).find_map(|zone| {
            self.choose(zone, length, request.own, depth, |extent| {
                let start = extent.aligned_start(request.align);
                extent.holds(length, request.align)
                    && self.allows(extent, zone, request)
                    && (self.table.is_backed(extent, start, length)
                        || planner.needs_no_call(start, length))
            })
        })?;
        let start = self.table.extent(id).aligned_start(request.align);
        let block = match self
            .table
            .is_backed(self.table.extent(id), start, request.size)
        {
            true => self.carve(id, start, request),
            false => self.carve_in_range(id, start, request, FreePoint::NONE),
        };
        Some(self.range_of(block))
    }

    /// Allocates from one free extent or from a run of them, all ready for the request.
    pub fn take_or_gather(&mut self, request: &Request) -> Option<Range> {
        (self.take(request, request.size)).or_else(|| self.gather(request, |_| false, |_| ()))
    }

    /// Makes the block at `start`, in the same run of free extents as `id`.
    pub fn carve(&mut self, id: Id, start: u64, request: &Request) -> Id {
        // An exact region may be shorter than a block that shares one.
        let area = self.table.area_of(self.table.extent(id));
        let size = match self.whole {
            true => area.size,
            false => request.size.min(area.size),
        };
        (self.table).carve(id, start..start + size, request.state, request.own)
    }

    pub fn range_of(&self, block: Id) -> Range {
        let Extent { start, size, .. } = *self.table.extent(block);
        let address = Address::new(start).unwrap_or(Address::LOWEST);
        Range { address, size }
    }

    /// Allocates from a run of free extents whose points differ. The pending extents of a stream that
    /// `lends` may be among them. `wait_for` gets the points of all that are pending, the request's own too.
    pub fn gather(
        &mut self,
        request: &Request,
        lends: impl Fn(StreamId) -> bool,
        wait_for: impl FnMut(FreePoint),
    ) -> Option<Range> {
        self.table.prepare().ok()?;
        let table = &self.table;
        let waits = |point: &FreePoint| point.stream != request.own && !table.is_complete(*point);
        let place = |zone: Zone, id: Id| {
            let first = table.extent(id);
            let start = first.aligned_start(request.align);
            let end = start.checked_add(request.size)?;
            let usable = |it: &&Extent| !waits(&it.point()) || lends(it.point().stream);
            let last = (table.run_from(id).take_while(usable)).find(|it| it.end() >= end)?;
            let fits = start < first.end()
                && self.allows(first, zone, request)
                && table.is_backed(first, start, request.size);
            fits.then(|| (last.end() - first.start, first.point().sequence, id, start))
        };
        let depth = request.depth(TUNING.miss_depth);
        let (.., id, start) = self.zones(request).find_map(|zone| {
            let places = table.largest(zone, depth).filter_map(|id| place(zone, id));
            places.min()
        })?;
        let parts = (table.run_from(id)).take_while(|it| it.start < start + request.size);
        let pending = parts
            .map(Extent::point)
            .filter(|&it| !table.is_complete(it));
        pending.for_each(wait_for);
        let block = self.carve(id, start, request);
        Some(self.range_of(block))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::super::policy::Policy;
    use super::*;
    use crate::base::Evidence;
    use crate::extent::{ExtentTable, GRANULE};

    #[test]
    fn a_miss_looks_at_a_bounded_number_of_extents() {
        const HOLES: u64 = 10_000;
        let (mut table, stream) = (ExtentTable::default(), StreamId::new(1));
        let mut next = (table.add_region(GRANULE, 2 * HOLES * GRANULE, Zone::Small, 0)).ok();
        table.add_stream(stream).unwrap();
        let blocks = Vec::from_iter(std::iter::from_fn(|| {
            let id = next?;
            table.prepare().unwrap();
            table.take(id, GRANULE, BlockState::LIVE);
            next = table.free_extents(0).next();
            Some(id)
        }));
        for (sequence, &id) in (1..).zip(blocks.iter().step_by(2)) {
            table.free(id, FreePoint { stream, sequence }, Evidence::Events);
        }
        let mut state = HeapState {
            table,
            policy: Policy::default(),
            regions: Vec::new(),
            small_block: u64::MAX,
            islands: Default::default(),
            whole: false,
            has_reserve: false,
        };
        let request = Request {
            size: 2 * GRANULE,
            needed: 2 * GRANULE,
            align: GRANULE,
            state: BlockState::LIVE,
            own: StreamId::NONE,
            ordered: true,
            exact: false,
            host: crate::base::HostUse::Never,
        };
        let looks = Cell::new(0);
        let lends = |_| looks.replace(looks.get() + 1) < usize::MAX;
        assert!(state.gather(&request, lends, |_| ()).is_none());
        assert_eq!(looks.get(), TUNING.miss_depth);
    }
}
