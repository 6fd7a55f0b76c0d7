//! A provider of one's own: an accelerator with 64 MiB, played by Rust's allocator.
//!
//! Three methods are enough. Pools, the budget, statistics and ctl come with the handle.
//!
//! ```sh
//! cargo run --example custom_provider
//! ```

use std::alloc::{self, Layout};

use usmpool::{
    Address, Device, DeviceKey, Error, ErrorKind, FreePolicy, MemoryKind, PoolHandle, Provider,
    ProviderHandle, ProviderInfo, Result,
};

const MIB: u64 = 1 << 20;
const PAGE: u64 = 4096;

struct Accelerator {
    info: ProviderInfo,
}

impl Accelerator {
    fn new(capacity: u64) -> Self {
        let mut info = ProviderInfo::new("accelerator", MemoryKind::Device);
        info.total_memory = capacity;
        info.max_allocation = capacity;
        // The handle meets larger alignments by asking for more.
        info.max_alignment = PAGE;
        // Naming a device puts the memory under that device's budget.
        info.device = Some(Device {
            key: DeviceKey(*b"example device 0"),
            name: "Example accelerator".to_owned(),
            capacity,
        });
        Self { info }
    }
}

fn layout(size: u64) -> Result<Layout> {
    Layout::from_size_align(size as usize, PAGE as usize)
        .map_err(|cause| Error::new(ErrorKind::TooLarge, cause))
}

// SAFETY: allocations are the global allocator's, and `info` never changes.
unsafe impl Provider for Accelerator {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn allocate(&self, size: u64, _align: u64) -> Result<Address> {
        // SAFETY: the handle never asks for zero bytes.
        let pointer = unsafe { alloc::alloc(layout(size)?) };
        // An out-of-memory kind makes the pool release what it caches, and try again.
        Address::from_ptr(pointer)
            .ok_or_else(|| Error::new(ErrorKind::OutOfDeviceMemory, "the accelerator is full"))
    }

    // A real device would wait for its work here under `FreePolicy::Blocking`.
    unsafe fn free(&self, address: Address, size: u64, _policy: FreePolicy) -> Result<()> {
        // SAFETY: the address and size are those of one live allocation.
        unsafe { alloc::dealloc(address.as_ptr(), layout(size)?) };
        Ok(())
    }
}

fn main() -> Result<()> {
    let provider = ProviderHandle::new(Accelerator::new(64 * MIB))?;
    let pool = PoolHandle::arena(&provider)?;

    let blocks = (0..10_000).map(|_| pool.allocate(1024));
    let blocks = blocks.collect::<Result<Vec<_>>>()?;
    let calls = usmpool::ctl::get("provider.accelerator.stats.driver_calls")?;
    println!("{} blocks took {calls} driver calls", blocks.len());

    if let Err(refusal) = pool.allocate(56 * MIB) {
        println!("while they are live: {refusal}");
    }
    drop(blocks);
    let large = pool.allocate(56 * MIB)?;
    println!(
        "once they are freed: {} bytes at {}",
        large.size(),
        large.address()
    );
    Ok(())
}
