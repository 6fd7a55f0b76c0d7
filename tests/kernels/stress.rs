//! Threads whose kernels write and check patterns, beside trims, ctl reads and limit changes.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use usmpool::{Address, EventHandle, PoolHandle};

use crate::gpu::{Gpu, MIB, Queue};
use crate::pooled::{free, on_each_pool};

const MOST_LIVE: usize = 12;

pub struct Load {
    pub threads: u8,
    pub steps: u32,
    /// Blocks are up to 2 to this power.
    pub size_bits: u32,
}

struct Filled {
    address: Address,
    size: u64,
    seed: u32,
}

/// Blocks on their way to another thread, each with the event after which it holds its pattern.
type Exchange = Mutex<Vec<(Filled, EventHandle)>>;

struct Worker<'a> {
    pool: &'a PoolHandle,
    exchange: &'a Exchange,
    queue: Box<dyn Queue>,
    random: TestRng,
    live: Vec<Filled>,
    checked: u32,
}

impl Worker<'_> {
    fn allocate(&mut self, size_bits: u32) {
        let bits = self.random.random_range(2..=size_bits);
        let size = self.random.random_range(1..=1u64 << (bits - 2)) * 4;
        let allocated = match self.random.random_ratio(1, 4) {
            true => self.pool.allocate_raw(size, 0),
            false => self.pool.allocate_on(size, 0, &self.queue.stream()),
        };
        match allocated {
            Ok(address) => {
                let seed = self.random.random();
                self.queue.fill(address, size, seed);
                self.live.push(Filled {
                    address,
                    size,
                    seed,
                });
            }
            Err(error) => assert_eq!(error.kind(), usmpool::ErrorKind::OverLimit, "{error}"),
        }
    }

    fn check_and_free(&mut self, block: Filled) {
        let stream = self.queue.stream();
        self.queue.check(block.address, block.size, block.seed);
        self.checked += 1;
        // SAFETY: the block is live, and all its other work is ordered before this queue's.
        unsafe {
            match self.random.random_range(0..8) {
                0 => {
                    self.queue.finish();
                    free(self.pool, block.address);
                }
                1 | 2 => self
                    .pool
                    .free_after(block.address, stream.record().unwrap())
                    .unwrap(),
                _ => self.pool.free_on(block.address, &stream).unwrap(),
            }
        }
    }

    fn receive(&mut self) -> bool {
        let Some((block, filled)) = self.exchange.lock().unwrap().pop() else {
            return false;
        };
        assert!(self.queue.stream().wait_for(&filled).unwrap());
        self.check_and_free(block);
        true
    }

    fn run(mut self, load: &Load) -> u32 {
        for _ in 0..load.steps {
            let index = self.random.random_range(0..MOST_LIVE);
            if index >= self.live.len() {
                self.allocate(load.size_bits);
                continue;
            }
            let block = self.live.swap_remove(index);
            if self.random.random_ratio(1, 3) {
                self.receive();
                let filled = self.queue.stream().record().unwrap();
                self.exchange.lock().unwrap().push((block, filled));
            } else {
                self.check_and_free(block);
            }
        }
        while let Some(block) = self.live.pop() {
            self.check_and_free(block);
        }
        while self.receive() {}
        self.queue.finish();
        self.pool.retire_stream(&self.queue.stream()).unwrap();
        self.checked
    }
}

fn meddle(pool: &PoolHandle, round: u64, tight_limit: u64) {
    match round % 4 {
        0 => _ = pool.trim(round % 3 * MIB).unwrap(),
        1 => pool.set_limit(Some(tight_limit)),
        2 => _ = pool.ctl().get("stats.in_use").unwrap(),
        _ => pool.set_limit(None),
    }
    assert!(usmpool::ctl::json().is_object());
}

pub fn patterns_survive(gpu: &dyn Gpu, load: &Load) {
    on_each_pool(gpu, |pool| {
        let exchange = Exchange::default();
        let checked: u32 = thread::scope(|scope| {
            let start = |index| {
                let worker = Worker {
                    pool,
                    exchange: &exchange,
                    queue: gpu.queue(),
                    random: TestRng::from_seed(RngAlgorithm::ChaCha, &[index; 32]),
                    live: Vec::new(),
                    checked: 0,
                };
                scope.spawn(|| worker.run(load))
            };
            let workers: Vec<_> = (0..load.threads).map(start).collect();
            for round in (0..).take_while(|_| !workers.iter().all(|worker| worker.is_finished())) {
                meddle(pool, round, u64::from(load.threads) << (load.size_bits - 1));
                thread::sleep(Duration::from_millis(1));
            }
            workers
                .into_iter()
                .map(|worker| worker.join().unwrap())
                .sum()
        });
        println!("{}: kernels checked {checked} blocks", pool.kind());
        assert!(checked > u32::from(load.threads) * load.steps / 8);
        assert_eq!(pool.stats().in_use, 0);
    });
}

/// With no pool, whose recovery would hide most of a driver's false refusals.
pub fn frees_of_other_threads_refuse_nothing(gpu: &dyn Gpu) {
    let provider = gpu.provider();
    let churn = || {
        for size in (0..50).map(|step| 512 << (step % 12)) {
            let address = provider.allocate(size, 0).unwrap();
            // SAFETY: allocated above, and never used.
            unsafe { provider.free(address, size) }.unwrap();
        }
    };
    thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(churn)));
}
