//! The extent table: best fit with splitting and coalescing, on addresses alone. It calls nothing.
//!
//! An *area* is one driver allocation or one part of a reserved range. Its *extents*, blocks and free ones,
//! tile it and are linked in address order. A free extent is also in a bin for its size, its zone and the
//! stream that freed it. Two free neighbours always have different streams.

#![forbid(unsafe_code)]

mod areas;
mod bins;
mod check;
mod chunks;
mod pending;
#[cfg(test)]
mod tests;

use std::ops::Range;

use usmpool_providers::Result;

use crate::base::{BlockState, Evidence, FreePoint, Idleness, StreamId, round_up};
pub(crate) use areas::Area;
pub(crate) use bins::Zone;
pub(crate) use chunks::{Chunks, Mapping, Slot};
use pending::StreamExtents;

/// No block is shorter, unless it is alone in its area. So at most one starts in each granule.
pub(crate) const GRANULE: u64 = 32 << 10;

pub(crate) type Id = u32;
/// The extent that stands for none. It is never free, so nothing merges with it.
const NONE: Id = 0;
/// The most extents that one change adds: a relabelled range and a block in it each cut at both ends.
const MOST_CUTS: usize = 4;

/// A block, or a free range. It fills a cache line, so that finding one by its id takes a shift.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Extent {
    pub start: u64,
    pub size: u64,
    pub area: u32,
    sequence: u64,
    stream: StreamId,
    state: BlockState,
    zone: Zone,
    bin: u16,
    before: Id,
    after: Id,
    previous_in_bin: Id,
    next_in_bin: Id,
}

impl Extent {
    const BLANK: Self = Self {
        start: 0,
        size: 0,
        area: 0,
        sequence: 0,
        stream: StreamId::NONE,
        state: BlockState::LIVE,
        zone: Zone::Large,
        bin: 0,
        before: NONE,
        after: NONE,
        previous_in_bin: NONE,
        next_in_bin: NONE,
    };

    /// Where a block of this alignment would start in it.
    #[inline(always)]
    pub fn aligned_start(&self, align: u64) -> u64 {
        round_up(self.start, align)
    }

    pub fn is_free(&self) -> bool {
        self.state == BlockState::FREE
    }

    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.start + self.size
    }

    #[inline(always)]
    pub fn holds(&self, size: u64, align: u64) -> bool {
        let padding = self.aligned_start(align).wrapping_sub(self.start);
        padding.saturating_add(size) <= self.size
    }
}

#[derive(Default)]
pub(crate) struct ExtentTable {
    extents: Vec<Extent>,
    /// The first of the unused extents, which are linked by `after`.
    spare_extent: Id,
    pub areas: Vec<Area>,
    spare_areas: Vec<u32>,
    /// By stream. The first has the clean extents, which wait for no stream.
    streams: Vec<StreamExtents>,
    /// What backs the reserved range, if there is one.
    pub chunks: Chunks,
    /// Whether anyone needs clean memory. Until then it merges with pending neighbours.
    pub keeps_clean: bool,
    /// Bytes in blocks.
    pub used: u64,
    pub used_peak: u64,
    /// Bytes that would be stranded if each guarded area kept only its smallest block.
    pub at_risk: u64,
    /// Blocks made so far, which is the table's clock.
    pub allocations: u64,
    /// By zone, the bytes of the areas that are driver allocations.
    region_bytes: [u64; 2],
    /// How many areas hold no block.
    empty_areas: u32,
    largest_block: u64,
}

impl ExtentTable {
    #[inline(always)]
    pub fn extent(&self, id: Id) -> &Extent {
        &self.extents[id as usize]
    }

    /// Makes sure that the next change to the extents needs no host memory.
    #[inline(always)]
    pub fn prepare(&mut self) -> Result<()> {
        Ok(self.extents.try_reserve(MOST_CUTS)?)
    }

    #[inline(always)]
    fn take_spare(&mut self) -> Id {
        if self.spare_extent == NONE {
            self.add_spare();
        }
        let id = self.spare_extent;
        self.spare_extent = self.extent(id).after;
        id
    }

    #[cold]
    fn add_spare(&mut self) {
        self.spare_extent = self.extents.len() as Id;
        self.extents.push(Extent::BLANK);
    }

    #[inline(always)]
    fn discard(&mut self, id: Id) {
        self.extents[id as usize].after = std::mem::replace(&mut self.spare_extent, id);
    }

    #[inline(always)]
    fn bin(&mut self, id: Id) {
        let stream = self.extent(id).stream;
        (self.streams[stream.number()].bins).insert(&mut self.extents, id);
    }

    #[inline(always)]
    fn unbin(&mut self, id: Id) {
        let stream = self.extent(id).stream;
        (self.streams[stream.number()].bins).remove(&mut self.extents, id);
    }

    /// The smallest free extent of `stream` within `sizes` that `accept` takes, looking at `depth` in each bin.
    #[inline(always)]
    pub fn best_fit(
        &self,
        stream: StreamId,
        zone: Zone,
        sizes: Range<u64>,
        depth: usize,
        accept: impl Fn(&Extent) -> bool,
    ) -> Option<Id> {
        let bins = &self.streams.get(stream.number())?.bins;
        bins.best_fit(&self.extents, zone, sizes, depth, accept)
    }

    /// About the `count` largest free extents of each stream in a zone.
    pub fn largest(&self, zone: Zone, count: usize) -> impl Iterator<Item = Id> {
        let streams = self.streams.iter();
        streams.flat_map(move |it| it.bins.down_to(&self.extents, zone, 0).take(count))
    }

    /// Every free extent of at least `size`. It does not look at the many that are much smaller.
    pub fn free_extents(&self, size: u64) -> impl Iterator<Item = Id> {
        let binned = self.streams.iter().flat_map(move |it| {
            let zones = Zone::BOTH.into_iter();
            zones.flat_map(move |zone| it.bins.down_to(&self.extents, zone, size))
        });
        binned.filter(move |&id| self.extent(id).size >= size)
    }

    /// The extent `id` and those that follow it, for as long as they are free.
    pub fn run_from(&self, id: Id) -> impl Iterator<Item = &Extent> {
        std::iter::successors(Some(self.extent(id)), |it| Some(self.extent(it.after)))
            .take_while(|it| it.state == BlockState::FREE)
    }

    /// The extent before `id`, if it is free.
    pub fn free_before(&self, id: Id) -> Option<&Extent> {
        Some(self.extent(self.extent(id).before)).filter(|it| it.state == BlockState::FREE)
    }

    /// Whether the extent before `id` is free too.
    pub fn continues_run(&self, id: Id) -> bool {
        self.free_before(id).is_some()
    }

    /// Cuts an extent after `size` bytes, and returns the rest, which is in no bin.
    #[inline(always)]
    fn split(&mut self, id: Id, size: u64) -> Id {
        let rest = self.take_spare();
        let extents = &mut self.extents[..];
        // Copied whole and then changed, which takes far fewer instructions than field by field.
        extents[rest as usize] = extents[id as usize];
        let second = &mut extents[rest as usize];
        (second.start, second.size, second.before) = (second.start + size, second.size - size, id);
        let after = second.after;
        let first = &mut extents[id as usize];
        (first.size, first.after) = (size, rest);
        extents[after as usize].before = rest;
        rest
    }

    /// Makes one extent of `id` and the next, neither of which is in a bin.
    #[inline(always)]
    fn join(&mut self, id: Id) {
        let next_id = self.extent(id).after;
        let next = *self.extent(next_id);
        self.extents[next.after as usize].before = id;
        let joined = &mut self.extents[id as usize];
        joined.size += next.size;
        joined.after = next.after;
        joined.stream = joined.stream.max(next.stream);
        joined.sequence = joined.sequence.max(next.sequence);
        self.discard(next_id);
    }

    /// Shortens an extent that is in no bin to `size`, and bins the rest.
    #[inline(always)]
    fn shorten(&mut self, id: Id, size: u64) {
        if self.extent(id).size > size {
            let rest = self.split(id, size);
            self.bin(rest);
        }
    }

    /// Makes one extent, in no bin, of a free range in the same run as `id`. Its point is the latest of those
    /// of the stream `own` in the range: the caller answers for any other stream's.
    fn isolate(&mut self, mut id: Id, range: Range<u64>, own: StreamId) -> Id {
        while self.extent(id).start > range.start {
            id = self.extent(id).before;
        }
        while self.extent(id).end() <= range.start {
            id = self.extent(id).after;
        }
        self.unbin(id);
        if range.start != self.extent(id).start {
            let padding = id;
            id = self.split(padding, range.start - self.extent(padding).start);
            self.bin(padding);
        }
        let (mut part, mut latest) = (id, FreePoint::NONE);
        loop {
            self.shorten(part, range.end - self.extent(part).start);
            if self.extent(part).stream == own {
                latest = latest.max(self.extent(part).point());
            }
            if part != id {
                self.join(id);
            }
            if self.extent(id).end() == range.end {
                self.extents[id as usize].set_point(latest);
                return id;
            }
            part = self.extent(id).after;
            self.unbin(part);
        }
    }

    /// Makes a block of a free range in the same run as `id`. It inherits the latest point of `own` there.
    pub fn carve(&mut self, id: Id, range: Range<u64>, state: BlockState, own: StreamId) -> Id {
        let id = self.isolate(id, range, own);
        self.occupy(id, state);
        id
    }

    /// Makes a block of the first `size` bytes of a free extent.
    #[inline(always)]
    pub fn take(&mut self, id: Id, size: u64, state: BlockState) {
        self.unbin(id);
        self.shorten(id, size);
        self.occupy(id, state);
    }

    #[inline(always)]
    fn occupy(&mut self, id: Id, state: BlockState) {
        let block = &mut self.extents[id as usize];
        block.state = state;
        let (number, size) = (block.area, block.size);
        let area = &mut self.areas[number as usize];
        area.starts[((block.start - area.base) / GRANULE) as usize] = id;
        self.empty_areas -= u32::from(area.used == 0);
        self.allocations += 1;
        self.count_block(number, size);
    }

    #[inline(always)]
    fn count_block(&mut self, area: u32, size: u64) {
        let area = &mut self.areas[area as usize];
        let risk = area.risk_of(size);
        area.smallest -= risk;
        area.used += size;
        self.at_risk += risk;
        self.used += size;
        self.used_peak = self.used_peak.max(self.used);
        self.largest_block = self.largest_block.max(size);
    }

    /// The block in `state` that starts at `address`.
    #[inline(always)]
    pub fn block_starting(&self, area: u32, address: u64, state: BlockState) -> Option<Id> {
        let area = self.areas.get(area as usize)?;
        let granule = address.wrapping_sub(area.base) / GRANULE;
        let id = *area.starts.get(granule as usize)?;
        let block = self.extent(id);
        (block.start == address && block.state == state).then_some(id)
    }

    /// The block in `state` that holds `address`. It looks at each granule back to the block's start.
    pub fn block_holding(&self, area: u32, address: u64, state: BlockState) -> Option<&Extent> {
        let area = self.areas.get(area as usize)?;
        let last = (address.wrapping_sub(area.base) / GRANULE) as usize;
        let reach = last.saturating_sub(self.largest_block.div_ceil(GRANULE) as usize);
        let earlier = area.starts.get(reach..=last)?.iter().rev();
        let block = earlier
            .filter(|&&id| id != NONE)
            .map(|&id| self.extent(id))
            .find(|block| block.start <= address)?;
        (address - block.start < block.size && block.state == state).then_some(block)
    }

    #[inline(always)]
    pub fn set_state(&mut self, id: Id, state: BlockState) {
        self.extents[id as usize].state = state;
    }

    /// Frees the block in `state` that starts at `address`, and returns its size. A live block that was
    /// handed out while still pending on another stream is refused, since it must wait for that stream too.
    #[inline(never)]
    pub fn free_at(
        &mut self,
        area: u32,
        address: u64,
        state: BlockState,
        point: FreePoint,
        evidence: Evidence,
    ) -> Option<u64> {
        let id = self.block_starting(area, address, state)?;
        let inherited = self.extent(id).point();
        if inherited.stream != point.stream
            && state == BlockState::LIVE
            && !self.is_complete(inherited)
        {
            return None;
        }
        let size = self.extent(id).size;
        self.free(id, point, evidence);
        Some(size)
    }

    /// Frees a block, which stays pending until `point`.
    #[inline(always)]
    pub fn free(&mut self, id: Id, point: FreePoint, evidence: Evidence) {
        self.set_free(id, point);
        let Extent {
            start, size, area, ..
        } = *self.extent(id);
        let area = &mut self.areas[area as usize];
        area.starts[((start - area.base) / GRANULE) as usize] = NONE;
        area.used -= size;
        self.used -= size;
        if area.is_range {
            self.chunks.note_free(start, size, point.sequence, evidence);
        } else if evidence == Evidence::UsersWord {
            area.evidence = evidence;
        }
        if area.used == 0 {
            self.at_risk -= area.guarded - area.smallest;
            area.smallest = area.guarded;
            (area.idleness, area.idle_since) = (Idleness::USED, self.allocations);
            self.empty_areas += 1;
        }
        self.coalesce(id);
    }

    /// Shortens a block, or lengthens it into a clean neighbour, if that can be done.
    pub fn resize(&mut self, id: Id, size: u64) -> bool {
        let block = *self.extent(id);
        if self.prepare().is_err() {
            return false;
        }
        if size > block.size {
            let next = self.extent(block.after);
            if !(next.state == BlockState::FREE
                && next.stream == StreamId::NONE
                && size - block.size <= next.size
                && self.is_backed(&block, block.start, size))
            {
                return false;
            }
            self.unbin(block.after);
            self.shorten(block.after, size - block.size);
            self.join(id);
        } else if size < block.size {
            let rest = self.split(id, size);
            self.set_free(rest, block.point());
            self.coalesce(rest);
        }
        self.areas[block.area as usize].used -= block.size;
        self.used -= block.size;
        self.count_block(block.area, size);
        true
    }

    /// Merges a free extent that is in no bin with its neighbours, and bins the result.
    #[inline(always)]
    fn coalesce(&mut self, mut id: Id) -> Id {
        // Taking in a clean neighbour can bring one with the same stream next to it.
        while let before = self.extent(id).before
            && self.may_merge(id, before)
        {
            self.unbin(before);
            self.join(before);
            id = before;
            if self.keeps_clean {
                break;
            }
        }
        while let after = self.extent(id).after
            && self.may_merge(id, after)
        {
            self.unbin(after);
            self.join(id);
            if self.keeps_clean {
                break;
            }
        }
        self.bin(id);
        id
    }
}
