//! What the tests need of a device, so that one test runs on CUDA and on OpenCL.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use usmpool::{Address, FreePolicy, ProviderHandle, StreamHandle};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

pub trait Gpu: Sync {
    /// A new provider of memory that kernels can use.
    fn provider(&self) -> ProviderHandle;
    fn queue(&self) -> Box<dyn Queue>;
}

/// A stream that runs the test kernels. Sizes are multiples of four bytes.
pub trait Queue: Send {
    fn stream(&self) -> StreamHandle;
    /// Queues a kernel that writes `seed + index` to each word.
    fn fill(&self, address: Address, size: u64, seed: u32);
    /// Queues a kernel that looks for that pattern.
    fn check(&self, address: Address, size: u64, seed: u32);
    /// Waits for the queue, and says whether every check since the last call found its pattern.
    fn all_intact(&self) -> bool;
    /// Holds back all later work until the gate is dropped.
    fn gate(&self) -> Gate;

    fn holds(&self, address: Address, size: u64, seed: u32) -> bool {
        self.check(address, size, seed);
        self.all_intact()
    }

    fn finish(&self) {
        assert!(self.all_intact());
    }
}

/// Opens when dropped, so that a failed test leaves no work stuck.
pub struct Gate(Option<Box<dyn FnOnce() + Send>>);

impl Gate {
    pub fn new(open: impl FnOnce() + Send + 'static) -> Self {
        Self(Some(Box::new(open)))
    }

    /// Asserts that the work in `queue` finishes only once the gate has opened.
    pub fn holds_up(self, queue: &dyn Queue) {
        let so_far = queue.stream().record().unwrap();
        self.blocks(|| so_far.wait().unwrap());
    }

    /// Runs `call` on another thread, and asserts that it returns only once the gate has opened.
    pub fn blocks<T: Send>(self, call: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let call = scope.spawn(call);
            thread::sleep(Duration::from_millis(100));
            let returned_early = call.is_finished();
            drop(self);
            assert!(!returned_early, "the call did not wait for the device");
            call.join().unwrap()
        })
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.take().unwrap()();
    }
}

/// One test at a time: a gate would stall another test's frees, and some tests fill the device.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A deferred free must return while the device is held up, and stay charged until it is not.
pub fn check_deferred_free(provider: &ProviderHandle, queue: &dyn Queue) {
    provider.set_free_policy(FreePolicy::Deferred).unwrap();
    provider.set_limit(Some(3 * MIB));
    let address = provider.allocate(2 * MIB, 0).unwrap();
    let gate = queue.gate();
    queue.fill(address, 2 * MIB, 1);
    queue.check(address, 2 * MIB, 1);
    // SAFETY: allocated above.
    unsafe { provider.free(address, 2 * MIB) }.unwrap();
    assert_eq!(provider.stats().deferred, 2 * MIB);
    assert!(provider.try_allocate(2 * MIB, 0).is_err());
    let again = gate.blocks(|| provider.allocate(2 * MIB, 0).unwrap());
    assert_eq!(provider.stats().deferred, 0);
    queue.finish();
    // SAFETY: allocated above.
    unsafe { provider.free(again, 2 * MIB) }.unwrap();
}

/// An event must stay open behind held work, and hold up another queue without holding the host.
pub fn check_ordering(provider: &ProviderHandle, writer: &dyn Queue, reader: &dyn Queue) {
    let address = provider.allocate(MIB, 0).unwrap();
    // More than once, so that events are recycled.
    for seed in 0..3 {
        let gate = writer.gate();
        writer.fill(address, MIB, seed);
        let written = writer.stream().record().unwrap();
        assert!(reader.stream().wait_for(&written).unwrap());
        reader.check(address, MIB, seed);
        let read = reader.stream().record().unwrap();
        assert!(!written.is_complete().unwrap() && !read.is_complete().unwrap());
        gate.blocks(|| read.wait().unwrap());
        assert!(written.is_complete().unwrap() && read.is_complete().unwrap());
        reader.finish();
    }
    // SAFETY: allocated above.
    unsafe { provider.free(address, MIB) }.unwrap();
}
