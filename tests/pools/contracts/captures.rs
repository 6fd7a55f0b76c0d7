//! Who may take a block that a graph has freed.

use usmpool::{Capture, FreePolicy, PoolHandle};

use super::{OUT_OF_ORDER, OWNER_ONLY, Queue};
use crate::support::{Bench, GIB, KIB, MIB, PROXY, Variant, on};

on!(every_pool:
    within_a_graph_only_the_freeing_stream_reuses_a_block,
    a_block_that_other_work_of_the_graph_may_use_waits_for_the_next_graph,
    a_block_from_outside_is_never_reused_by_a_graph,
    a_spare_serves_only_a_request_that_fits_it,
    other_streams_never_borrow_from_a_capture,
    a_live_block_belongs_to_its_capture_until_that_is_dropped,
    a_block_freed_between_graphs_serves_the_next_unless_it_waits_for_an_event,
    a_stream_outside_the_capture_goes_on_as_before,
    a_block_of_two_captures_stays_until_both_are_dropped,
    a_dropped_capture_waits_for_the_work_between_its_graphs,
    an_output_that_is_freed_where_only_the_owner_records_can_be_waited_for,
);
on!(arenas: large_blocks_of_a_graph_split_and_merge);

const SIZES: [u64; 2] = [KIB, 2 * MIB];

/// A capture that is open for two streams.
fn open(bench: &Bench) -> (PoolHandle, Capture, [Queue; 2]) {
    let pool = bench.pool();
    let (capture, queues) = (
        pool.new_capture(),
        [(); 2].map(|()| Queue::new(bench, &pool)),
    );
    queues
        .iter()
        .for_each(|it| capture.begin(&it.handle).unwrap());
    (pool, capture, queues)
}

fn within_a_graph_only_the_freeing_stream_reuses_a_block(variant: Variant) {
    for (size, freer) in SIZES.into_iter().flat_map(|size| [(size, 0), (size, 1)]) {
        let bench = variant.on(GIB);
        let (pool, capture, queues) = open(&bench);
        let (own, other) = (&queues[freer], &queues[1 - freer]);
        let address = own.allocate(size);
        pool.record_use(address, &own.handle).unwrap();
        own.free(address);
        assert_eq!(pool.stats().pending, size);
        assert_ne!(other.free(other.allocate(size)), address);
        assert_eq!(own.free(own.allocate(size)), address);
        drop(capture);
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held, 0);
        assert!(!own.is_kept_by_the_pool());
    }
}

fn a_block_that_other_work_of_the_graph_may_use_waits_for_the_next_graph(variant: Variant) {
    for (size, shared) in SIZES
        .into_iter()
        .flat_map(|size| [(size, true), (size, false)])
    {
        let bench = variant.on(GIB);
        let (pool, capture, [first, second]) = open(&bench);
        let own = match shared {
            true => first,
            false => Queue::with(&bench, &pool, OUT_OF_ORDER),
        };
        capture.begin(&own.handle).unwrap();
        let address = own.allocate(size);
        if shared {
            pool.record_use(address, &second.handle).unwrap();
        }
        own.free(address);
        assert!(own.allocate(size) != address && second.allocate(size) != address);
        capture.end();
        capture.begin(&second.handle).unwrap();
        assert_eq!(second.allocate(size), address);
    }
}

fn a_block_from_outside_is_never_reused_by_a_graph(variant: Variant) {
    for size in SIZES {
        let bench = variant.on(GIB);
        let (pool, capture, [queue, _]) = open(&bench);
        let input = queue.free(pool.allocate_raw(size, 0).unwrap());
        for _ in 0..2 {
            assert_ne!(queue.allocate(size), input);
            capture.end();
            assert_ne!(pool.allocate_raw(size, 0).unwrap(), input);
            capture.begin(&queue.handle).unwrap();
        }
    }
}

fn a_spare_serves_only_a_request_that_fits_it(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, _capture, [_, queue]) = open(&bench);
    let pair = [(); 2].map(|()| queue.allocate(8 * KIB));
    let spare = queue.free(
        pair.into_iter()
            .min_by_key(|it| it.get().trailing_zeros())
            .unwrap(),
    );
    let stricter = 2 << spare.get().trailing_zeros();
    for (size, align) in [(9 * KIB, 0), (3 * KIB, 0), (8 * KIB, stricter)] {
        assert_ne!(pool.allocate_on(size, align, &queue.handle).unwrap(), spare);
    }
    assert_eq!(queue.allocate(4 * KIB), spare);
}

fn large_blocks_of_a_graph_split_and_merge(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, _capture, [queue, _]) = open(&bench);
    for (count, size) in [(1, 64), (8, 8), (2, 32), (1, 64)] {
        for address in Vec::from_iter((0..count).map(|_| queue.allocate(size * MIB))) {
            queue.free(address);
        }
        assert_eq!(
            (pool.stats().held, pool.stats().pending),
            (64 * MIB, 64 * MIB)
        );
    }
}

fn other_streams_never_borrow_from_a_capture(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, capture, [queue, other]) = open(&bench);
    let kept = [(); 4]
        .map(|()| queue.allocate(2 * MIB))
        .map(|it| queue.free(it));
    capture.end();
    bench.device.busy(&kept.map(|it| (it, 2 * MIB))).unwrap();
    pool.set_limit(Some(8 * MIB));
    assert!(!pool.fits(2 * MIB));
    assert!(
        pool.allocate_on(2 * MIB, 0, &other.handle)
            .unwrap_err()
            .is_out_of_memory()
    );
    pool.set_limit(None);
    other.leave_pending(1, 2 * MIB);
    assert_eq!(pool.stats().pending, 10 * MIB);
    bench.device.finish();
}

fn a_live_block_belongs_to_its_capture_until_that_is_dropped(variant: Variant) {
    let bench = variant.on(GIB);
    // A blocking free in a trim would finish the work that the last blocks wait for.
    bench
        .provider
        .set_free_policy(FreePolicy::Immediate)
        .unwrap();
    let (pool, capture, [queue, user]) = open(&bench);
    let [early, late, used] = [(); 3].map(|()| queue.allocate(MIB));
    capture.end();
    let second = pool.new_capture();
    second.begin(&queue.handle).unwrap();
    let of_second = queue.allocate(MIB);
    second.end();
    let pending_after = |address| {
        unsafe { pool.free(address) }.unwrap();
        pool.trim(0).unwrap();
        pool.stats().pending / MIB
    };
    assert_eq!(pending_after(early), 1);
    user.sim.launch(&[(used, MIB)]).unwrap();
    pool.record_use(used, &user.handle).unwrap();
    drop(capture);
    assert_eq!([late, used, of_second].map(pending_after), [0, 1, 2]);
}

fn a_stream_outside_the_capture_goes_on_as_before(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, capture, _) = open(&bench);
    let [lazy, eager] = [Default::default(), OWNER_ONLY].map(|it| Queue::with(&bench, &pool, it));
    for (queue, records) in [(&lazy, 0), (&eager, 1)] {
        queue.leave_pending(1, MIB);
        assert_eq!(bench.device.counters().records, records);
    }
    capture.end();
    bench.device.finish();
    pool.trim(0).unwrap();
    assert_eq!(pool.stats().held, 0);
}

fn a_block_freed_between_graphs_serves_the_next_unless_it_waits_for_an_event(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, capture, [queue, _]) = open(&bench);
    let [plain, busy] = [(); 2].map(|()| queue.allocate(MIB));
    capture.end();
    let event = bench.device.busy(&[(busy, MIB)]).unwrap();
    unsafe { pool.free_after(busy, event).and(pool.free(plain)) }.unwrap();
    capture.begin(&queue.handle).unwrap();
    assert_eq!(queue.allocate(MIB), plain);
    assert_ne!(queue.allocate(MIB), busy);
}

#[test]
fn the_end_of_a_capture_is_the_last_chance_for_an_event_on_a_stream_that_only_its_owner_may_use() {
    let bench = PROXY.on(GIB);
    let pool = bench.pool();
    let (capture, queue) = (pool.new_capture(), Queue::with(&bench, &pool, OWNER_ONLY));
    capture.begin(&queue.handle).unwrap();
    queue.free(queue.allocate(MIB));
    assert_eq!(bench.device.counters().records, 0);
    capture.end();
    assert_eq!(bench.device.counters().records, 1);
    drop(capture);
    assert_eq!(pool.stats().held, 0);
}

#[test]
fn dropped_captures_do_not_count_against_the_limit_on_streams() {
    let bench = PROXY.on(GIB);
    let queue = Queue::new(&bench, &bench.pool());
    for _ in 0..=usmpool::MAX_STREAMS {
        assert!(queue.pool.new_capture().begin(&queue.handle).is_ok());
    }
}

fn a_block_of_two_captures_stays_until_both_are_dropped(variant: Variant) {
    for (size, first_to_go) in SIZES.into_iter().flat_map(|size| [(size, 0), (size, 1)]) {
        let bench = variant.on(GIB);
        let (pool, writer, [queue, _]) = open(&bench);
        let output = queue.allocate(size);
        writer.end();
        let reader = pool.new_capture();
        reader.begin(&queue.handle).unwrap();
        queue.free(output);
        reader.end();

        let mut captures = vec![writer, reader];
        captures.remove(first_to_go);
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().pending, size);
        assert!(bench.device.is_backed(output, size));
        captures.clear();
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held, 0);
    }
}

fn a_dropped_capture_waits_for_the_work_between_its_graphs(variant: Variant) {
    for size in SIZES {
        let bench = variant.on(GIB).with_immediate_frees();
        let (pool, capture, [queue, _]) = open(&bench);
        let output = queue.allocate(size);
        capture.end();
        queue.sim.launch(&[(output, size)]).unwrap();
        capture.begin(&queue.handle).unwrap();
        queue.free(output);
        drop(capture);
        pool.trim(0).unwrap();
        assert!(bench.device.is_backed(output, size));
        pool.wait_for_pending().unwrap();
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held, 0);
    }
}

fn an_output_that_is_freed_where_only_the_owner_records_can_be_waited_for(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, capture, [queue, _]) = open(&bench);
    let output = queue.allocate(MIB);
    capture.end();
    let reader = Queue::with(&bench, &pool, OWNER_ONLY);
    reader.sim.launch(&[(output, MIB)]).unwrap();
    reader.free(output);
    drop(capture);
    pool.wait_for_pending().unwrap();
    assert!(!bench.device.is_busy(output, MIB));
    assert_eq!(pool.stats().pending, 0);
}
