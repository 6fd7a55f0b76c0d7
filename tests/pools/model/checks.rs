//! What must hold after each step.

use usmpool::sim::SimDevice;
use usmpool::{Address, Error, ErrorKind, MemoryKind, PoolHandle, Range, Result};

use super::{Model, Request};

impl Model {
    pub(super) fn check_all(&mut self, held_before: u64) {
        self.pool.check().unwrap();
        let stats = self.pool.counters();
        assert_eq!(
            (stats.in_use, stats.live_blocks),
            (self.in_use, self.live.len() as u64)
        );
        let slack = match self.other_threads {
            0 => 0,
            count => (count + 1) * usmpool::PEAK_SLACK,
        };
        assert!(
            (self.peak.0.saturating_sub(slack)..=self.peak.1 + slack).contains(&stats.in_use_peak),
            "{stats:?}, not {:?}",
            self.peak
        );
        assert_eq!(stats.held + stats.overflow, stats.in_use + stats.cached);
        assert!(stats.overflow <= stats.overflow_peak, "{stats:?}");
        assert!(stats.cached <= stats.cached_peak, "{stats:?}");
        assert!(stats.held <= stats.held_peak, "{stats:?}");

        let provider = self.pool.provider();
        let allocated = provider.stats().allocated;
        // The provider also holds what it could not give back after a failed alignment.
        assert!(
            stats.held == allocated || stats.held < allocated && provider.stats().failed_frees > 0
        );
        assert!(
            stats.held <= held_before.max(self.tightest_limit()),
            "grew past the limit"
        );

        self.failures_seen = self.failures();
        if let Some(device) = &self.device {
            assert_eq!(device.misuse(), [""; 0]);
            let live = self
                .live
                .iter()
                .map(|(&address, block)| (address, block.usable));
            let captured = self.graphs.freed().map(|it| (it.address, it.size));
            for (address, size) in live.chain(captured) {
                assert!(device.is_backed(address, size), "{address} lost its memory");
                for (alias, size) in device.aliases(address, size) {
                    let below = self.live.range(..alias.offset(size)).next_back();
                    let apart = below.is_none_or(|(start, it)| start.offset(it.usable) <= alias);
                    // Graphs that share memory may have it at different addresses.
                    let is_shared = !self.live.contains_key(&address)
                        && below.is_some_and(|(&start, _)| self.graphs.has_output(start));
                    assert!(
                        apart || is_shared,
                        "{address} shares its memory with a block at {alias}"
                    );
                }
            }
        }
    }

    pub(super) fn check_placement(&self, address: Address, usable: u64, request: Request) {
        assert!(usable >= request.size, "{usable} usable for {request:?}");
        assert!(
            address.is_aligned(request.align.max(1)),
            "{address} for {request:?}"
        );
        let end = address.offset(usable);
        let before = self.live.range(..end).next_back();
        let neighbour = before.map(|(&start, block)| (start, block.usable));
        let captured = self.graphs.out_of_reach().map(|it| (it.address, it.size));
        for (start, size) in neighbour.into_iter().chain(captured) {
            assert!(
                start >= end || start.offset(size) <= address,
                "{address} overlaps {start}"
            );
        }
        self.check_found(Range {
            address,
            size: usable,
        });
    }

    pub(super) fn check_lookups(&self, address: Address) {
        let size = self.live[&address].usable;
        self.check_found(Range { address, size });
    }

    fn check_found(&self, block: Range) {
        assert_eq!(self.pool.usable_size(block.address).unwrap(), block.size);
        for inside in [0, block.size / 2, block.size - 1].map(|at| block.address.offset(at)) {
            assert_eq!(self.pool.block_at(inside), Some(block));
            let found = usmpool::lookup(inside).unwrap();
            assert_eq!(
                (found.pool.id(), found.block),
                (self.pool.id(), Some(block))
            );
            assert!(found.allocation.contains(inside));
            if let Some(device) = &self.device {
                assert_eq!(
                    found.overflow,
                    device.bytes_on_host(block.address, block.size)
                );
                assert_eq!(found.kind == MemoryKind::Host, found.overflow != 0);
                assert_eq!(usmpool::owner_of(inside).unwrap().memory_kind(), found.kind);
            }
        }
    }

    pub(super) fn check_marks(&self, address: Address) {
        let block = &self.live[&address];
        let is_intact = |device: &SimDevice| device.holds(address, block.usable, block.seed);
        assert!(
            self.device.iter().all(is_intact),
            "{address} lost its contents"
        );
        for at in [0, block.size - 1].into_iter().filter(|_| self.touchable()) {
            let byte = unsafe { address.offset(at).as_ptr::<u8>().read() };
            assert_eq!(byte, block.mark, "{address} was overwritten");
        }
    }

    /// `fits` foretells a plain request, within the bounds that docs/errors.md gives.
    pub(super) fn check_fits(&mut self, size: u64) {
        let stats = self.pool.stats();
        let (fits, count) = (self.call(|pool| pool.fits(size)), self.live.len());
        self.allocate(Request { size, align: 0 });
        let is_plain = self.failures() == 0 && self.pool.overflow() == 0 && self.graphs.is_empty();
        let may_overlook = stats.pending != 0 || self.pool.kind() != "arena" || self.has_aligned;
        if is_plain && stats.held <= self.tightest_limit() && (fits || !may_overlook) {
            assert_eq!(fits, self.live.len() > count, "fits({size})");
        }
    }

    fn tightest_limit(&self) -> u64 {
        let limits = self.limit.into_iter().chain(self.pool.provider().limit());
        limits.min().unwrap_or(u64::MAX)
    }

    pub(super) fn check_nothing_pending(&self) {
        let stats = self.pool.stats();
        assert_eq!(stats.pending, 0, "{stats:?}");
    }

    /// A bad free changes nothing.
    pub(super) fn check_refused(&self, pool: &PoolHandle, address: Address) {
        let counters = || {
            let mut stats = pool.counters();
            // Another thread's call may add a lane, which makes the peaks less exact.
            if self.other_threads != 0 {
                (stats.in_use_peak, stats.cached_peak) = (0, 0);
            }
            stats
        };
        let before = counters();
        let error = unsafe { pool.free(address) }.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidPointer, "{error}");
        assert_eq!(counters(), before);
    }

    /// A trim or release says what it released.
    pub(super) fn check_shrinks(&self, shrink: impl FnOnce(&PoolHandle) -> Result<u64>) {
        let held = || self.pool.counters().held + self.pool.counters().overflow;
        let before = held();
        match self.call(shrink) {
            Ok(released) => assert_eq!(released, before - held()),
            Err(error) => assert!(self.has_failed(), "{error}"),
        }
    }

    /// A refusal is true, and explains itself.
    pub(super) fn check_refusal(&self, request: Request, error: &Error) {
        if self.has_failed() {
            return;
        }
        let shortage = error.shortage().unwrap_or_else(|| panic!("{error}"));
        assert_eq!(
            (shortage.requested, shortage.live),
            (request.size, self.in_use)
        );
        let provider = self.pool.provider();
        let capacity = provider.budget().map(|it| it.capacity - it.headroom);
        let bound = [self.limit, provider.limit(), capacity]
            .into_iter()
            .flatten()
            .min();
        let bound = bound.unwrap_or_else(|| panic!("nothing bounds the pool, yet: {error}"));
        let pages = provider.footprint(request.size);
        assert!(error.is_out_of_memory() || pages > bound, "{error}");
        if self.graphs.capturing || pages > bound {
            return;
        }
        let stats = self.pool.stats();
        // Each end of a block may take a chunk more, and its alignment as much again.
        let on_host = request.size + 2 * request.align + (24 << 20);
        assert!(
            stats.overflow + on_host > self.pool.overflow(),
            "refused with overflow to spare: {error}"
        );
        // After a failed record on a stream that only its owner may record on, nobody else can wait.
        let lacks_event = stats.pending != 0 && self.pool.wait_for_pending().is_err();
        if self.graphs.is_empty() && !lacks_event {
            assert_eq!(stats.pending, 0, "refused without waiting: {error}");
            assert!(
                stats.held == 0 || !self.live.is_empty(),
                "refused with idle memory: {error}"
            );
        }
        let used = provider.stats().allocated;
        let needed = (request.size + 2 * request.align).next_multiple_of(64 << 10);
        assert!(
            stats.held.max(used) + needed > bound,
            "refused with room to spare: {error}"
        );
    }
}
