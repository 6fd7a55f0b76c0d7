//! Pages from the operating system.

use crate::os::{self, Protection, Source};
use crate::{Address, FreePolicy, MemoryKind, Provider, ProviderInfo, Result};

/// Pages from the operating system: the default provider where there is no GPU.
#[derive(Debug)]
pub struct OsMemory {
    info: ProviderInfo,
}

impl OsMemory {
    /// Private memory that the host reads and writes.
    pub fn new() -> Self {
        let mut info = ProviderInfo::new("host", MemoryKind::Host);
        info.driver = "the operating system".to_owned();
        info.zeroed = true;
        info.page_size = os::page_size();
        info.max_alignment = 1 << 46;
        Self { info }
    }
}

impl Default for OsMemory {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: each allocation is a mapping of its own, which stays until it is freed.
unsafe impl Provider for OsMemory {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn allocate(&self, size: u64, align: u64) -> Result<Address> {
        os::map(size, align, Protection::READ_WRITE, Source::Anonymous)
    }

    unsafe fn free(&self, address: Address, size: u64, _: FreePolicy) -> Result<()> {
        // SAFETY: the caller passes a live allocation that it no longer uses.
        unsafe { os::unmap(address, size) }
    }
}
