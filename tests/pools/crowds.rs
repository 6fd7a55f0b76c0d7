//! Threads that crowd the heap of large blocks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, Mutex};

use usmpool::{Block, PoolHandle};

use crate::support::{ARENA, GIB, MIB};

const THREADS: u64 = 4;

/// Each thread ends with `then`. Returns the blocks that they had at the end.
fn crowd(pool: &PoolHandle, then: impl Fn() + Sync) -> Vec<Block> {
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let (stop, then) = (&stop, &then);
        let churn = move |thread: u64| {
            let mut blocks: Vec<_> = (0..8).map(|_| pool.allocate(MIB).unwrap()).collect();
            for step in (0..200_000).take_while(|_| !stop.load(Relaxed)) {
                blocks[step % 8] = pool
                    .allocate((40 + (step as u64 * 37 + thread) % 900) << 10)
                    .unwrap();
            }
            stop.store(true, Relaxed);
            then();
            blocks
        };
        let threads: Vec<_> = (0..THREADS)
            .map(|thread| scope.spawn(move || churn(thread)))
            .collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[test]
fn memory_that_a_crowd_left_in_side_heaps_is_found_again() {
    let bench = ARENA.on(GIB);
    let pool = bench.pool();
    let kept = crowd(&pool, || ());
    pool.check().unwrap();
    for block in &kept {
        assert_eq!(
            pool.block_at(block.address().offset(1000)).unwrap().address,
            block.address()
        );
    }
    drop(kept);
    drop(pool.allocate(960 * MIB).unwrap());
    pool.trim(0).unwrap();
    assert_eq!((pool.stats().in_use, pool.stats().held), (0, 0));
}

#[test]
fn a_crowd_draws_on_the_reserve() {
    let bench = ARENA.on(GIB);
    let pool = bench.pool();
    pool.reserve(256 * MIB).unwrap();
    let held = pool.stats().held;
    drop(crowd(&pool, || ()));
    assert_eq!(pool.stats().held_peak, held);
}

#[test]
fn side_heaps_do_not_each_grow_to_the_peak_of_all() {
    let bench = ARENA.on(4 * GIB);
    let pool = bench.pool();
    let (shared, all_done) = (Mutex::new(Vec::new()), Barrier::new(THREADS as usize));
    let replace_all = || {
        let mut blocks = shared.lock().unwrap();
        blocks.clear();
        blocks.extend((0..500).map(|_| pool.allocate(MIB).unwrap()));
        drop(blocks);
        // A lane whose thread has ended would go to the next one.
        all_done.wait();
    };
    drop(crowd(&pool, replace_all));
    let stats = pool.stats();
    assert!(stats.held_peak < stats.in_use_peak * 3 / 2, "{stats:?}");
}
