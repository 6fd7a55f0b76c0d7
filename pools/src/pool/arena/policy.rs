//! How much a heap may hold. `docs/pools.md` states the rule, and [`TUNING`] has every number in it.

#![forbid(unsafe_code)]

use crate::base::Classes;
use crate::extent::ExtentTable;

const MIB: u64 = 1 << 20;

/// The numbers of placement. A slack is in percent of the *live peak*: the most bytes that have been in blocks
/// since a trim or decay last returned memory.
pub(super) struct Tuning {
    /// Size classes of slabs for each doubling, so that rounding wastes at most a fifth of a block.
    pub classes_per_doubling: u64,
    /// Slabs are a multiple of this and start at one, so that the page map finds them in one step.
    pub slab_unit: u64,
    /// With this many blocks, a slab's metadata stays under 16 B for each.
    pub slab_blocks: u64,
    /// Slabs get this fraction of a reserve again, about their share of a real job's memory...
    pub slab_reserve_divisor: u64,
    /// ...up to this size.
    pub largest_slab_reserve: u64,
    /// Larger blocks are a multiple of this, which is the alignment of CUDA's own, unless the driver aligns less.
    pub least_unit: u64,

    /// Blocks up to this size share memory only with each other. A driver's page is up to 2 MiB, so they can't
    /// each have an allocation, and results that a job keeps are mostly this small.
    pub small_block: u64,
    /// Their regions, and those of slabs, are this fraction of all such so far. Driver calls then grow with the
    /// logarithm of the job, and the last region wastes little.
    pub small_region_divisor: u64,
    /// From a GPU's large page, up to a size at which a driver call costs next to nothing for each block.
    pub small_regions: (u64, u64),
    /// A large block's region is rounded up by at most this fraction, and at most to a large page, so that
    /// it also serves a slightly larger block later.
    pub rounding_divisor: u64,
    /// Regions that can't be split come in these sizes while the heap thrashes, so that they recur.
    pub whole_sizes: Classes,

    /// Where a move unmaps a chunk, which a job then pays for in every step.
    pub chunks: ChunkTuning,
    /// Where a chunk keeps its old mappings. A move is then paid for once, so more of them are worth it. That
    /// leaves fewer holes, so chunks can be larger.
    pub aliased_chunks: ChunkTuning,
    /// Under a small limit, chunks shrink until it holds this many, so that holes strand about 1% of it...
    pub fewest_chunks: u64,
    /// ...and at least to this, since a job that is given a limit is likely to come near it.
    pub tight_chunk: u64,
    /// Once holes strand this fraction of the limit, a refusal is near. A stream-ordered call then waits for
    /// the device rather than leave another hole.
    pub stranded_divisor: u64,
    /// The reserved range is this many times the device's memory. Holes and stale mappings take addresses only.
    pub range_per_memory: u64,
    /// A small part of any 48-bit address space.
    pub largest_range: u64,
    /// The most slots for small blocks. They come first in the table of slots, so each costs host memory.
    pub small_slots: u64,

    /// A block of up to this many chunks can be an island. A longer one strands little beside its own size.
    pub island_chunks: u64,
    /// What islands may put at risk. With the holes of other blocks, a job then stays within the loose slack.
    pub island_percent: u64,
    /// They may always put this at risk, since the first weights that a job loads look like islands.
    pub least_island_risk: u64,
    /// Once they have stranded this fraction of that, the job is known to keep them. Real jobs stay far below.
    pub island_stranded_divisor: u64,
    /// Counting islands looks at this many extents for each chunk of a miss: 1% of the time to map it.
    pub extents_per_chunk: u64,

    /// A released region must be allocated again. With less slack, each step of a job with varying shapes does that.
    pub region_slack: u64,
    /// What regions may put at risk, as a multiple of the slack. Real jobs strand about a third of it.
    pub risk_per_slack: u64,
    /// They may put at risk no more than this fraction of the limit, so that a job whose live peak is a
    /// tenth below its limit completes, whenever that peak comes.
    pub risk_limit_divisor: u64,

    /// A heap thrashes once it has moved or released all that it holds this many times over...
    pub thrash_rounds: u64,
    /// ...and at least this many chunks or regions, beyond...
    pub thrash_floor: u64,
    /// ...one for this many allocations. That rate costs about as much time as the allocations' kernels' launches.
    pub allocations_per_move: u64,
    /// The slack of chunks while the heap thrashes: what best fit needs for random sizes and lifetimes.
    /// A stream-ordered call blocks the host only to keep within it.
    pub loose_slack: u64,
    /// The same for regions, whose free parts can't be joined.
    pub loose_region_slack: u64,
    /// The same for regions that can't be split, each of which fits few sizes.
    pub loose_whole_slack: u64,
    /// Less than this is never worth thrashing or blocking for, however small the job.
    pub negligible: u64,

    /// How many extents of a bin a search compares. More finds no better fit.
    pub bin_depth: usize,
    /// How many of each stream's largest free extents a miss looks at. Real jobs have fewer in all.
    pub miss_depth: usize,
    /// So many collisions between two sweeps mean that threads spend their time waiting for the heap.
    pub most_collisions: u32,
}

pub(super) struct ChunkTuning {
    /// Each hole between blocks strands about one chunk, and real jobs have some ten holes at their peak:
    /// 2% of a 6 GiB job. Smaller chunks take more driver calls, since a call costs the same for any size.
    pub size: u64,
    /// Holes strand about this much anyway.
    pub slack: u64,
    /// Starting in the middle of a hole leaves one more hole, which is worth this many mappings.
    pub hole_cost: u64,
}

pub(super) const TUNING: Tuning = Tuning {
    classes_per_doubling: 4,
    slab_unit: 64 << 10,
    slab_blocks: 16,
    slab_reserve_divisor: 64,
    largest_slab_reserve: 16 * MIB,
    least_unit: 512,
    small_block: MIB,
    small_region_divisor: 8,
    small_regions: (2 * MIB, 64 * MIB),
    rounding_divisor: 8,
    whole_sizes: Classes::new(512, 4),
    chunks: ChunkTuning {
        size: 12 * MIB,
        slack: 2,
        hole_cost: 16,
    },
    aliased_chunks: ChunkTuning {
        size: 14 * MIB,
        slack: 1,
        hole_cost: 24,
    },
    fewest_chunks: 1024,
    tight_chunk: 4 * MIB,
    stranded_divisor: 128,
    range_per_memory: 4,
    largest_range: 4 << 40,
    small_slots: 4096,
    island_chunks: 4,
    island_percent: 20,
    least_island_risk: 128 * MIB,
    island_stranded_divisor: 4,
    extents_per_chunk: 64,
    region_slack: 14,
    risk_per_slack: 3,
    risk_limit_divisor: 12,
    thrash_rounds: 4,
    thrash_floor: 256,
    allocations_per_move: 64,
    loose_slack: 25,
    loose_region_slack: 40,
    loose_whole_slack: 200,
    negligible: 64 * MIB,
    bin_depth: 8,
    miss_depth: 64,
    most_collisions: 1024,
};

/// What a pool may hold before its lanes' heaps serve each other rather than grow. `slack` is the user's.
pub(super) fn most_with_side_heaps(live_peak: u64, slack: Option<u64>) -> u64 {
    let share = live_peak.saturating_mul(slack.unwrap_or(TUNING.loose_slack)) / 100;
    live_peak.saturating_add(share.max(TUNING.negligible))
}

/// What a heap is about to grow by.
#[derive(Clone, Copy)]
pub(super) enum Piece {
    Chunk(&'static ChunkTuning),
    Region,
    /// A region that is never split.
    WholeRegion,
}

/// How many bytes a heap may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bounds {
    /// The live peak with its slack.
    pub target: u64,
    /// Idle memory is moved or released rather than pass this. It is `target` or the most held so far,
    /// whichever is more, and within the limit and the budget.
    pub keep: u64,
    /// A stream-ordered call blocks the host rather than pass this.
    pub block: u64,
    /// The most that islands may put at risk.
    pub island_risk: u64,
    /// The limit, the budget or the device's memory.
    pub limit: u64,
    pub thrashing: bool,
}

#[derive(Default)]
pub(super) struct Policy {
    /// The user's slack, which thrashing does not loosen.
    slack: Option<u64>,
    held_peak: u64,
    /// The most bytes that may be at risk, as of the last growth.
    risk_limit: u64,
    /// When, on the table's clock, the moves and releases so far will have been paid for.
    paid_at: u64,
}

impl Policy {
    pub fn new(slack: Option<u64>) -> Self {
        Self {
            slack,
            ..Self::default()
        }
    }

    /// The most that one block may add to what is at risk. It leaves half for the blocks after it.
    #[inline(always)]
    pub fn spare_risk(&self, table: &ExtentTable) -> u64 {
        self.risk_limit.saturating_sub(table.at_risk) / 2
    }

    /// For a heap that is about to grow for a block of `size`, and may take `room` more bytes.
    pub fn bounds(&mut self, table: &ExtentTable, size: u64, room: u64, piece: Piece) -> Bounds {
        let peak = table.used_peak.max(table.used + size);
        let limit = table.held().saturating_add(room);
        let share = |percent: u64| peak.saturating_mul(percent) / 100;
        let loosely = |percent: u64| share(percent).max(TUNING.negligible);
        let risk =
            (self.slack.unwrap_or(TUNING.region_slack)).saturating_mul(TUNING.risk_per_slack);
        let affordable = (limit / TUNING.risk_limit_divisor).min(limit.saturating_sub(peak) / 2);
        self.risk_limit = loosely(risk).min(affordable);
        self.held_peak = self.held_peak.max(table.held());

        let thrashing = self.paid_at > table.allocations + Self::credit(table);
        let slack = match (self.slack, piece, thrashing) {
            (Some(slack), ..) => share(slack),
            (None, Piece::Chunk(chunks), false) => share(chunks.slack),
            (None, Piece::Chunk(_), true) => loosely(TUNING.loose_slack),
            (None, _, false) => share(TUNING.region_slack),
            (None, Piece::Region, true) => loosely(TUNING.loose_region_slack),
            (None, Piece::WholeRegion, true) => loosely(TUNING.loose_whole_slack),
        };
        Bounds {
            target: peak + slack,
            keep: self.held_peak.max(peak + slack).min(limit),
            block: peak + slack.max(loosely(TUNING.loose_slack)),
            island_risk: (share(TUNING.island_percent).max(TUNING.least_island_risk))
                .min(affordable),
            limit,
            thrashing,
        }
    }

    /// How far the payments may lag before the heap counts as thrashing.
    fn credit(table: &ExtentTable) -> u64 {
        let pieces = (TUNING.thrash_rounds * table.pieces()).max(TUNING.thrash_floor);
        pieces * TUNING.allocations_per_move
    }

    /// Notes that growth has moved chunks or released regions. The debt is capped, so that a spell of
    /// thrashing is forgotten as soon as any other.
    pub fn charge(&mut self, table: &ExtentTable, pieces: u64) {
        let due = self.paid_at.max(table.allocations) + pieces * TUNING.allocations_per_move;
        self.paid_at = due.min(table.allocations + 2 * Self::credit(table));
    }

    /// After a trim or decay, the old peaks say nothing of what comes next.
    pub fn forget_peaks(&mut self, table: &mut ExtentTable) {
        (table.used_peak, self.held_peak) = (table.used, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEAK: u64 = 1000 * MIB;

    fn bounds(policy: &mut Policy, table: &ExtentTable, room: u64) -> Bounds {
        policy.bounds(table, PEAK, room, Piece::Chunk(&TUNING.aliased_chunks))
    }

    #[test]
    fn the_slack_follows_the_rate_of_moves_and_not_the_heaps_age() {
        let (mut policy, mut table) = (Policy::default(), ExtentTable::default());
        let mut run = |moves: u64, allocations: u64| {
            for _ in 0..moves {
                policy.charge(&table, 1);
                table.allocations += allocations;
            }
            bounds(&mut policy, &table, u64::MAX).keep / MIB
        };
        assert_eq!(run(100_000, TUNING.allocations_per_move), 1010);
        assert_eq!(run(100_000, 1), 1250);
        assert_eq!(
            run(TUNING.thrash_floor, 2 * TUNING.allocations_per_move),
            1010
        );
    }

    #[test]
    fn the_risk_shrinks_as_the_limit_nears() {
        let (mut policy, table) = (Policy::default(), ExtentTable::default());
        for (limit, risk) in [(100_000, 420), (2400, 200), (1050, 25), (1000, 0), (900, 0)] {
            assert!(bounds(&mut policy, &table, limit * MIB).keep <= limit * MIB);
            assert_eq!(policy.risk_limit, risk * MIB);
        }
    }
}
