//! The course of a replay, for the report.

use std::ops::Range;

use super::Bench;
use crate::trace::{Op, Trace};

/// About how many samples a replay gets, however long it is.
const SAMPLES: usize = 600;

/// The stretch of a replay since the sample before.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// Events played by its end, over all passes.
    pub events: u64,
    /// The most bytes live.
    pub live: u64,
    /// The most bytes held from the provider.
    pub held: u64,
    /// Provider calls by its end.
    pub calls: u64,
}

/// Where blocks lay at one moment. Both lists are sorted.
#[derive(Clone, Debug, Default)]
pub struct AddressMap {
    /// The memory held from the provider.
    pub regions: Vec<Range<u64>>,
    /// The live blocks, at their requested sizes.
    pub blocks: Vec<Range<u64>>,
}

/// Memory over time, and the addresses at the last peak of live bytes or at the failure.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The samples, in order.
    pub samples: Vec<Sample>,
    /// The addresses.
    pub map: AddressMap,
    stride: usize,
    peak_event: usize,
    live: u64,
}

impl Profile {
    pub(super) fn new(trace: &Trace, passes: u32) -> Self {
        let stride = trace
            .events()
            .len()
            .saturating_mul(passes as usize)
            .div_ceil(SAMPLES)
            .max(1);
        Self {
            samples: Vec::new(),
            map: AddressMap::default(),
            stride,
            peak_event: trace.peak_event(),
            live: 0,
        }
    }

    /// Where the replay should next pause.
    pub(super) fn next_stop(&self, position: usize) -> usize {
        let stop = position + self.stride;
        if position < self.peak_event {
            stop.min(self.peak_event)
        } else {
            stop
        }
    }

    /// Takes in the events from `start` up to the player's position.
    pub(super) fn observe(&mut self, bench: &Bench<'_>, start: usize, failed: bool) {
        let end = bench.player.position();
        if start == 0 {
            self.live = 0;
        }
        let stats = bench.provider.stats();
        let played = self.samples.last().map_or(0, |last| last.events);
        let mut sample = Sample {
            events: played + (end - start) as u64,
            live: self.live,
            held: stats.peak,
            calls: stats.driver_calls,
        };
        for event in &bench.trace.events()[start..end] {
            match event.op {
                Op::Allocate => self.live += event.size,
                Op::Free => self.live -= event.size,
                _ => {}
            }
            sample.live = sample.live.max(self.live);
        }
        // A pause within a stride adds to that stride's sample.
        if let Some(last) = self.samples.pop_if(|last| {
            last.events.div_ceil(self.stride as u64) == sample.events.div_ceil(self.stride as u64)
        }) {
            (sample.live, sample.held) = (sample.live.max(last.live), sample.held.max(last.held));
        }
        self.samples.push(sample);
        if failed || end == self.peak_event {
            self.map = AddressMap::of(bench);
        }
    }
}

impl AddressMap {
    fn of(bench: &Bench<'_>) -> Self {
        let span = |address: usmpool::Address, size| address.get()..address.offset(size).get();
        let regions = bench.pools.iter().flat_map(|pool| pool.regions());
        let mut regions: Vec<_> = regions
            .map(|region| span(region.address, region.size))
            .collect();
        let blocks = bench.player.live_blocks().into_iter();
        let mut blocks: Vec<_> = blocks
            .map(|(address, event)| span(address, event.size))
            .collect();
        regions.sort_by_key(|region| region.start);
        blocks.sort_by_key(|block| block.start);
        Self { regions, blocks }
    }
}
