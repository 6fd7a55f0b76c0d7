//! A stream that moves its own pending chunks, on a simulated device that maps a chunk twice.

use usmpool::sim::SimConfig;
use usmpool::{Address, PoolHandle, StreamHandle};

use crate::support::{Bench, MIB, VIRTUAL};

const SIZE: u64 = 128 * MIB;

fn bench() -> Bench {
    VIRTUAL.on_device(SimConfig {
        maps_twice: true,
        ..SimConfig::default()
    })
}

/// Sixteen blocks in use by `launch`, with every other one freed on the stream.
fn make_holes(pool: &PoolHandle, stream: &StreamHandle, launch: impl Fn(Address, u64)) {
    let blocks = [(); 16].map(|()| pool.allocate_on(SIZE, 0, stream).unwrap());
    blocks.iter().for_each(|&block| launch(block, SIZE));
    for &block in blocks.iter().step_by(2) {
        // SAFETY: the block is live, and only this stream uses it.
        unsafe { pool.free_on(block, stream) }.unwrap();
    }
}

#[test]
fn the_pool_does_not_grow_and_nobody_else_meets_the_busy_memory() {
    let bench = bench();
    let (pool, device) = (bench.pool(), &bench.device);
    let (queue, other) = (device.stream(), device.stream());
    let stream: StreamHandle = queue.clone();
    let launch = |block, size| queue.launch(&[(block, size)]).unwrap();
    make_holes(&pool, &stream, launch);

    let large = pool.allocate_on(8 * SIZE, 0, &stream).unwrap();
    launch(large, 8 * SIZE);
    // The pool may pass its live peak by 1% before it moves anything, which is one chunk.
    assert_eq!(pool.stats().held, 16 * SIZE + 16 * MIB);
    // The holes are still mapped for the earlier work, so the next block goes elsewhere.
    launch(pool.allocate_on(SIZE, 0, &stream).unwrap(), SIZE);
    // SAFETY: the block is live, and only this stream uses it.
    unsafe { pool.free_on(large, &stream) }.unwrap();
    assert_eq!(pool.trim(0).unwrap(), 0);
    let plain = pool.allocate_raw(SIZE, 0).unwrap();
    other.launch(&[(plain, SIZE)]).unwrap();
    assert_eq!(device.counters().host_waits, 0);

    queue.finish();
    assert_eq!(pool.trim(0).unwrap(), 8 * SIZE + 16 * MIB);
    pool.check().unwrap();
    other.finish();
}

#[test]
fn the_chunks_that_were_freed_first_move_first() {
    let bench = bench();
    let (pool, device) = (bench.pool(), &bench.device);
    let queue = device.stream();
    let stream: StreamHandle = queue.clone();
    let blocks = [(); 8].map(|()| pool.allocate_on(SIZE, 0, &stream).unwrap());
    let [earlier, _later] = [[0, 2], [4, 6]].map(|holes| {
        for block in holes.map(|index| blocks[index]) {
            queue.launch(&[(block, SIZE)]).unwrap();
            // SAFETY: the block is live, and only this stream uses it.
            unsafe { pool.free_on(block, &stream) }.unwrap();
        }
        // The pool records an event of its own here.
        pool.trim(u64::MAX).unwrap();
        queue.event()
    });
    pool.allocate_on(2 * SIZE, 0, &stream).unwrap();
    earlier.finish();
    pool.trim(u64::MAX).unwrap();
    let backed = [0, 2, 4, 6].map(|index| device.is_backed(blocks[index], SIZE));
    assert_eq!(backed, [false, false, true, true]);
    queue.finish();
}

#[test]
fn a_mapping_that_fails_halfway_leaves_the_memory_pending() {
    for nth in 1..=40 {
        let bench = bench();
        let (pool, device) = (bench.pool(), &bench.device);
        let (queue, other) = (device.stream(), device.stream());
        let stream: StreamHandle = queue.clone();
        make_holes(&pool, &stream, |block, size| {
            queue.launch(&[(block, size)]).unwrap()
        });
        device.fail_nth_call(nth, usmpool::ErrorKind::Driver);
        if let Ok(large) = pool.allocate_on(8 * SIZE, 0, &stream) {
            queue.launch(&[(large, 8 * SIZE)]).unwrap();
        }
        device.clear_failures();
        for _ in 0..12 {
            other
                .launch(&[(pool.allocate_raw(SIZE, 0).unwrap(), SIZE)])
                .unwrap();
        }
        pool.check().unwrap();
        other.finish();
    }
}
