//! The process's id, without a system call for each event.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use usmpool_providers::os;

static ID: AtomicU32 = AtomicU32::new(0);
/// Other libraries' fork handlers may call a pool in the child before ours has run.
static FORKS_UNDER_WAY: AtomicU32 = AtomicU32::new(0);

/// Keeps [`id`] right from now on.
pub(super) fn follow_forks() {
    extern "C" fn before() {
        FORKS_UNDER_WAY.fetch_add(1, SeqCst);
    }
    extern "C" fn after() {
        ID.store(os::process_id(), SeqCst);
        FORKS_UNDER_WAY.fetch_sub(1, SeqCst);
    }
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        os::around_fork(before, after);
        ID.store(os::process_id(), SeqCst);
    });
}

pub(super) fn id() -> u32 {
    match FORKS_UNDER_WAY.load(SeqCst) {
        0 => ID.load(SeqCst),
        _ => os::process_id(),
    }
}
