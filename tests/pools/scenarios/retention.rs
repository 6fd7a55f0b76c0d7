use std::collections::BTreeSet;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use usmpool::{ManualClock, MemoryKind, PoolHandle};

use crate::support::{ARENA, GIB, KIB, MIB, Random, VIRTUAL, Variant, on};

on!(every_pool:
    small_blocks_do_not_pin_a_huge_idle_region,
    ever_larger_pairs_leave_little_behind,
    a_spike_decays_under_light_traffic,
);
on!(caching_pools: a_thousand_sleeping_threads_cache_no_more_than_the_bound, a_steady_state_calls_no_driver);
on!(caching_pools: a_reserve_that_fails_keeps_nothing_and_gives_up_soon);
on!(arenas: reserved_memory_serves_later_requests_and_a_floor_outlasts_decay);

fn small_blocks_do_not_pin_a_huge_idle_region(variant: Variant) {
    let bench = variant.on(80 * GIB);
    let pool = bench.pool_with(|builder| builder.limit(16 * GIB));
    drop(pool.allocate(11_600_000_000).unwrap());
    let _kept = Vec::from_iter((0..30).map(|_| pool.allocate(16_500_000).unwrap()));
    pool.allocate(11_600_000_000).unwrap();
}

fn ever_larger_pairs_leave_little_behind(variant: Variant) {
    let bench = variant.on(80 * GIB);
    let pool = bench.pool();
    for size in (1..=256).map(|halves| halves * MIB / 2) {
        drop([(); 2].map(|()| pool.allocate(size).unwrap()));
    }
    let peak = bench.provider.stats().peak;
    assert!(peak <= 320 * MIB, "{} MiB held for 256 live", peak / MIB);
}

#[test]
fn large_pinned_blocks_waste_little_and_are_reused() {
    let bench = ARENA.on(80 * GIB);
    let provider = bench.device.handle(MemoryKind::Host).unwrap();
    let pool = PoolHandle::arena(&provider).unwrap();
    let sizes = [129 * MIB + MIB / 2, 204 * GIB / 10];
    let round = || {
        sizes.map(|size| {
            let before = provider.stats().allocated;
            let block = pool.allocate(size).unwrap();
            assert!(provider.stats().allocated - before <= size + 2 * MIB);
            block
        })
    };
    drop(round());
    let calls = provider.stats().driver_calls;
    drop(round());
    assert_eq!(provider.stats().driver_calls, calls);
}

/// Allocates and frees one small block, ten times a second.
fn light_traffic(pool: &PoolHandle, clock: &ManualClock, seconds: u64) {
    for _ in 0..seconds * 10 {
        clock.advance(Duration::from_millis(100));
        drop(pool.allocate(4 * KIB).unwrap());
    }
}

fn a_spike_decays_under_light_traffic(variant: Variant) {
    for piece in [2 * GIB, 256 * MIB, MIB, 32 * KIB] {
        let (bench, clock) = (variant.on(80 * GIB), Arc::new(ManualClock::new()));
        let pool = bench.pool_with(|builder| builder.clock(clock.clone()));
        drop(Vec::from_iter(
            (0..2 * GIB / piece).map(|_| pool.allocate(piece).unwrap()),
        ));
        let _long_lived = pool.allocate(100 * MIB).unwrap();
        light_traffic(&pool, &clock, 120);
        // A block may pin one plain allocation of the size that the pool is willing to split.
        let near = if piece == 256 * MIB && variant == ARENA {
            256
        } else {
            100
        } * MIB
            + 64 * MIB;
        let held = pool.stats().held;
        assert!(
            held <= near,
            "{} MiB held after a spike in pieces of {piece}",
            held / MIB
        );
    }
}

fn a_steady_state_calls_no_driver(variant: Variant) {
    let (bench, clock) = (variant.on(80 * GIB), Arc::new(ManualClock::new()));
    let pool = bench.pool_with(|builder| builder.clock(clock.clone()));
    let steps = |count| {
        for _ in 0..count {
            clock.advance(Duration::from_secs(1));
            drop([512, 20 * KIB, 300 * KIB, 2 * MIB].map(|size| pool.allocate(size).unwrap()));
        }
        bench.provider.stats().driver_calls
    };
    assert_eq!(steps(100), steps(1000));
}

fn reserved_memory_serves_later_requests_and_a_floor_outlasts_decay(variant: Variant) {
    let (bench, clock) = (variant.on(80 * GIB), Arc::new(ManualClock::new()));
    let pool = bench.pool_with(|builder| builder.clock(clock.clone()).floor(GIB));
    pool.reserve(GIB).unwrap();
    let calls = bench.provider.stats().driver_calls;
    drop([KIB, 3 * MIB, 100 * MIB, 700 * MIB].map(|size| pool.allocate(size).unwrap()));
    assert_eq!(bench.provider.stats().driver_calls, calls);
    light_traffic(&pool, &clock, 120);
    assert!(pool.stats().held >= GIB);
    pool.set_floor(0);
    light_traffic(&pool, &clock, 120);
    assert!(pool.stats().held <= 64 * MIB, "{:?}", pool.stats());
}

fn a_thousand_sleeping_threads_cache_no_more_than_the_bound(variant: Variant) {
    let bench = variant.on(80 * GIB);
    let pool = bench.pool();
    let (turn, asleep, woken) = (Mutex::new(()), Barrier::new(1001), Barrier::new(1001));
    let work = || {
        let turn = turn.lock();
        for size in (0..40).map(|step| (512 << (step / 4)) / 4 * (4 + step % 4)) {
            drop([(); 3].map(|()| pool.allocate(size)));
        }
        (drop(turn), asleep.wait(), woken.wait())
    };
    let stats = std::thread::scope(|scope| {
        for _ in 0..1000 {
            let small = std::thread::Builder::new().stack_size(256 << 10);
            small.spawn_scoped(scope, work).unwrap();
        }
        asleep.wait();
        (pool.stats(), woken.wait()).0
    });
    assert_eq!(stats.allocations, 1000 * 120);
    assert!(
        stats.cached <= pool.thread_cache_bound() + 64 * MIB,
        "{stats:?}"
    );
}

#[test]
fn idle_chunks_serve_a_large_request_however_many_were_moved_before() {
    const REQUEST: u64 = 127 * MIB;
    let mut demanded = 0;
    for (seed, chunk) in (0..12).zip([2 * MIB, 8 * MIB, 16 * MIB].into_iter().cycle()) {
        let bench = VIRTUAL.on(2 * GIB);
        let pool = bench.pool_with(|builder| builder.config(format!("params.chunk_size={chunk}")));
        let usable = bench.provider.room();
        let (mut random, mut live) = (Random(seed), Vec::new());
        for _ in 0..10 {
            let mut refusals = 0;
            while pool.stats().in_use < 2 * GIB / 100 * 95 && refusals < 20 {
                let result = pool.allocate(random.size(KIB, 32 * MIB));
                refusals += u32::from(result.is_err());
                live.extend(result);
            }
            while pool.stats().in_use > 2 * GIB / 100 * 63 {
                random.take(&mut live);
            }
            let chunks_under = |block: &usmpool::Block| {
                let base = usmpool::owner_of(block.address())
                    .unwrap()
                    .allocation()
                    .address
                    .get();
                let offset = block.address().get() - base;
                (offset / chunk..(offset + block.size()).div_ceil(chunk))
                    .map(move |it| base + it * chunk)
            };
            let pinned = BTreeSet::from_iter(live.iter().flat_map(chunks_under)).len() as u64;
            // Two more, for slabs that reach into chunks that their live blocks do not.
            let enough = (pinned + REQUEST.div_ceil(chunk) + 2) * chunk <= usable;
            let result = pool.allocate(REQUEST);
            assert!(result.is_ok() || !enough, "seed {seed}: {result:?}");
            demanded += u32::from(enough);
        }
        pool.check().unwrap();
    }
    assert!(
        demanded >= 40,
        "only {demanded} rounds had enough idle chunks"
    );
}

fn a_reserve_that_fails_keeps_nothing_and_gives_up_soon(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool();
    bench.device.set_foreign_bytes(GIB - 64 * MIB);
    assert!(pool.reserve(128 * MIB).unwrap_err().is_out_of_memory());
    assert_eq!(pool.stats().held, 0);
    assert!(bench.device.counters().peak_used <= 32 * MIB);
    assert!(bench.device.counters().allocations <= 5 * 512);
}
