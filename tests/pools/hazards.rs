//! Stream order when calls fail or overlap, and in programs that run for long.

use std::sync::{Arc, Mutex};

use usmpool::sim::{SimCall, SimConfig, SimStream, SimStreamConfig};
use usmpool::{
    ErrorKind, EventHandle, MAX_STREAMS, MemoryKind, PoolHandle, ProviderHandle, Result, Stream,
    StreamHandle, StreamInfo,
};

use crate::support::{ARENA, Bench, DISJOINT, GIB, KIB, MIB, PROXY, VIRTUAL, Variant, on};

on!(arenas:
    a_failed_borrow_still_waits_for_its_own_stream,
    a_stream_finds_room_in_every_heap,
);
on!(every_pool:
    retired_streams_do_not_pile_up,
    finished_blocks_do_not_pile_up_behind_slow_ones,
    finished_blocks_are_reused_where_frees_synchronize,
    recorded_uses_of_one_block_do_not_pile_up_events,
    a_free_under_way_is_no_error_to_others,
    a_free_during_retirement_gets_its_event,
    a_stream_is_left_alone_once_its_capture_begins,
    a_block_is_never_short_when_limits_tighten,
    a_later_graph_gets_no_block_that_other_work_still_uses,
    what_a_capture_keeps_is_not_promised_to_others,
    a_clock_that_panics_stops_only_decay,
);

fn synchronizing(variant: Variant, free_synchronizes: bool) -> Bench {
    variant.on_device(SimConfig {
        free_synchronizes,
        ..SimConfig::with_capacity(8 * GIB)
    })
}

/// A stream that runs an errand in the middle of its next `record`, as another thread might.
struct Interrupted {
    stream: Arc<SimStream>,
    errand: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    events: Mutex<Vec<std::sync::Weak<dyn usmpool::Event>>>,
}

impl Interrupted {
    fn new(bench: &Bench, records_anywhere: bool) -> (Arc<Self>, StreamHandle) {
        let stream = Arc::new(Self {
            stream: bench.device.stream_with(SimStreamConfig {
                in_order: true,
                records_anywhere,
                prompt: false,
            }),
            errand: Mutex::default(),
            events: Mutex::default(),
        });
        (stream.clone(), stream)
    }

    fn interrupt(&self, errand: impl FnOnce() + Send + 'static) {
        *self.errand.lock().unwrap() = Some(Box::new(errand));
    }
}

impl Stream for Interrupted {
    fn info(&self) -> StreamInfo {
        self.stream.info()
    }

    fn record(&self) -> Result<EventHandle> {
        let errand = self.errand.lock().unwrap().take();
        errand.into_iter().for_each(|errand| errand());
        let event = self.stream.record()?;
        self.events.lock().unwrap().push(Arc::downgrade(&event));
        Ok(event)
    }

    fn wait_for(&self, event: &EventHandle) -> Result<bool> {
        self.stream.wait_for(event)
    }
}

fn a_failed_borrow_still_waits_for_its_own_stream(variant: Variant) {
    let bench = variant.on(80 * GIB);
    let pool = bench.pool();
    pool.reserve(256 * MIB).unwrap();
    let streams = [(); 2].map(|()| bench.device.stream());
    let [own, _] = [0, 1].map(|which| {
        let address = pool.allocate_raw(128 * MIB, 0).unwrap();
        streams[which].launch(&[(address, 128 * MIB)]).unwrap();
        unsafe { pool.free_on(address, &(streams[which].clone() as StreamHandle)) }.unwrap();
        address
    });
    pool.set_limit(Some(pool.stats().held));
    for call in [SimCall::StreamWait, SimCall::HostWait] {
        bench.device.fail_next(call, u64::MAX, ErrorKind::Driver);
    }
    let on_own: StreamHandle = streams[0].clone();
    assert!(pool.allocate_on(256 * MIB, 0, &on_own).is_err());
    bench.device.clear_failures();

    streams[1].finish();
    assert!(bench.device.is_busy(own, 128 * MIB));
    let block = pool.allocate(256 * MIB).unwrap();
    assert!(!bench.device.is_busy(block.address(), 256 * MIB));
}

fn retired_streams_do_not_pile_up(variant: Variant) {
    for synchronizes in [false, true] {
        let bench = synchronizing(variant, synchronizes);
        let pool = bench.pool();
        for _ in 0..=MAX_STREAMS {
            let stream: StreamHandle = bench.device.stream();
            unsafe { pool.free_on(pool.allocate_on(KIB, 0, &stream).unwrap(), &stream) }.unwrap();
            pool.retire_stream(&stream).unwrap();
        }
        assert!(pool.stats().pending <= 128 * KIB, "{:?}", pool.stats());
    }
}

fn finished_blocks_do_not_pile_up_behind_slow_ones(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool();
    let (slow, done) = (bench.device.busy(&[]).unwrap(), bench.device.stream());
    for step in 0..2000 {
        let event = if step < 20 {
            slow.clone()
        } else {
            done.event()
        };
        pool.allocate(KIB).unwrap().free_after(event).unwrap();
    }
    assert!(pool.stats().pending <= 200 * KIB, "{:?}", pool.stats());
}

fn finished_blocks_are_reused_where_frees_synchronize(variant: Variant) {
    for after_event in [false, true] {
        let bench = synchronizing(variant, true);
        let pool = bench.pool();
        let (producer, consumer) = (bench.device.stream(), bench.device.stream());
        let handles: [StreamHandle; 2] = [producer, consumer.clone()];
        for _ in 0..4000 {
            let address = pool.allocate_on(16 * KIB, 0, &handles[0]).unwrap();
            match after_event {
                true => unsafe { pool.free_after(address, consumer.event()) },
                false => unsafe { pool.free_on(address, &handles[1]) },
            }
            .unwrap();
        }
        assert!(pool.stats().held_peak <= 16 * MIB, "{:?}", pool.stats());
        assert_eq!(bench.device.counters().frees, 0);
    }
}

fn recorded_uses_of_one_block_do_not_pile_up_events(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, (stream, handle)) = (bench.pool(), Interrupted::new(&bench, false));
    let weights = pool.allocate(MIB).unwrap();
    for _ in 0..1000 {
        pool.record_use(weights.address(), &handle).unwrap();
    }
    let events = stream.events.lock().unwrap().clone();
    assert!(events.iter().filter(|it| it.strong_count() != 0).count() <= 64);
}

fn a_free_under_way_is_no_error_to_others(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, (stream, handle)) = (bench.pool(), Interrupted::new(&bench, false));
    let busy = bench.device.busy(&[]).unwrap();
    let (small, large) = (pool.allocate(KIB), pool.allocate(600 * MIB));
    large.unwrap().free_after(busy).unwrap();
    let (other, (sender, outcome)) = (pool.clone(), std::sync::mpsc::channel());
    stream.interrupt(move || sender.send(other.allocate(600 * MIB).map(drop)).unwrap());
    small.unwrap().free_on(&handle).unwrap();
    outcome.try_recv().unwrap().unwrap();
}

fn a_free_during_retirement_gets_its_event(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, (stream, handle)) = (bench.pool(), Interrupted::new(&bench, true));
    let block = pool.allocate(MIB).unwrap();
    pool.record_use(block.address(), &handle).unwrap();
    // While any capture is open, a free leaves its event for later.
    let capture = pool.new_capture();
    capture.begin(&(bench.device.stream() as _)).unwrap();
    stream.interrupt(move || drop(block));
    pool.retire_stream(&handle).unwrap();
    drop(capture);
    pool.wait_for_pending().unwrap();
    assert_eq!(pool.stats().pending, 0);
}

fn a_stream_is_left_alone_once_its_capture_begins(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool();
    let capture = Arc::new(pool.new_capture());
    let [(first, on_first), (captured, on_captured)] =
        [(); 2].map(|()| Interrupted::new(&bench, true));
    let blocks = [(); 2].map(|()| pool.allocate(KIB).unwrap());
    for (block, stream) in blocks.into_iter().zip([&on_first, &on_captured]) {
        block.free_on(stream).unwrap();
    }
    let opened = capture.clone();
    first.interrupt(move || opened.begin(&on_captured).unwrap());
    pool.trim(0).unwrap();
    assert!(captured.events.lock().unwrap().is_empty());
}

fn a_block_is_never_short_when_limits_tighten(variant: Variant) {
    let bench = variant.on_device(SimConfig {
        max_allocation: Some(GIB),
        ..SimConfig::with_capacity(3 * GIB)
    });
    let (pool, provider) = (bench.pool(), bench.provider.clone());
    provider.set_relaxed_limits(true);
    let obstacle = Mutex::new(Some(pool.allocate(2 * GIB).unwrap()));
    bench.provider.set_pressure_hook(Some(Arc::new(move |_| {
        provider.set_relaxed_limits(false);
        obstacle.lock().unwrap().take().is_some()
    })));
    let block = pool.allocate(2 * GIB + 500 * MIB);
    bench.provider.set_pressure_hook(None);
    match block {
        Ok(block) => assert!(pool.usable_size(block.address()).unwrap() >= block.size()),
        Err(error) => assert_eq!(error.kind(), ErrorKind::TooLarge),
    }
}

#[test]
fn a_small_device_that_ignores_alignment_serves_small_blocks() {
    let bench = ARENA.on_device(SimConfig {
        max_allocation: Some(MIB),
        page_size: 4 * KIB,
        ignores_alignment: true,
        ..SimConfig::with_capacity(GIB)
    });
    let other: ProviderHandle = bench.device.handle(MemoryKind::Device).unwrap();
    let _offset = PoolHandle::proxy(&other).unwrap().allocate(1).unwrap();
    assert_eq!(bench.pool().allocate(100).unwrap().size(), 100);
}

#[test]
fn a_smallest_block_above_the_granularity_stays_aligned() {
    let bench = VIRTUAL.on(80 * GIB);
    let _offset = PoolHandle::proxy(&bench.provider).unwrap().allocate(1);
    let pool = bench.pool_with(|builder| builder.config("params.min_block=8M"));
    for size in [512 * MIB, 64 * MIB, KIB] {
        assert!(pool.allocate(size).unwrap().address().is_aligned(8 * MIB));
    }
}

fn a_later_graph_gets_no_block_that_other_work_still_uses(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, side) = (bench.pool(), bench.device.stream());
    let (capture, captured): (_, StreamHandle) = (pool.new_capture(), bench.device.stream());
    let allocate_captured = || {
        capture.begin(&captured).unwrap();
        let address = pool.allocate_on(MIB, 0, &captured).unwrap();
        capture.end();
        address
    };
    let output = allocate_captured();
    side.launch(&[(output, MIB)]).unwrap();
    unsafe { pool.free_on(output, &(side.clone() as StreamHandle)) }.unwrap();
    let other = allocate_captured();
    assert!(!bench.device.is_busy(other, MIB));

    pool.wait_for_pending().unwrap();
    assert_eq!(allocate_captured(), output);
    for address in [output, other] {
        unsafe { pool.free(address) }.unwrap();
    }
}

fn what_a_capture_keeps_is_not_promised_to_others(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool();
    let (capture, stream): (_, StreamHandle) = (pool.new_capture(), bench.device.stream());
    capture.begin(&stream).unwrap();
    unsafe { pool.free_on(pool.allocate_on(600 * MIB, 0, &stream).unwrap(), &stream) }.unwrap();
    capture.end();
    assert!(!pool.fits(600 * MIB) && !bench.provider.fits(600 * MIB));
    assert!(pool.allocate(600 * MIB).is_err());
    drop(capture);
    assert!(pool.fits(600 * MIB));
}

#[test]
fn a_block_that_passes_through_asks_few_of_many_pending_events() {
    const BLOCKS: u64 = 1000;
    let bench = PROXY.on(8 * GIB);
    let (pool, slow) = (bench.pool(), bench.device.busy(&[]).unwrap());
    for _ in 0..BLOCKS {
        let block = pool.allocate(3 * MIB).unwrap();
        block.free_after(slow.clone()).unwrap();
    }
    let queries = bench.device.counters().queries;
    assert!(queries < 100 * BLOCKS, "{queries}");
}

fn a_clock_that_panics_stops_only_decay(variant: Variant) {
    struct Broken;
    impl usmpool::Clock for Broken {
        fn now(&self) -> std::time::Duration {
            panic!("a user's bug")
        }
    }
    let bench = variant.on(GIB);
    let pool = bench.pool_with(|builder| builder.clock(Arc::new(Broken)));
    (0..100).for_each(|_| drop(pool.allocate(KIB).unwrap()));
    pool.decay();
    assert_eq!(pool.close().unwrap().blocks, 0);
}

#[test]
fn a_provider_ends_only_once_its_siblings_have_left_it() {
    let bench = ARENA.on(GIB);
    let visited = bench.device.handle(MemoryKind::Device).unwrap();
    let (sender, progress) = std::sync::mpsc::channel();
    visited.set_pressure_hook(Some(Arc::new(move |_| {
        sender.send("entered").unwrap();
        std::thread::sleep(std::time::Duration::from_millis(50));
        sender.send("left").is_ok()
    })));
    std::thread::scope(|scope| {
        scope.spawn(|| bench.provider.run_pressure_hook(1));
        assert_eq!(progress.recv(), Ok("entered"));
        drop(visited);
        assert_eq!(progress.try_recv(), Ok("left"));
    });
}

fn a_stream_finds_room_in_every_heap(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, stream): (_, StreamHandle) = (bench.pool(), bench.device.stream());
    let _small = pool.allocate(KIB).unwrap();
    pool.set_limit(Some(pool.stats().held));
    drop(pool.allocate(MIB).unwrap());
    unsafe { pool.free_on(pool.allocate_on(MIB, 0, &stream).unwrap(), &stream) }.unwrap();
}

#[test]
fn emptying_slabs_on_a_stream_never_makes_the_host_wait() {
    let bench = DISJOINT.on(80 * GIB);
    let (pool, device) = (bench.pool(), &bench.device);
    let stream: StreamHandle = device.prompt_stream();
    let blocks = Vec::from_iter((0..2000).map(|_| pool.allocate_on(16 * KIB, 0, &stream).unwrap()));
    for block in blocks {
        // SAFETY: the block is live and unused.
        unsafe { pool.free_on(block, &stream) }.unwrap();
    }
    assert_eq!(device.counters().frees, 0);
    pool.trim(0).unwrap();
    assert_eq!(pool.stats().held, 0);
}
