//! Threads that crowd the heap of large blocks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use usmpool::{Block, PoolHandle};

use crate::support::{ARENA, GIB, MIB};

/// Returns the blocks that the threads had at the end.
fn crowd(pool: &PoolHandle) -> Vec<Block> {
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let churn = |thread: u64| {
            let mut blocks: Vec<_> = (0..8).map(|_| pool.allocate(MIB).unwrap()).collect();
            for step in (0..200_000).take_while(|_| !stop.load(Relaxed)) {
                blocks[step % 8] = pool
                    .allocate((40 + (step as u64 * 37 + thread) % 900) << 10)
                    .unwrap();
            }
            stop.store(true, Relaxed);
            blocks
        };
        let threads: Vec<_> = (0..4)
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
    let kept = crowd(&pool);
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
    drop(crowd(&pool));
    assert_eq!(pool.stats().held_peak, held);
}
