//! Before a refusal, the least disturbing step that is enough.

use usmpool::sim::SimCall;
use usmpool::{Effort, ErrorKind, Shortage};

use super::{Queue, blocks, churn};
use crate::support::{DISJOINT, GIB, MIB, Variant, on};

on!(every_pool:
    a_sibling_gives_idle_memory_before_anyone_waits_and_only_what_is_short,
    a_pool_at_its_own_limit_leaves_its_siblings_alone,
    a_pool_waits_for_its_own_work_before_a_siblings,
    the_budget_makes_a_pool_wait_only_if_its_idle_memory_is_not_enough,
    a_driver_error_during_recovery_is_reported_as_it_is,
    a_request_for_exactly_the_limit_is_worth_recovering_for,
);

fn a_sibling_gives_idle_memory_before_anyone_waits_and_only_what_is_short(variant: Variant) {
    let bench = variant.on(GIB);
    bench.provider.set_limit(Some(64 * MIB));
    let sibling = usmpool::PoolHandle::builder(&bench.provider).config("params.capacity=99");
    let (pool, sibling) = (bench.pool(), sibling.kind(DISJOINT.0).unwrap());
    Queue::new(&bench, &pool).leave_pending(1, 8 * MIB);
    churn(&sibling, 24, 2 * MIB);
    let _block = pool.allocate(16 * MIB).unwrap();
    assert_eq!(
        (sibling.stats().held, pool.stats().recoveries),
        (40 * MIB, 1)
    );
    assert_eq!(bench.device.counters().host_waits, 0);
}

fn a_pool_at_its_own_limit_leaves_its_siblings_alone(variant: Variant) {
    let bench = variant.on(GIB);
    let (pool, sibling) = (bench.pool_with(|it| it.limit(8 * MIB)), bench.pool());
    churn(&sibling, 2, 2 * MIB);
    let (held, _live) = (sibling.stats().held, blocks(&pool, 3, 2 * MIB));
    let error = pool.allocate(4 * MIB).unwrap_err();
    assert_eq!(
        (error.kind(), error.shortage().unwrap().cause),
        (ErrorKind::OverLimit, Shortage::Limit)
    );
    assert_eq!((sibling.stats().held, pool.stats().recoveries), (held, 0));
}

fn a_pool_waits_for_its_own_work_before_a_siblings(variant: Variant) {
    let bench = variant.on(GIB);
    bench.provider.set_limit(Some(16 * MIB));
    let [ours, theirs] = [(); 2].map(|()| Queue::new(&bench, &bench.pool()));
    ours.leave_pending(1, 8 * MIB);
    theirs.leave_pending(1, 8 * MIB);
    let finished = || [&ours, &theirs].map(|it| it.sim.event().is_finished());
    let _first = ours.pool.allocate(8 * MIB).unwrap();
    assert_eq!(finished(), [true, false]);
    let _second = ours.pool.allocate(8 * MIB).unwrap();
    assert_eq!((finished(), ours.pool.stats().recoveries), ([true; 2], 2));
}

fn the_budget_makes_a_pool_wait_only_if_its_idle_memory_is_not_enough(variant: Variant) {
    let bench = variant.on(GIB).with_immediate_frees();
    let pool = bench.pool();
    churn(&pool, 1, 2 * MIB);
    pool.trim(0).unwrap();
    let [idle, busy] = [(); 2].map(|()| Queue::new(&bench, &pool));
    let (finished, running) = (idle.written(2 * MIB), busy.written(2 * MIB));
    let _ = (idle.free(finished), busy.free(running));
    idle.sim.finish();
    for (effort, released, waits) in [
        (Effort::Wait, 2, 0),
        (Effort::Idle, 0, 0),
        (Effort::Wait, 2, 1),
    ] {
        assert_eq!(bench.provider.release(2 * MIB, effort), released * MIB);
        assert_eq!(bench.device.counters().host_waits, waits);
    }
}

fn a_driver_error_during_recovery_is_reported_as_it_is(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool_with(|builder| builder.limit(8 * MIB));
    Queue::new(&bench, &pool).leave_pending(1, 6 * MIB);
    for call in [SimCall::Allocate, SimCall::Create] {
        bench.device.fail_next(call, u64::MAX, ErrorKind::Driver);
    }
    let error = pool.allocate(8 * MIB).unwrap_err();
    assert_eq!((error.kind(), error.shortage()), (ErrorKind::Driver, None));
}

fn a_request_for_exactly_the_limit_is_worth_recovering_for(variant: Variant) {
    let bench = variant.on(GIB);
    let pool = bench.pool_with(|builder| builder.limit(8 * MIB));
    let queue = Queue::new(&bench, &pool);
    queue.leave_pending(1, 6 * MIB);
    assert!(pool.allocate(8 * MIB + 1).is_err() && !queue.sim.event().is_finished());
    pool.allocate(8 * MIB).unwrap();
}
