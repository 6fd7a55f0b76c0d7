//! Foretelling what a request would get from a heap after waiting for the device. Nothing here changes the heap.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::heap::ArenaHeap;
use crate::base::{FreePoint, StreamId};
use crate::extent::{Area, Extent, ExtentTable};

pub(crate) struct Outlook {
    /// The least new memory that the block would need, once all idle memory had been returned.
    pub growth: u64,
    /// How much more could be returned then than now.
    pub becomes_idle: u64,
}

/// Each longest run of free extents whose points `is_over`, with its area.
fn runs(
    table: &ExtentTable,
    is_over: impl Fn(FreePoint) -> bool + Copy,
) -> impl Iterator<Item = (&Area, Range<u64>)> {
    let is_usable = move |it: &Extent| is_over(it.point());
    let firsts =
        (table.free_extents(0)).filter(move |&id| !table.free_before(id).is_some_and(is_usable));
    firsts.filter_map(move |id| {
        let last = table.run_from(id).take_while(|it| is_usable(it)).last()?;
        Some((table.area_of(last), table.extent(id).start..last.end()))
    })
}

impl ArenaHeap {
    /// For a block of `size`, once the streams that `can_finish` have done so. It looks at every free extent
    /// and idle chunk.
    pub fn outlook(&self, size: u64, can_finish: impl Fn(StreamId) -> bool) -> Outlook {
        let request = self.request(size, 0);
        let (mut growth, mut idle) = (self.whole_pages(request.needed), 0);
        let (idle_now, size) = (self.idle_bytes(), request.size);
        let table = &self.state.visit().table;
        let chunks = &table.chunks;
        let is_over = |point: FreePoint| table.is_complete(point) || can_finish(point.stream);
        for (area, run) in runs(table, &is_over) {
            let length = run.end - run.start;
            if !area.is_range {
                idle += if length == area.size { length } else { 0 };
                growth = if length >= size { 0 } else { growth };
                continue;
            }
            // The slots that the run shares with no block.
            let edges = chunks.starting_in(run.start..run.end + 1);
            let own = edges.start..edges.end.max(1) - 1;
            let is_idle = |&slot: &usize| {
                chunks.is_ready(slot) && chunks.aliases(slot).all(|it| is_over(chunks.last_use(it)))
            };
            let ever_used = own.start..own.end.min(chunks.slot_count());
            idle += ever_used.filter(is_idle).count() as u64 * chunks.size();
            if length >= size {
                let new_chunks = |start| {
                    let slots = chunks.touched(start, size);
                    (slots.start.max(own.start)..slots.end.min(own.end)).len() as u64
                };
                let fewest = new_chunks(run.start).min(new_chunks(run.end - size));
                growth = growth.min(fewest * chunks.size());
            }
        }
        Outlook {
            growth,
            becomes_idle: idle.saturating_sub(idle_now),
        }
    }
}
