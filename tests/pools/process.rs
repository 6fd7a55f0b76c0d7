//! Life inside someone else's process: calls that come as a thread or the process ends.

use std::cell::RefCell;
use std::sync::Mutex;

use usmpool::{Block, PoolHandle, PoolKind, discovery};
use usmpool_rig::starved;

use crate::support::{GIB, KIB, MIB, PRESENT, Variant, alone, assert_mentions, on};

on!(every_pool: thread_local_destructors_may_call);

pub fn pools_on(provider: &str) -> [PoolHandle; 3] {
    let provider = discovery::open(provider).unwrap();
    PoolKind::ALL.map(|kind| PoolHandle::builder(&provider).kind(kind).unwrap())
}

/// Enough calls for the thread to settle into every fast path.
pub fn warm_up(pool: &PoolHandle) -> [Block; 3] {
    let rounds = if pool.kind() == "proxy" { 1 } else { 3000 };
    (0..rounds).for_each(|_| drop(pool.allocate(KIB).unwrap()));
    [KIB, 100 * KIB, 5 * MIB].map(|size| pool.allocate(size).unwrap())
}

fn thread_local_destructors_may_call(variant: Variant) {
    struct Late(PoolHandle, Vec<Block>);
    impl Drop for Late {
        fn drop(&mut self) {
            self.1.clear();
            drop(warm_up(&self.0));
            self.0.trim(0).unwrap();
        }
    }
    thread_local! {
        static BEFORE_OURS: RefCell<Option<Late>> = const { RefCell::new(None) };
        static AFTER_OURS: RefCell<Option<Late>> = const { RefCell::new(None) };
    }
    let bench = variant.on(GIB);
    let pool = bench.pool();
    let late = || Some(Late(pool.clone(), warm_up(&pool).into()));
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            BEFORE_OURS.take();
            AFTER_OURS.set(late());
            BEFORE_OURS.set(late());
        });
        thread.join().unwrap();
    });
    assert_eq!((pool.stats().live_blocks, pool.stats().held), (0, 0));
}

#[test]
fn a_thread_that_ends_calls_no_driver() {
    let pools = pools_on("sim");
    let work = || {
        pools.iter().for_each(|pool| drop(warm_up(pool)));
        pools[0].provider().stats().driver_calls
    };
    let calls = std::thread::scope(|scope| scope.spawn(work).join().unwrap());
    assert_eq!(pools[0].provider().stats().driver_calls, calls);
}

/// The handler is registered before any driver loads, so it runs after the drivers' own.
#[test]
fn blocks_and_pools_may_go_in_atexit_after_the_driver_has_shut_down() {
    static KEPT: Mutex<Vec<Block>> = Mutex::new(Vec::new());
    extern "C" fn at_exit() {
        KEPT.lock().unwrap().clear();
        drop(pools_on("host").each_ref().map(warm_up));
        println!("freed at exit");
    }
    let output = alone(|| {
        assert_eq!(unsafe { libc::atexit(at_exit) }, 0);
        for pool in PRESENT.iter().flat_map(|name| pools_on(name)) {
            KEPT.lock().unwrap().extend(warm_up(&pool));
        }
    });
    output.inspect(|output| assert_mentions(output, &["freed at exit"]));
}

#[test]
fn a_new_thread_needs_no_host_memory_for_blocks_that_the_pool_has() {
    alone(|| {
        let [pool, ..] = pools_on("host");
        let kept = pool.allocate(KIB).unwrap();
        let churn = || (0..3000).all(|_| pool.allocate(KIB).is_ok());
        let thread = std::thread::scope(|scope| scope.spawn(|| starved(churn)).join());
        assert!(thread.unwrap());
        drop(kept);
    });
}
