//! Failures of the host's own allocator. The simulated device stands for a driver, so it is spared them.

use std::any::Any;
use std::sync::Arc;

use usmpool::sim::{SimEvent, SimProvider, SimStream};
use usmpool::{
    Address, Chunk, Event, EventHandle, FreePolicy, MemoryKind, PoolHandle, Provider, ProviderInfo,
    Result, Stream, StreamHandle, StreamInfo, VirtualMemory,
};
use usmpool_rig::{Famine, Starving, fed};

use super::Model;

#[global_allocator]
static ALLOCATOR: Starving = Starving;

/// The next calls to the pool in which the host's allocator fails.
#[derive(Clone, Copy, Debug, Default)]
pub struct Starvation {
    pub calls: u8,
    pub famine: Famine,
}

impl Model {
    /// Calls the pool, with the host's allocator failing if an earlier step asked for that.
    pub(super) fn call<T>(&self, call: impl FnOnce(&PoolHandle) -> T) -> T {
        let Starvation { calls, famine } = self.starvation.get();
        if calls == 0 {
            return call(&self.pool);
        }
        // Each call fails at another of its allocations.
        let allowed = (famine.allowed + 1) % 6;
        self.starvation.set(Starvation {
            calls: calls - 1,
            famine: Famine { allowed, ..famine },
        });
        let (outcome, failures) = famine.run(|| call(&self.pool));
        self.host_failures.update(|count| count + failures as u64);
        outcome
    }
}

/// Calls a part of the simulated device with a host allocator that works.
pub struct Fed<T>(pub T);

macro_rules! forward {
    ($to:ident: $($($word:ident)+ ($($argument:ident: $type:ty),*) -> $output:ty;)+) => {
        $(forward!(@ $to $($word)+ ($($argument: $type),*) -> $output);)+
    };
    (@ $to:ident fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty) => {
        fn $name(&self, $($argument: $type),*) -> $output {
            fed(|| $to::$name(self.inner(), $($argument),*))
        }
    };
    (@ $to:ident unsafe fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty) => {
        unsafe fn $name(&self, $($argument: $type),*) -> $output {
            fed(|| unsafe { $to::$name(self.inner(), $($argument),*) })
        }
    };
}

impl Fed<SimProvider> {
    fn inner(&self) -> &SimProvider {
        &self.0
    }
}

impl<T: ?Sized> Fed<Arc<T>> {
    fn inner(&self) -> &T {
        &self.0
    }
}

unsafe impl Provider for Fed<SimProvider> {
    forward! { Provider:
        fn info() -> &ProviderInfo;
        fn allocate(size: u64, align: u64) -> Result<Address>;
        unsafe fn free(address: Address, size: u64, policy: FreePolicy) -> Result<()>;
        fn supports(policy: FreePolicy) -> bool;
        fn deferred_bytes(wait: bool) -> u64;
        fn free_memory() -> Option<u64>;
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.0.virtual_memory().and(Some(self))
    }

    fn host_memory(&self) -> Result<Box<dyn Provider>> {
        Ok(Box::new(Fed(self.0.device().provider(MemoryKind::Host))))
    }
}

unsafe impl VirtualMemory for Fed<SimProvider> {
    forward! { VirtualMemory:
        fn granularity() -> u64;
        fn maps_twice() -> bool;
        fn reserve(size: u64) -> Result<Address>;
        unsafe fn unreserve(address: Address, size: u64) -> Result<()>;
        fn create(size: u64) -> Result<Chunk>;
        unsafe fn destroy(chunk: Chunk, size: u64) -> Result<()>;
        unsafe fn map(address: Address, size: u64, chunk: Chunk) -> Result<()>;
        unsafe fn unmap(address: Address, size: u64) -> Result<()>;
        fn wait_idle() -> Result<()>;
        fn has_host_chunks() -> bool;
        fn create_on_host(size: u64) -> Result<Chunk>;
        unsafe fn start_copy(to: Address, from: Address, size: u64) -> Result<()>;
        fn finish_copies() -> Result<()>;
    }
}

impl Stream for Fed<Arc<SimStream>> {
    forward! { Stream:
        fn info() -> StreamInfo;
    }

    fn record(&self) -> Result<EventHandle> {
        fed(|| Ok(fed_event(self.0.record()?)))
    }

    fn wait_for(&self, event: &EventHandle) -> Result<bool> {
        fed(|| self.0.wait_for(unfed(event)))
    }
}

impl Event for Fed<EventHandle> {
    forward! { Event:
        fn is_complete() -> Result<bool>;
        fn wait() -> Result<()>;
    }
}

pub fn fed_event(event: EventHandle) -> EventHandle {
    Arc::new(Fed(event))
}

pub fn sim_event(fed: &EventHandle) -> &SimEvent {
    (&**unfed(fed) as &dyn Any).downcast_ref().unwrap()
}

fn unfed(event: &EventHandle) -> &EventHandle {
    let fed: &Fed<EventHandle> = (&**event as &dyn Any).downcast_ref().unwrap();
    &fed.0
}

pub fn fed_stream(stream: &Arc<SimStream>) -> StreamHandle {
    Arc::new(Fed(stream.clone()))
}
