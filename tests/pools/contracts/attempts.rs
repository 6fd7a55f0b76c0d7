//! The calls that decline whatever would reach the driver.

use usmpool::Address;

use super::{OUT_OF_ORDER, OWNER_ONLY, Queue};
use crate::support::{Bench, GIB, KIB, MIB, Variant, on};

on!(every_pool:
    attempts_never_call_the_driver,
    a_free_that_needs_an_event_or_a_capture_is_declined,
);
on!(arenas: attempts_reuse_what_the_stream_has_freed);

fn try_allocate(bench: &Bench, queue: &Queue, size: u64) -> Option<Address> {
    let before = bench.device.counters();
    let address = queue.pool.try_allocate_on(size, 0, &queue.handle).unwrap();
    assert_eq!(bench.device.counters(), before);
    address
}

fn try_free(bench: &Bench, queue: &Queue, address: Address) -> bool {
    let before = bench.device.counters();
    let freed = unsafe { queue.pool.try_free_on(address, &queue.handle) }.unwrap();
    assert_eq!(bench.device.counters(), before);
    freed
}

fn attempts_never_call_the_driver(variant: Variant) {
    let bench = variant.on(GIB);
    let queue = Queue::new(&bench, &bench.pool());
    for size in [16 * KIB, MIB, 16 * KIB, MIB] {
        let allocate = |_| {
            let address =
                try_allocate(&bench, &queue, size).unwrap_or_else(|| queue.allocate(size));
            queue.sim.launch(&[(address, size)]).unwrap();
            address
        };
        for address in Vec::from_iter((0..300).map(allocate)) {
            if !try_free(&bench, &queue, address) {
                queue.free(address);
            }
        }
        assert_eq!(queue.pool.stats().in_use, 0);
    }
    assert_ne!(bench.device.counters().records, 0, "some frees declined");
}

fn a_free_that_needs_an_event_or_a_capture_is_declined(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool();
    for config in [OUT_OF_ORDER, OWNER_ONLY] {
        let queue = Queue::with(&bench, &pool, config);
        let address = queue.written(MIB);
        assert!(!try_free(&bench, &queue, address));
        queue.free(address);
    }
    let (queue, capture) = (Queue::new(&bench, &pool), pool.new_capture());
    let address = queue.allocate(MIB);
    queue.free(queue.allocate(MIB));
    capture.begin(&queue.handle).unwrap();
    assert_eq!(try_allocate(&bench, &queue, MIB), None);
    assert!(!try_free(&bench, &queue, address));
    queue.free(address);
}

fn attempts_reuse_what_the_stream_has_freed(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool();
    let [own, other] = [(); 2].map(|()| Queue::new(&bench, &pool));
    for size in [KIB, 64 * MIB] {
        let address = own.written(size);
        assert!(try_free(&bench, &own, address));
        assert_eq!(try_allocate(&bench, &other, size), None);
        assert_eq!(try_allocate(&bench, &own, size), Some(address));
        own.free(address);
    }
}
