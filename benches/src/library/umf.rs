//! A `libumf.so.1`, Intel's or ours, through its C interface.

use std::ffi::{CStr, c_char, c_int};
use std::fs;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Result, ensure};

use super::foreign::{self, Raw, allocated, call, functions};
use super::{Block, Kind, Library, Memory, Pool, Sharing};

type Owned = foreign::Owned<Umf>;

const MEM_MAP_SHARED: c_int = 2;

functions! {
    Umf:
    umfInit: unsafe extern "C" fn() -> c_int,
    // New in UMF 1.2, so an older library fails to load.
    umfMemoryProviderGetCacheLineSize: unsafe extern "C" fn(Raw, *mut usize) -> c_int,
    umfCtlGet: unsafe extern "C" fn(*const c_char, *mut usize, usize, ...) -> c_int,
    umfOsMemoryProviderOps: unsafe extern "C" fn() -> Raw,
    umfOsMemoryProviderParamsCreate: unsafe extern "C" fn(*mut Raw) -> c_int,
    umfOsMemoryProviderParamsSetVisibility: unsafe extern "C" fn(Raw, c_int) -> c_int,
    umfOsMemoryProviderParamsDestroy: unsafe extern "C" fn(Raw) -> c_int,
    umfMemoryProviderCreate: unsafe extern "C" fn(Raw, Raw, *mut Raw) -> c_int,
    umfMemoryProviderDestroy: unsafe extern "C" fn(Raw) -> c_int,
    umfDisjointPoolOps: unsafe extern "C" fn() -> Raw,
    umfDisjointPoolParamsCreate: unsafe extern "C" fn(*mut Raw) -> c_int,
    umfDisjointPoolParamsSetSlabMinSize: unsafe extern "C" fn(Raw, usize) -> c_int,
    umfDisjointPoolParamsSetMaxPoolableSize: unsafe extern "C" fn(Raw, usize) -> c_int,
    umfDisjointPoolParamsSetCapacity: unsafe extern "C" fn(Raw, usize) -> c_int,
    umfDisjointPoolParamsSetMinBucketSize: unsafe extern "C" fn(Raw, usize) -> c_int,
    umfDisjointPoolParamsDestroy: unsafe extern "C" fn(Raw) -> c_int,
    umfScalablePoolOps: unsafe extern "C" fn() -> Raw,
    umfProxyPoolOps: unsafe extern "C" fn() -> Raw,
    umfPoolCreate: unsafe extern "C" fn(Raw, Raw, Raw, u32, *mut Raw) -> c_int,
    umfPoolDestroy: unsafe extern "C" fn(Raw) -> c_int,
    umfPoolMalloc: unsafe extern "C" fn(Raw, usize) -> Raw,
    umfPoolAlignedMalloc: unsafe extern "C" fn(Raw, usize, usize) -> Raw,
    umfPoolCalloc: unsafe extern "C" fn(Raw, usize, usize) -> Raw,
    umfPoolRealloc: unsafe extern "C" fn(Raw, Raw, usize) -> Raw,
    umfPoolFree: unsafe extern "C" fn(Raw, Raw) -> c_int,
    umfFree: unsafe extern "C" fn(Raw) -> c_int,
    umfPoolMallocUsableSize: unsafe extern "C" fn(Raw, Raw, *mut usize) -> c_int,
    umfPoolByPtr: unsafe extern "C" fn(Raw, *mut Raw) -> c_int,
    umfPoolGetTag: unsafe extern "C" fn(Raw, *mut Raw) -> c_int,
    umfPoolTrimMemory: unsafe extern "C" fn(Raw, usize) -> c_int,
    umfGetIPCHandle: unsafe extern "C" fn(Raw, *mut Raw, *mut usize) -> c_int,
    umfPutIPCHandle: unsafe extern "C" fn(Raw) -> c_int,
    umfPoolGetIPCHandler: unsafe extern "C" fn(Raw, *mut Raw) -> c_int,
    umfOpenIPCHandle: unsafe extern "C" fn(Raw, Raw, *mut Raw) -> c_int,
    umfCloseIPCHandle: unsafe extern "C" fn(Raw) -> c_int,
}

impl Umf {
    /// Loads the library at `path`, after checking whose it is.
    pub fn open(path: &Path, is_ours: bool) -> Result<&'static Self> {
        let umf = Self::load(path)?;
        let names_us = fs::read(path)?
            .windows(12)
            .any(|bytes| bytes == b"USMPOOL_CONF");
        ensure!(
            names_us == is_ours,
            "{path:?} is not {} library",
            if is_ours { "our" } else { "Intel's" }
        );
        call!(umf, umfInit());
        Ok(umf)
    }

    fn read(&self, path: &CStr, handle: Raw) -> u64 {
        let mut bytes = 0;
        call!(
            self,
            umfCtlGet(path.as_ptr(), &mut bytes, size_of::<usize>(), handle)
        );
        bytes as u64
    }
}

impl Library for &'static Umf {
    type Provider = Owned;
    type Pool = Owned;

    fn provider(self, memory: Memory) -> Owned {
        let (mut params, mut raw) = (null_mut(), null_mut());
        call!(self, umfOsMemoryProviderParamsCreate(&mut params));
        if memory == Memory::Shared {
            call!(
                self,
                umfOsMemoryProviderParamsSetVisibility(params, MEM_MAP_SHARED)
            );
        }
        let ops = call!(self, umfOsMemoryProviderOps() -> _);
        call!(self, umfMemoryProviderCreate(ops, params, &mut raw));
        call!(self, umfOsMemoryProviderParamsDestroy(params));
        Owned {
            library: self,
            raw,
            destroy: self.umfMemoryProviderDestroy,
        }
    }

    fn pool(self, provider: &Owned, kind: Kind) -> Owned {
        let (mut params, mut raw) = (null_mut(), null_mut());
        let ops = match kind {
            Kind::Arena => call!(self, umfScalablePoolOps() -> _),
            Kind::Proxy => call!(self, umfProxyPoolOps() -> _),
            Kind::Disjoint => {
                call!(self, umfDisjointPoolParamsCreate(&mut params));
                call!(
                    self,
                    umfDisjointPoolParamsSetSlabMinSize(params, Kind::SLAB_MIN_SIZE)
                );
                call!(
                    self,
                    umfDisjointPoolParamsSetMaxPoolableSize(params, Kind::MAX_POOLABLE_SIZE)
                );
                call!(
                    self,
                    umfDisjointPoolParamsSetCapacity(params, Kind::CAPACITY)
                );
                call!(
                    self,
                    umfDisjointPoolParamsSetMinBucketSize(params, Kind::MIN_BUCKET_SIZE)
                );
                call!(self, umfDisjointPoolOps() -> _)
            }
        };
        call!(self, umfPoolCreate(ops, provider.raw, params, 0, &mut raw));
        if kind == Kind::Disjoint {
            call!(self, umfDisjointPoolParamsDestroy(params));
        }
        Owned {
            library: self,
            raw,
            destroy: self.umfPoolDestroy,
        }
    }

    fn allocated_bytes(self, provider: &Owned) -> u64 {
        self.read(
            c"umf.provider.by_handle.{}.stats.allocated_memory",
            provider.raw,
        )
    }
}

impl Owned {
    #[inline]
    fn pool_of(&self, address: Block) -> Raw {
        let mut pool = null_mut();
        call!(self.library, umfPoolByPtr(address.as_ptr(), &mut pool));
        pool
    }
}

impl Pool for Owned {
    #[inline]
    fn allocate(&self, size: usize) -> Block {
        allocated(call!(self.library, umfPoolMalloc(self.raw, size) -> _))
    }

    #[inline]
    fn allocate_aligned(&self, size: usize, align: usize) -> Block {
        allocated(call!(self.library, umfPoolAlignedMalloc(self.raw, size, align) -> _))
    }

    #[inline]
    fn allocate_zeroed(&self, size: usize) -> Block {
        allocated(call!(self.library, umfPoolCalloc(self.raw, 1, size) -> _))
    }

    #[inline]
    fn reallocate(&self, block: Block, size: usize) -> Block {
        allocated(call!(self.library, umfPoolRealloc(self.raw, block.as_ptr(), size) -> _))
    }

    #[inline]
    fn free(&self, block: Block) {
        call!(self.library, umfPoolFree(self.raw, block.as_ptr()));
    }

    #[inline]
    fn free_by_address(&self, block: Block) {
        call!(self.library, umfFree(block.as_ptr()));
    }

    #[inline]
    fn usable_size(&self, block: Block) -> usize {
        let mut size = 0;
        call!(
            self.library,
            umfPoolMallocUsableSize(self.raw, block.as_ptr(), &mut size)
        );
        size
    }

    #[inline]
    fn is_found_from(&self, address: Block) -> bool {
        self.pool_of(address) == self.raw
    }

    #[inline]
    fn tag_from(&self, block: Block) -> u64 {
        let (pool, mut tag) = (self.pool_of(block), null_mut());
        call!(self.library, umfPoolGetTag(pool, &mut tag));
        tag as u64
    }

    fn used_bytes(&self) -> u64 {
        self.library
            .read(c"umf.pool.by_handle.{}.stats.used_memory", self.raw)
    }

    fn trim(&self) {
        call!(self.library, umfPoolTrimMemory(self.raw, 0));
    }
}

impl Sharing for Owned {
    type Handle = Owned;
    type Importer = Raw;

    fn export(&self, block: Block) -> Owned {
        let (mut raw, mut size) = (null_mut(), 0);
        call!(
            self.library,
            umfGetIPCHandle(block.as_ptr(), &mut raw, &mut size)
        );
        Owned {
            library: self.library,
            raw,
            destroy: self.library.umfPutIPCHandle,
        }
    }

    fn importer(&self) -> Raw {
        let mut handler = null_mut();
        call!(self.library, umfPoolGetIPCHandler(self.raw, &mut handler));
        handler
    }

    fn open_and_close(&self, importer: &Raw, handle: &Owned) {
        let mut opened = null_mut();
        call!(
            self.library,
            umfOpenIPCHandle(*importer, handle.raw, &mut opened)
        );
        call!(self.library, umfCloseIPCHandle(opened));
    }
}
