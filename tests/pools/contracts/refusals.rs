//! A refusal is true, and so is what it says.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};

use usmpool::sim::{SimConfig, SimDevice, SimProvider};
use usmpool::{
    Address, Error, ErrorKind, Fault, FreePolicy, MemoryKind, PoolHandle, Provider, ProviderHandle,
    ProviderInfo, Result, Shortage,
};

use super::{Queue, blocks};
use crate::support::{ARENA, GIB, KIB, MIB, Random, Variant, assert_mentions, builder, on};

on!(every_pool:
    a_request_above_the_whole_limit_is_not_out_of_memory,
    each_rescue_by_the_hook_is_counted,
    fits_agrees_with_the_request_that_follows,
    fits_counts_what_a_stream_has_freed_and_does_not_wait_for_it,
    fits_knows_a_limit_that_is_below_what_is_held,
    held_counts_whole_pages,
    pending_falls_as_soon_as_the_work_has_finished,
    a_limit_waits_for_a_request_in_flight,
    an_address_that_two_drivers_share_is_refused_unless_the_pool_is_named,
);

fn a_request_above_the_whole_limit_is_not_out_of_memory(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool_with(|builder| builder.limit(64 * MIB));
    let _live = pool.allocate(MIB).unwrap();
    for (size, is_curable) in [(64 * MIB, true), (64 * MIB + 1, false)] {
        let error = pool.allocate(size).unwrap_err();
        assert_eq!(
            (error.kind(), error.is_out_of_memory()),
            (ErrorKind::OverLimit, is_curable)
        );
    }
}

fn each_rescue_by_the_hook_is_counted(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool_with(|builder| builder.limit(256 * MIB));
    let until_full = std::iter::from_fn(|| pool.allocate(4 * MIB).ok());
    let live = Arc::new(Mutex::new(Vec::from_iter(until_full)));
    let recoveries = pool.stats().recoveries;
    let (theirs, calls) = (live.clone(), Arc::new(AtomicU64::new(0)));
    let counted = calls.clone();
    bench.provider.set_pressure_hook(Some(Arc::new(move |_| {
        counted.fetch_add(1, Relaxed);
        let last = theirs.lock().unwrap().pop();
        last.is_some()
    })));
    let rescued = blocks(&pool, 10, 4 * MIB);
    assert_eq!(pool.stats().recoveries, recoveries + 10);
    drop(rescued);
    // It takes many more than 16 calls of the hook.
    pool.allocate(250 * MIB).unwrap();
    assert!(calls.load(Relaxed) > 50);
    bench.provider.set_pressure_hook(None);
}

fn fits_agrees_with_the_request_that_follows(variant: Variant) {
    for (seed, of_provider) in [(1, false), (2, true)] {
        let bench = variant.on(80 * GIB);
        let (pool, mut random, mut live) = (bench.pool(), Random(seed), Vec::new());
        match of_provider {
            true => bench.provider.set_limit(Some(512 * MIB)),
            false => pool.set_limit(Some(512 * MIB)),
        }
        for step in 0..2500 {
            let size = random.size(256, 64 * MIB);
            let (held, fits) = (pool.stats().held, pool.fits(size));
            assert_eq!(pool.stats().held, held);
            let block = pool.allocate(size);
            assert_eq!(fits, block.is_ok(), "step {step}, {size} bytes: {block:?}");
            let frees = if fits {
                usize::from(live.len() > 300)
            } else {
                3
            };
            live.extend(block);
            (0..frees.min(live.len())).for_each(|_| drop(random.take(&mut live)));
        }
    }
}

fn fits_counts_what_a_stream_has_freed_and_does_not_wait_for_it(variant: Variant) {
    for of_provider in [false, true] {
        let bench = variant.on(8 * GIB);
        let pool = bench.pool();
        match of_provider {
            true => bench.provider.set_limit(Some(512 * MIB)),
            false => pool.set_limit(Some(512 * MIB)),
        }
        let _live = pool.allocate(100 * MIB).unwrap();
        let pending = Queue::new(&bench, &pool).leave_pending(3, 120 * MIB);
        assert!(pool.fits(400 * MIB) && !pool.fits(420 * MIB));
        assert!(bench.device.is_busy(pending[0], MIB));
        assert!(pool.allocate(420 * MIB).is_err() && pool.allocate(400 * MIB).is_ok());
    }
}

fn fits_knows_a_limit_that_is_below_what_is_held(variant: Variant) {
    let bench = variant.on(8 * GIB);
    let pool = bench.pool();
    let _live = pool.allocate(200 * MIB).unwrap();
    Queue::new(&bench, &pool).leave_pending(1, 100 * MIB);
    pool.set_limit(Some(220 * MIB));
    assert!(pool.fits(10 * MIB) && !pool.fits(110 * MIB));
}

fn held_counts_whole_pages(variant: Variant) {
    let device = SimDevice::new(SimConfig {
        virtual_memory: variant.1,
        ..SimConfig::with_capacity(GIB)
    });
    let provider = device.handle(MemoryKind::Shared).unwrap();
    let pool = builder(&provider).limit(4 * MIB).kind(variant.0).unwrap();
    let live = Vec::from_iter(std::iter::from_fn(|| pool.allocate(256).ok()));
    assert_eq!((live.len(), pool.stats().held), (64, 4 * MIB));
    assert_eq!(device.counters().used, 4 * MIB);
    let refusal = pool.allocate(256).unwrap_err();
    assert_eq!(refusal.shortage().unwrap().cause, Shortage::Limit);
}

fn pending_falls_as_soon_as_the_work_has_finished(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool();
    let queue = Queue::new(&bench, &pool);
    let [small, large, last] = [KIB, 2 * MIB, MIB].map(|size| queue.written(size));
    let _ = (queue.free(small), queue.free(large));
    unsafe { pool.free_after(last, queue.sim.event()) }.unwrap();
    assert_eq!(pool.stats().pending, 3 * MIB + KIB);
    bench.device.finish();
    assert_eq!(super::number(&pool, "stats.pending"), 0);
}

/// A simulated driver with another name and, perhaps, a function that runs before each allocation.
struct Altered {
    sim: SimProvider,
    info: ProviderInfo,
    before: Box<dyn Fn(u64) -> Result<()> + Send + Sync>,
    /// From the device's own addresses to those that it hands out.
    shift: u64,
}

unsafe impl Provider for Altered {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn allocate(&self, size: u64, align: u64) -> Result<Address> {
        (self.before)(size)?;
        Ok(Address::new(
            self.sim
                .allocate(size, align)?
                .get()
                .wrapping_add(self.shift),
        )
        .unwrap())
    }

    unsafe fn free(&self, address: Address, size: u64, policy: FreePolicy) -> Result<()> {
        let address = Address::new(address.get().wrapping_sub(self.shift)).unwrap();
        unsafe { self.sim.free(address, size, policy) }
    }
}

fn altered() -> Altered {
    let sim = SimDevice::default().provider(MemoryKind::Device);
    Altered {
        info: sim.info().clone(),
        sim,
        before: Box::new(|_| Ok(())),
        shift: 0,
    }
}

fn a_limit_waits_for_a_request_in_flight(variant: Variant) {
    let in_flight = Arc::new(Barrier::new(2));
    let theirs = in_flight.clone();
    let before = Box::new(move |size| {
        if size != 700 * MIB {
            return Ok(());
        }
        theirs.wait();
        // Long enough for a limit that does not wait to refuse. One that does passes at any speed.
        std::thread::sleep(std::time::Duration::from_millis(50));
        Err(Error::new(ErrorKind::Driver, "failed"))
    });
    let provider = ProviderHandle::new(Altered {
        before,
        ..altered()
    })
    .unwrap();
    let pool = builder(&provider).limit(GIB).kind(variant.0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| pool.allocate(700 * MIB).unwrap_err());
        in_flight.wait();
        pool.allocate(600 * MIB).unwrap();
    });
}

fn an_address_that_two_drivers_share_is_refused_unless_the_pool_is_named(variant: Variant) {
    static NEXT_RANGE: AtomicU64 = AtomicU64::new(0xfe00 << 48);
    for size in [KIB, 4 * MIB] {
        let base = NEXT_RANGE.fetch_add(1 << 40, Relaxed);
        let [one, other] = ["one", "other"].map(|name| {
            let mut driver = altered();
            let probe = driver.sim.allocate(64 * MIB, 512).unwrap();
            driver.shift = base.wrapping_sub(probe.get());
            driver.info.backend = name;
            builder(&ProviderHandle::new(driver).unwrap())
                .kind(variant.0)
                .unwrap()
        });
        let [address, same] = [&one, &other].map(|pool| pool.allocate_raw(size, 0).unwrap());
        assert_eq!(address, same);
        let errors = [
            unsafe { usmpool::free(address) }.err(),
            usmpool::try_owner_of(address.offset(1)).err(),
            usmpool::ipc::export(address).err(),
        ];
        assert_eq!(
            errors.map(|it| it.unwrap().kind()),
            [ErrorKind::AmbiguousPointer; 3]
        );
        assert!(usmpool::owner_of(address).is_none() && usmpool::lookup(address).is_none());
        let live_blocks = || [&one, &other].map(|pool: &PoolHandle| pool.stats().live_blocks);
        assert_eq!(live_blocks(), [1, 1]);

        unsafe { other.free(address) }.unwrap();
        assert_eq!(usmpool::lookup(address).unwrap().pool, one);
        unsafe { usmpool::free(address) }.unwrap();
        assert_eq!(live_blocks(), [0, 0]);
    }
}

#[test]
fn fragmentation_is_the_cause_when_cached_memory_and_room_would_do_together() {
    let bench = ARENA.on(80 * GIB);
    let pool = bench.pool_with(|builder| builder.limit(GIB).config("params.region_size=768M"));
    let _pin = pool.allocate(256 * MIB).unwrap();
    for (size, cause, fault) in [
        (700, Shortage::Fragmentation, Fault::Allocator),
        (800, Shortage::Limit, Fault::Caller),
    ] {
        let error = pool.allocate(size * MIB).unwrap_err();
        assert_eq!(
            (error.shortage().unwrap().cause, error.fault()),
            (cause, fault)
        );
    }
}

#[test]
fn a_refusal_during_a_capture_says_so() {
    let bench = ARENA.on(8 * GIB);
    let pool = bench.pool();
    let queue = Queue::new(&bench, &pool);
    queue.leave_pending(14, 512 * MIB);
    let capture = pool.new_capture();
    capture.begin(&queue.handle).unwrap();
    let error = pool.allocate_on(2 * GIB, 0, &queue.handle).unwrap_err();
    assert_eq!(error.shortage().unwrap().cause, Shortage::Capture);
    assert_mentions(error, &["capture"]);
}
