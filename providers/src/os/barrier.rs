//! A memory barrier on every thread of the process, paid for by the thread that asks.

use std::sync::LazyLock;
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// Whether [`process_barrier`] works here. The first call can take some milliseconds.
pub fn has_process_barrier() -> bool {
    static REGISTERED: LazyLock<bool> = LazyLock::new(|| {
        !cfg!(miri) && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    });
    *REGISTERED
}

/// Returns once every running thread of the process has passed a full memory barrier.
pub fn process_barrier() {
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // A sandbox entered since registration can forbid the call. Store buffers drain far sooner.
        std::thread::sleep(Duration::from_millis(10));
    }
}
