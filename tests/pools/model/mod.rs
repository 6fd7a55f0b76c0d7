//! A shadow model of a pool: the address intervals that are live, and what the counters must say.
//! The property tests and the fuzz targets share it. Any difference panics.

mod checks;
mod graphs;
mod host_failures;
mod op;
mod residency;
mod setup;
mod streams;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use host_failures::{Fed, Starvation};
pub use op::{Op, Request};
pub use setup::{POOLS, SIM_SIZE_BITS, run_simulated, simulated};
use usmpool::sim::{SimDevice, SimProvider};
use usmpool::{
    Address, ErrorKind, ManualClock, PoolHandle, PoolKind, ProviderHandle, Range, Result,
};

struct Block {
    size: u64,
    usable: u64,
    /// The first and last byte asked for, where the host can touch the memory.
    mark: u8,
    /// Names its contents on the simulated device.
    seed: u64,
    work: Option<streams::Use>,
}

pub struct Model {
    pool: PoolHandle,
    other: PoolHandle,
    clock: Arc<ManualClock>,
    /// Without it, steps that need streams or failures are left out.
    device: Option<SimDevice>,
    streams: streams::Streams,
    graphs: graphs::Graphs,
    live: BTreeMap<Address, Block>,
    freed: Vec<Address>,
    in_use: u64,
    /// Bounds on the peak. They differ where a call may have held two blocks for a moment.
    peak: (u64, u64),
    /// How many have taken steps. Each may have had a lane of its own.
    other_threads: u64,
    limit: Option<u64>,
    /// Whether a block has had an alignment for which its allocation may be padded.
    has_aligned: bool,
    failures_seen: u64,
    marks: u8,
    starvation: Cell<Starvation>,
    host_failures: Cell<u64>,
}

impl Model {
    /// `provider` must have no other users.
    pub fn new(provider: ProviderHandle, (kind, config): (PoolKind, &str)) -> Self {
        let clock = Arc::new(ManualClock::new());
        let builder = PoolHandle::builder(&provider).clock(clock.clone());
        let device = provider
            .backend::<Fed<SimProvider>>()
            .map(|it| it.0.device());
        Self {
            pool: builder.config(config).kind(kind).unwrap(),
            other: PoolHandle::builder(&provider).kind(kind).unwrap(),
            clock,
            streams: streams::Streams::new(device),
            graphs: graphs::Graphs::default(),
            device: device.cloned(),
            live: BTreeMap::new(),
            freed: Vec::new(),
            in_use: 0,
            peak: (0, 0),
            other_threads: 0,
            limit: None,
            has_aligned: false,
            failures_seen: 0,
            marks: 0,
            starvation: Cell::default(),
            host_failures: Cell::new(0),
        }
    }

    pub fn run(mut self, ops: impl IntoIterator<Item = Op>) {
        let ops = Vec::from_iter(ops);
        self.run_steps(&ops);
        self.empty();
        // The pool must also end well with blocks live and frees pending.
        self.run_steps(&ops[..ops.len().min(24)]);
        self.close();
    }

    fn run_steps(&mut self, mut ops: &[Op]) {
        while let Some(&op) = ops.split_off_first() {
            if let Op::ChangeThread { steps } = op {
                self.other_threads += 1;
                let theirs;
                (theirs, ops) = ops.split_at(ops.len().min(steps.into()));
                // Only a join waits for the thread's destructors, which give up its bias slot.
                std::thread::scope(|scope| scope.spawn(|| self.run_steps(theirs)).join()).unwrap();
                continue;
            }
            let held = self.pool.counters().held;
            self.step(op);
            self.check_all(held);
        }
        self.stop_failures();
    }

    fn stop_failures(&self) {
        self.starvation.take();
        self.device.iter().for_each(SimDevice::clear_failures);
    }

    /// Once all is freed and finished, a trim leaves nothing held.
    fn empty(&mut self) {
        while !self.live.is_empty() {
            self.step(Op::Free { block: 0 });
        }
        self.graphs.clear();
        self.device.iter().for_each(SimDevice::finish);
        // An event that failed on a stream which only its owner may record on comes with its next call.
        self.streams.retire_all(&self.pool);
        self.pool.trim(0).unwrap();
        self.check_all(0);
        let stats = self.pool.stats();
        assert_eq!(
            (stats.held, stats.overflow, stats.pending),
            (0, 0, 0),
            "{stats:?}"
        );
    }

    fn step(&mut self, op: Op) {
        match op {
            Op::Allocate(request) => self.allocate(request),
            Op::AllocateIfFits { size } => self.check_fits(size),
            Op::AllocateMany { count, size } => {
                (0..count).for_each(|_| self.allocate(Request { size, align: 0 }));
            }
            Op::AllocateZeroed(request) => self.allocate_zeroed(request),
            Op::Reallocate { block, size } => self.reallocate(block, size),
            Op::Free { block } => self.free(block, |pool, address| unsafe { pool.free(address) }),
            Op::FreeMany { count, stride } => {
                for turn in 0..usize::from(count) {
                    self.step(Op::Free {
                        block: turn * stride,
                    });
                }
            }
            Op::FreeByAddress { block } => {
                self.free(block, |_, address| unsafe { usmpool::free(address) });
            }
            Op::FreeInterior { block, offset } => {
                if let Some(address) = self.pick(block) {
                    let offset = offset % self.live[&address].usable;
                    if offset > 0 {
                        self.check_refused(&self.pool, address.offset(offset));
                    }
                }
            }
            Op::FreeInOtherPool { block } => {
                if let Some(address) = self.pick(block) {
                    self.check_refused(&self.other, address);
                }
            }
            Op::FreeAgain { which } => {
                let stale = self.freed.iter().rev().nth(which % 8);
                if let Some(&address) = stale.filter(|stale| !self.live.contains_key(stale)) {
                    self.check_refused(&self.pool, address);
                }
            }
            Op::Trim { keep } => self.check_shrinks(|pool| pool.trim(keep)),
            Op::Release { bytes } => self.check_shrinks(|pool| pool.release(bytes)),
            Op::Reserve { bytes } => {
                if let Err(error) = self.call(|pool| pool.reserve(bytes)) {
                    let expected = error.is_shortage() || error.kind() == ErrorKind::Unsupported;
                    assert!(expected || self.has_failed(), "{error}");
                }
            }
            Op::Limit { bytes, of_provider } if of_provider => {
                self.pool.provider().set_limit(bytes)
            }
            Op::Limit { bytes, .. } => {
                self.pool.set_limit(bytes);
                self.limit = bytes;
            }
            Op::Overflow { bytes, squeeze } => self.set_overflow(bytes, squeeze),
            Op::MoveBack { fail_nth } => self.move_back(fail_nth),
            Op::Suspend(suspension) => self.suspend_and_resume(suspension),
            Op::ResetPeaks => {
                self.pool.reset_peaks();
                self.peak = (self.in_use, self.in_use);
            }
            // A simulated device that is not `Fed` would starve too.
            Op::StarveHost(_) if self.pool.provider().backend::<SimProvider>().is_some() => {}
            Op::StarveHost(starvation) => self.starvation.set(starvation),
            Op::Statistics => {
                let stats = self.call(PoolHandle::stats);
                assert!(stats.pending <= stats.cached, "{stats:?}");
            }
            Op::Wait { seconds } => self.clock.advance(Duration::from_secs(seconds.into())),
            _ => {
                if let Some(device) = self.device.clone() {
                    self.step_on_device(op, &device);
                }
            }
        }
    }

    fn pick(&self, block: usize) -> Option<Address> {
        let index = block.checked_rem(self.live.len())?;
        self.live.keys().nth(index).copied()
    }

    fn touchable(&self) -> bool {
        self.pool.provider().info().host_accessible
    }

    /// Whether an injected failure has happened during this step.
    fn has_failed(&self) -> bool {
        self.failures() > self.failures_seen
    }

    fn failures(&self) -> u64 {
        let counters = self.device.as_ref().map(SimDevice::counters);
        counters.map_or(0, |counters| counters.injected_failures) + self.host_failures.get()
    }

    fn allocate(&mut self, request: Request) {
        let result = self.call(|pool| pool.allocate_raw(request.size, request.align));
        if let Some(address) = self.admit(request, result) {
            let busy = |device: &SimDevice| device.is_busy(address, self.live[&address].usable);
            assert!(
                !self.device.as_ref().is_some_and(busy),
                "{address} is still in use"
            );
        }
    }

    fn allocate_zeroed(&mut self, request: Request) {
        let result = self.pool.allocate_zeroed_raw(request.size, request.align);
        if !self.touchable() {
            return assert_eq!(result.unwrap_err().kind(), ErrorKind::Unsupported);
        }
        if let Ok(address) = result {
            let bytes = unsafe {
                std::slice::from_raw_parts(address.as_ptr::<u8>(), request.size as usize)
            };
            assert!(bytes == vec![0; bytes.len()], "{address} is not zeroed");
        }
        self.admit(request, result);
    }

    fn reallocate(&mut self, block: usize, size: u64) {
        let Some(old) = self.pick(block).filter(|_| self.touchable()) else {
            return;
        };
        let request = Request { size, align: 0 };
        self.check_marks(old);
        let result = self.call(|pool| unsafe { pool.reallocate(old, size) });
        if let Ok(new) = result {
            let both = self.in_use + self.pool.usable_size(new).unwrap();
            self.peak.1 = self.peak.1.max(both);
            let block = self.forget(old);
            let last = if block.size <= size {
                block.size - 1
            } else {
                0
            };
            let kept = [new, new.offset(last)].map(|at| unsafe { at.as_ptr::<u8>().read() });
            assert_eq!(kept, [block.mark; 2], "reallocation lost data");
        }
        self.admit(request, result);
    }

    /// Checks the result of an allocation, and makes its block live.
    fn admit(&mut self, request: Request, result: Result<Address>) -> Option<Address> {
        self.has_aligned |= request.align > 512;
        let address = result
            .map_err(|error| self.check_refusal(request, &error))
            .ok()?;
        let usable = self.pool.usable_size(address).unwrap();
        self.check_placement(address, usable, request);
        self.marks = self.marks % 255 + 1;
        if self.touchable() {
            for at in [0, request.size - 1, usable - 1] {
                unsafe { address.offset(at).as_ptr::<u8>().write(self.marks) };
            }
        }
        let seed = self.pool.counters().allocations;
        self.device
            .iter()
            .for_each(|device| device.fill(address, usable, seed));
        let block = Block {
            seed,
            size: request.size,
            usable,
            mark: self.marks,
            work: None,
        };
        self.live.insert(address, block);
        self.in_use += usable;
        self.peak = (self.peak.0.max(self.in_use), self.peak.1.max(self.in_use));
        Some(address)
    }

    fn free(&mut self, block: usize, free: impl FnOnce(&PoolHandle, Address) -> Result<()>) {
        let Some(address) = self.pick(block) else {
            return;
        };
        if let Some(work) = self.live[&address]
            .work
            .as_ref()
            .filter(|work| !work.is_inherited)
        {
            work.done.finish();
        }
        self.check_marks(address);
        self.settle_free(address, self.call(|pool| free(pool, address)));
    }

    /// After a failed free, the block must still be live.
    fn settle_free(&mut self, address: Address, result: Result<()>) {
        match result {
            Ok(()) => drop(self.forget(address)),
            Err(error) => {
                assert!(self.has_failed(), "{error}");
                self.check_lookups(address);
            }
        }
    }

    fn forget(&mut self, address: Address) -> Block {
        let block = self.live.remove(&address).unwrap();
        self.in_use -= block.usable;
        self.freed.push(address);
        let size = block.usable;
        self.graphs.note_freed(Range { address, size });
        block
    }

    /// Destroys the pool with its blocks live, and its frees pending.
    fn close(mut self) {
        for (&address, block) in &self.live {
            self.check_lookups(address);
            self.check_marks(address);
            block.work.iter().for_each(|work| work.done.finish());
        }
        self.graphs.clear();
        self.streams.retire_all(&self.pool);
        // A pool must also end well while it is suspended.
        if self.live.len() % 2 == 1 {
            let _ = unsafe { self.pool.suspend(usmpool::Contents::Save) };
        }
        let provider = self.pool.provider().clone();
        let leak = self.pool.close().unwrap();
        assert_eq!(
            (leak.blocks, leak.bytes),
            (self.live.len() as u64, self.in_use)
        );
        drop(self.other);
        provider.release(u64::MAX, usmpool::Effort::Wait);
        assert_eq!(provider.stats().allocated, 0);
        if let Some(device) = self.device {
            assert_eq!(device.misuse(), [""; 0]);
            drop(provider);
            let counters = device.counters();
            assert_eq!(
                (counters.used, counters.host_used, counters.reserved),
                (0, 0, 0)
            );
        }
    }
}
