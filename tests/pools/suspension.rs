//! Suspending and resuming, on a simulated device that notices lost contents.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use usmpool::sim::{SimCall, SimConfig, SimStreamConfig};
use usmpool::{Block, Contents, ErrorKind, PoolHandle, StreamHandle};

use crate::support::*;

fn device(capacity: u64, host_capacity: u64) -> Bench {
    let cuda = SimConfig::named("sim-cuda").unwrap();
    VIRTUAL.on_device(SimConfig {
        capacity,
        host_capacity,
        ..cuda
    })
}

/// Blocks of every kind, each with its number as its contents, and with freed ones between them.
fn filled(bench: &Bench, pool: &PoolHandle) -> Vec<Block> {
    let sizes = [100, 9 * KIB, 40 * KIB, MIB, 3 * MIB + 512, 70 * MIB];
    let pairs = sizes.map(|size| [(); 2].map(|()| pool.allocate(size).unwrap()));
    let blocks = Vec::from(pairs.map(|[_freed, kept]| kept));
    for (seed, block) in (0..).zip(&blocks) {
        bench.device.fill(block.address(), block.size(), seed);
    }
    blocks
}

fn intact(bench: &Bench, blocks: &[Block]) -> usize {
    let holds = |(seed, it): &(u64, &Block)| bench.device.holds(it.address(), it.size(), *seed);
    (0..).zip(blocks).filter(holds).count()
}

#[test]
fn all_device_memory_goes_and_only_live_bytes_are_copied() {
    let bench = device(GIB, GIB);
    let pool = bench.pool();
    let blocks = filled(&bench, &pool);
    let live = pool.stats().in_use;
    for round in 1..=2 {
        bench.device.busy(&[(blocks[5].address(), MIB)]).unwrap();
        unsafe { pool.suspend(Contents::Save) }.unwrap();
        assert_eq!(
            (
                bench.device.counters().used,
                pool.stats().held,
                pool.stats().in_use
            ),
            (0, 0, live)
        );
        assert_eq!(intact(&bench, &blocks), 0);
        assert_eq!(
            pool.release_save_buffer().unwrap_err().kind(),
            ErrorKind::Suspended
        );
        pool.resume().unwrap();
        assert_eq!(intact(&bench, &blocks), blocks.len());
        assert_eq!(bench.device.counters().copied, 2 * round * live);
        assert_eq!(
            bench.device.counters().host_used,
            live.next_multiple_of(2 * MIB)
        );
    }
    pool.release_save_buffer().unwrap();
    assert_eq!(bench.device.counters().host_used, 0);
}

#[test]
fn discarding_takes_no_host_memory() {
    let bench = device(GIB, 2 * MIB);
    let pool = bench.pool();
    let blocks = filled(&bench, &pool);
    // Saving fails, and changes nothing.
    assert!(unsafe { pool.suspend(Contents::Save) }.is_err());
    assert_eq!(
        (pool.is_suspended(), intact(&bench, &blocks)),
        (false, blocks.len())
    );

    pool.ctl().run("suspend", Some("discard")).unwrap();
    assert_eq!(
        (
            bench.device.counters().used,
            bench.device.counters().host_used
        ),
        (0, 0)
    );
    assert!(unsafe { pool.suspend(Contents::Save) }.is_err());
    pool.ctl().run("resume", None).unwrap();
    assert!(
        blocks
            .iter()
            .all(|it| bench.device.is_backed(it.address(), it.size()))
    );
    assert_eq!(intact(&bench, &blocks), 0);
}

#[test]
fn a_suspended_pool_refuses_every_allocation() {
    let bench = device(GIB, GIB);
    let (pool, stream): (_, StreamHandle) = (bench.pool(), bench.device.stream());
    let small = [(); 2].map(|()| pool.allocate_on(512, 0, &stream).unwrap());
    let large = pool.allocate_on(8 * MIB, 0, &stream).unwrap();
    unsafe { pool.suspend(Contents::Save) }.unwrap();
    for block in [small[0], large] {
        unsafe { pool.free_on(block, &stream) }.unwrap();
    }
    for size in [512, 8 * MIB] {
        let refusals = [
            pool.allocate_raw(size, 0).unwrap_err(),
            pool.allocate_on(size, 0, &stream).unwrap_err(),
            pool.allocate_with_events(size, 0).err().unwrap(),
            pool.reserve(size).unwrap_err(),
        ];
        assert!(refusals.iter().all(|it| it.kind() == ErrorKind::Suspended));
        assert_eq!(
            (
                pool.try_allocate_on(size, 0, &stream).unwrap(),
                pool.fits(size)
            ),
            (None, false)
        );
    }
    pool.resume().unwrap();
    assert_eq!(pool.stats().held, 2 * MIB);
}

#[test]
fn resuming_on_a_full_card_can_be_tried_again_after_a_free() {
    let bench = device(256 * MIB, GIB);
    let (pool, other) = (bench.pool(), bench.pool());
    let mut blocks = filled(&bench, &pool);
    unsafe { pool.suspend(Contents::Save) }.unwrap();
    let _tenant = other.allocate(200 * MIB).unwrap();
    drop(other.allocate(40 * MIB).unwrap());
    assert_eq!(
        pool.resume().unwrap_err().kind(),
        ErrorKind::OutOfDeviceMemory
    );
    assert_eq!((pool.is_suspended(), pool.stats().held), (true, 0));
    blocks.pop();
    pool.resume().unwrap();
    assert_eq!(intact(&bench, &blocks), blocks.len());
}

#[test]
fn resuming_may_overflow() {
    let bench = device(GIB, GIB);
    let pool = bench.pool_with(|it| it.overflow(GIB));
    let blocks = filled(&bench, &pool);
    unsafe { pool.suspend(Contents::Save) }.unwrap();
    pool.set_limit(Some(32 * MIB));
    pool.resume().unwrap();
    assert_eq!(
        (intact(&bench, &blocks), pool.stats().held),
        (blocks.len(), 32 * MIB)
    );
}

#[test]
fn no_failure_of_any_call_loses_anything() {
    for nth in 1.. {
        let bench = device(GIB, GIB);
        let pool = bench.pool();
        let blocks = filled(&bench, &pool);
        bench.device.fail_nth_call(nth, ErrorKind::Driver);
        let _ = unsafe {
            pool.suspend(Contents::Save)
                .or_else(|_| pool.suspend(Contents::Save))
        };
        pool.resume().or_else(|_| pool.resume()).unwrap();
        bench.device.clear_failures();
        assert_eq!(intact(&bench, &blocks), blocks.len(), "call {nth}");
        pool.check().unwrap();
        if bench.device.counters().injected_failures == 0 {
            return assert!(nth > 100);
        }
    }
}

#[test]
fn a_free_whose_event_could_not_be_recorded_is_no_obstacle() {
    for size in [512, 30 * MIB] {
        let bench = device(GIB, GIB);
        let pool = bench.pool();
        let blocks = filled(&bench, &pool);
        let stream: StreamHandle = bench.device.stream_with(SimStreamConfig {
            records_anywhere: false,
            ..SimStreamConfig::default()
        });
        let freed = pool.allocate_on(size, 0, &stream).unwrap();
        bench
            .device
            .fail_next(SimCall::Record, 1, ErrorKind::Driver);
        unsafe { pool.free_on(freed, &stream) }.unwrap();

        unsafe { pool.suspend(Contents::Save) }.unwrap();
        assert_eq!(bench.device.counters().used, 0);
        pool.resume().unwrap();
        assert_eq!(intact(&bench, &blocks), blocks.len());
        pool.retire_stream(&stream).unwrap();
        drop(blocks);
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held, 0);
    }
}

#[test]
fn a_graph_keeps_its_addresses_and_its_inputs() {
    let bench = device(GIB, GIB);
    let (pool, stream): (_, StreamHandle) = (bench.pool(), bench.device.stream());
    let input = pool.allocate_on(6 * MIB, 0, &stream).unwrap();
    bench.device.fill(input, 6 * MIB, 1);
    let capture = pool.new_capture();
    capture.begin(&stream).unwrap();
    let scratch = [512, 30 * MIB].map(|size| (pool.allocate_on(size, 0, &stream).unwrap(), size));
    for block in [input, scratch[0].0, scratch[1].0] {
        unsafe { pool.free_on(block, &stream) }.unwrap();
    }
    assert_mentions(
        unsafe { pool.suspend(Contents::Save) }.unwrap_err(),
        &["captured"],
    );
    capture.end();

    unsafe { pool.suspend(Contents::Save) }.unwrap();
    assert_eq!(bench.device.counters().used, 0);
    pool.resume().unwrap();
    assert!(bench.device.holds(input, 6 * MIB, 1));
    bench.device.prompt_stream().launch(&scratch).unwrap();
}

#[test]
fn other_threads_may_free_trim_and_try_to_allocate_meanwhile() {
    let bench = device(GIB, GIB);
    let pool = bench.pool();
    let (blocks, done) = (filled(&bench, &pool), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut random, mut own) = (Random(1), Vec::new());
            while !done.load(Relaxed) {
                own.extend(pool.allocate(random.size(512, 16 * MIB)));
                if own.len() > 4 || !own.is_empty() && pool.is_suspended() {
                    random.take(&mut own);
                    pool.trim(0).unwrap();
                }
            }
        });
        let cycle = |_| unsafe { pool.suspend(Contents::Save) }.and_then(|()| pool.resume());
        let outcome = (0..100).try_for_each(cycle);
        done.store(true, Relaxed);
        outcome.unwrap();
    });
    assert_eq!(intact(&bench, &blocks), blocks.len());
    pool.check().unwrap();
}

#[test]
fn a_pool_without_virtual_memory_says_so() {
    for variant in [ARENA, DISJOINT, PROXY] {
        let bench = variant.on(GIB);
        let pool = bench.pool();
        let refusal = unsafe { pool.suspend(Contents::Save) }.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
        assert!(pool.allocate(512).is_ok());
    }
}
