//! When a heap gives up idle memory rather than grow. Both cost driver calls, so both are rationed: a
//! pool in steady state ends up calling no driver.

#![forbid(unsafe_code)]

use crate::heap::Heap;

const MIB: u64 = 1 << 20;

pub fn tune(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .ok()
        .and_then(|v| v.parse().ok())
        .unwrap_or(default)
}
pub static T: std::sync::LazyLock<[u64; 16]> = std::sync::LazyLock::new(|| {
    let d = [
        64, 10, 256, 2, 1024, 32, 102, 103, 108, 1000, 768, 32, 8, 0, 8, 0,
    ];
    std::array::from_fn(|i| tune(&format!("T{i}"), d[i]))
});

pub(super) struct Policy {
    /// Bytes that this heap holds.
    pub held: u64,
    held_peak: u64,
    /// The peak of bytes in blocks when tokens were last earned.
    rewarded_peak: u64,
    tokens: u64,
    moves: u64,
    frees_paid: u64,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            held: 0,
            held_peak: 0,
            rewarded_peak: 0,
            tokens: T[0],
            moves: T[10],
            frees_paid: 0,
        }
    }
}

impl Policy {
    pub fn grew(&mut self, bytes: u64) {
        self.held += bytes;
        self.held_peak = self.held_peak.max(self.held);
    }

    /// After a trim or decay, the old peaks say nothing of what comes next.
    pub fn start_afresh(&mut self, heap: &mut Heap) {
        heap.used_peak = heap.used;
        *self = Self {
            held: self.held,
            held_peak: self.held,
            frees_paid: heap.frees,
            ..Self::default()
        };
    }

    /// The least to ask of the provider, so that small requests share regions.
    pub fn region_size(&self) -> u64 {
        (self.held / 8).clamp(2 * MIB, T[11] * MIB)
    }

    /// Whether a block of `size` may pin a wholly idle region.
    #[inline(always)]
    pub fn may_split(&self, region: u64, size: u64) -> bool {
        let huge = region >= T[4] * MIB && size < region / T[5];
        let large = region > T[2] * MIB && size < region / T[3];
        !(huge || (large && self.tokens > 0))
    }

    /// Whether to release idle regions before taking `region` bytes for a block of `size`.
    pub fn releases_before(&mut self, heap: &Heap, region: u64, size: u64) -> bool {
        let peak = heap.used_peak.max(heap.used + size);
        let percents = (peak - self.rewarded_peak.min(peak)) / (self.rewarded_peak / 100).max(1);
        if percents > 0 {
            self.rewarded_peak = peak;
        }
        self.tokens = self
            .tokens
            .saturating_add(percents.saturating_mul(T[1]))
            .min(T[0])
            .saturating_sub(1);
        self.held + region > self.held_peak.max(peak / 100 * T[6])
    }

    pub fn released(&mut self, regions: u64) {
        self.tokens = self.tokens.saturating_sub(regions);
    }

    /// How many of the `missing` chunks of a new block to move from idle places, and not take new.
    pub fn chunks_to_move(&mut self, heap: &Heap, missing: u64, chunk: u64) -> u64 {
        let earned = (heap.frees - self.frees_paid) * 2 / T[9];
        self.frees_paid += earned * T[9] / 2;
        self.moves = (self.moves + earned).min(T[10]);
        let beyond = |percent: u64| {
            (self.held + missing * chunk)
                .saturating_sub(self.held_peak.max(heap.used_peak / 100 * percent))
                .div_ceil(chunk)
        };
        beyond(T[7]).min(self.moves).max(beyond(T[8])).min(missing)
    }

    pub fn moved(&mut self, chunks: u64) {
        self.moves = self.moves.saturating_sub(chunks);
    }
}
