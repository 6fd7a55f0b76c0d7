//! A global allocator that fails on demand, for tests of a host that is out of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// Which of a thread's next allocations fail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Famine {
    /// How many succeed first.
    pub allowed: usize,
    /// How many then fail in a row.
    pub failing: usize,
}

thread_local! {
    static FAMINE: Cell<Famine> = const { Cell::new(Famine { allowed: 0, failing: 0 }) };
}

/// The system's allocator, under the control of [`starved`]. Make it the `#[global_allocator]`.
pub struct Starving;

// SAFETY: it forwards to the system's allocator, or reports a failure.
unsafe impl GlobalAlloc for Starving {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Famine { allowed, failing } = FAMINE.get();
        let fails = allowed == 0 && failing != 0;
        FAMINE.set(Famine {
            allowed: allowed.saturating_sub(1),
            failing: failing - usize::from(fails),
        });
        match fails {
            true => std::ptr::null_mut(),
            // SAFETY: the caller's promise.
            false => unsafe { System.alloc(layout) },
        }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

impl Famine {
    /// Runs `work` under it, and also says how many allocations failed.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> (T, usize) {
        let outer = FAMINE.replace(self);
        let result = work();
        (result, self.failing - FAMINE.replace(outer).failing)
    }
}

/// Runs `work` with every allocation of this thread failing.
pub fn starved<T>(work: impl FnOnce() -> T) -> T {
    starved_after(0, work)
}

/// Runs `work` with every allocation of this thread failing but the first `allowed`.
pub fn starved_after<T>(allowed: usize, work: impl FnOnce() -> T) -> T {
    let failing = usize::MAX;
    Famine { allowed, failing }.run(work).0
}

/// Runs `work` with no allocation failing, inside [`starved`] too.
pub fn fed<T>(work: impl FnOnce() -> T) -> T {
    Famine::default().run(work).0
}
