//! A block that was handed out while pending keeps that wait, however it is freed.

use usmpool::{Address, PoolHandle};

use super::{OWNER_ONLY, Queue};
use crate::support::{Bench, GIB, KIB, MIB, Variant, on};

on!(every_pool:
    an_unused_block_keeps_the_wait_of_its_own_stream,
    an_unused_block_keeps_the_wait_that_it_was_borrowed_with,
    a_stream_that_replaces_the_borrower_does_not_stand_for_it,
    retired_streams_that_used_a_block_do_not_pile_up,
);

/// Each way to free a block without ordering it behind the stream that it was allocated on.
const FREES: [fn(&Bench, &PoolHandle, Address); 4] = [
    |_, pool, address| unsafe { pool.free(address) }.unwrap(),
    |_, _, address| unsafe { usmpool::free(address) }.unwrap(),
    |bench, pool, address| {
        unsafe { pool.free_after(address, bench.device.stream().event()) }.unwrap()
    },
    |bench, pool, address| _ = Queue::new(bench, pool).free(address),
];

fn assert_waits_and_then_returns(bench: &Bench, pool: &PoolHandle, size: u64) {
    pool.trim(0).unwrap();
    let others = super::blocks(pool, 3, size);
    assert!(
        others
            .iter()
            .all(|it| !bench.device.is_busy(it.address(), size))
    );
    drop(others);
    bench.device.finish();
    pool.trim(0).unwrap();
    assert_eq!(pool.stats().held, 0);
}

fn an_unused_block_keeps_the_wait_of_its_own_stream(variant: Variant) {
    // Enough rounds for a small block to take the fast path.
    for (size, rounds) in [(KIB, 1), (KIB, 1500), (MIB, 1), (64 * MIB, 1)] {
        for (free, config) in FREES
            .iter()
            .flat_map(|free| [(free, Default::default()), (free, OWNER_ONLY)])
        {
            let bench = variant.on(GIB).with_immediate_frees();
            let pool = bench.pool();
            let queue = Queue::with(&bench, &pool, config);
            (1..rounds).for_each(|_| _ = queue.free(queue.allocate(size)));
            let first = queue.leave_pending(1, size)[0];
            assert_eq!(queue.allocate(size), first);
            free(&bench, &pool, first);
            assert_waits_and_then_returns(&bench, &pool, size);
        }
    }
}

fn an_unused_block_keeps_the_wait_that_it_was_borrowed_with(variant: Variant) {
    for (free, through_events) in FREES.iter().flat_map(|free| [(free, false), (free, true)]) {
        let bench = variant.on(GIB).with_immediate_frees();
        let pool = bench.pool();
        let [lender, borrower] = [(); 2].map(|()| Queue::new(&bench, &pool));
        lender.leave_pending(2, 32 * MIB);
        let address = match through_events {
            true => pool.allocate_with_events(32 * MIB, 0).unwrap().0,
            false => borrower.allocate(32 * MIB),
        };
        assert!(bench.device.is_busy(address, 32 * MIB));
        free(&bench, &pool, address);
        assert_waits_and_then_returns(&bench, &pool, 32 * MIB);
    }
}

fn a_stream_that_replaces_the_borrower_does_not_stand_for_it(variant: Variant) {
    let bench = variant.on(GIB).with_immediate_frees();
    let pool = bench.pool();
    let [lender, borrower, newcomer] = [(); 3].map(|()| Queue::new(&bench, &pool));
    lender.leave_pending(2, 32 * MIB);
    let address = borrower.allocate(32 * MIB);
    assert!(bench.device.is_busy(address, 32 * MIB));
    pool.retire_stream(&borrower.handle).unwrap();
    newcomer.free(address);
    // The device reports a race if this is the same block, and the stream was not made to wait.
    newcomer.free(newcomer.written(32 * MIB));
    assert_waits_and_then_returns(&bench, &pool, 32 * MIB);
}

fn retired_streams_that_used_a_block_do_not_pile_up(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool();
    let weights = pool.allocate(MIB).unwrap();
    for request in 0..2 * usmpool::MAX_STREAMS + 200 {
        let queue = Queue::new(&bench, &pool);
        pool.record_use(weights.address(), &queue.handle).unwrap();
        // The later ones are dropped with no notice.
        if request < usmpool::MAX_STREAMS + 100 {
            pool.retire_stream(&queue.handle).unwrap();
        }
    }
    let last = Queue::new(&bench, &pool);
    pool.record_use(weights.address(), &last.handle).unwrap();
    last.sim.launch(&[(weights.address(), MIB)]).unwrap();
    pool.retire_stream(&last.handle).unwrap();
    drop(weights);
    assert_eq!(pool.stats().pending, MIB);
}
