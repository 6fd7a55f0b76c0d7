//! usmpool through its Rust API.

use usmpool::host::{OsMemory, OsMemoryParams, Visibility};
use usmpool::{DisjointParams, PoolHandle, ProviderHandle, ipc};

use super::{Block, Kind, Library, Memory, Pool, Sharing};

#[derive(Clone, Copy)]
pub struct Rust {
    /// A provider to use in place of the operating system's memory.
    pub device: Option<&'static ProviderHandle>,
}

impl Library for Rust {
    type Provider = ProviderHandle;
    type Pool = PoolHandle;

    fn provider(self, memory: Memory) -> ProviderHandle {
        self.device.cloned().unwrap_or_else(|| {
            let visibility = if memory == Memory::Shared {
                Visibility::Shared
            } else {
                Visibility::Private
            };
            let params = OsMemoryParams {
                visibility,
                ..OsMemoryParams::default()
            };
            OsMemory::with_params(params)
                .and_then(ProviderHandle::new)
                .unwrap()
        })
    }

    fn pool(self, provider: &ProviderHandle, kind: Kind) -> PoolHandle {
        let pool = match kind {
            Kind::Arena => PoolHandle::arena(provider),
            Kind::Proxy => PoolHandle::proxy(provider),
            Kind::Disjoint => PoolHandle::builder(provider).disjoint(DisjointParams {
                slab_min_size: Kind::SLAB_MIN_SIZE as _,
                max_poolable_size: Kind::MAX_POOLABLE_SIZE as _,
                capacity: Kind::CAPACITY as _,
                min_bucket_size: Some(Kind::MIN_BUCKET_SIZE as _),
                ..DisjointParams::default()
            }),
        };
        pool.unwrap()
    }

    fn allocated_bytes(self, provider: &ProviderHandle) -> u64 {
        provider
            .ctl()
            .get("stats.allocated")
            .unwrap()
            .as_u64()
            .unwrap()
    }
}

impl Pool for PoolHandle {
    #[inline]
    fn allocate(&self, size: usize) -> Block {
        self.allocate_raw(size as u64, 0).unwrap()
    }

    #[inline]
    fn allocate_aligned(&self, size: usize, align: usize) -> Block {
        self.allocate_raw(size as u64, align as u64).unwrap()
    }

    #[inline]
    fn allocate_zeroed(&self, size: usize) -> Block {
        self.allocate_zeroed_raw(size as u64, 0).unwrap()
    }

    #[inline]
    fn reallocate(&self, block: Block, size: usize) -> Block {
        // SAFETY: no workload touches a block.
        unsafe { PoolHandle::reallocate(self, block, size as u64) }.unwrap()
    }

    #[inline]
    fn free(&self, block: Block) {
        // SAFETY: no workload touches a block.
        unsafe { PoolHandle::free(self, block) }.unwrap();
    }

    #[inline]
    fn allocate_owned(&self, size: usize) -> impl Sized {
        PoolHandle::allocate(self, size as u64).unwrap()
    }

    #[inline]
    fn free_by_address(&self, block: Block) {
        // SAFETY: no workload touches a block, and `self` keeps the pool alive.
        unsafe { usmpool::free(block) }.unwrap();
    }

    #[inline]
    fn usable_size(&self, block: Block) -> usize {
        PoolHandle::usable_size(self, block).unwrap() as usize
    }

    #[inline]
    fn is_found_from(&self, address: Block) -> bool {
        usmpool::owner_of(address).is_some_and(|owner| owner.pool_id() == self.id())
    }

    #[inline]
    fn tag_from(&self, block: Block) -> u64 {
        usmpool::owner_of(block).unwrap().tag()
    }

    fn used_bytes(&self) -> u64 {
        self.ctl().get("stats.in_use").unwrap().as_u64().unwrap()
    }

    fn trim(&self) {
        PoolHandle::trim(self, 0).unwrap();
    }
}

impl Sharing for PoolHandle {
    type Handle = Vec<u8>;
    type Importer = ipc::Importer;

    fn export(&self, block: Block) -> Vec<u8> {
        ipc::export(block).unwrap()
    }

    fn importer(&self) -> ipc::Importer {
        ipc::Importer::new(self.provider())
    }

    fn open_and_close(&self, importer: &ipc::Importer, handle: &Vec<u8>) {
        drop(importer.open(handle).unwrap());
    }
}
