//! A `libumf.so.1`, Intel's or ours, through its C interface.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};

use super::{Block, Kind, Library, Memory, Pool};

type Raw = *mut c_void;

const MEM_MAP_SHARED: c_int = 2;

macro_rules! functions {
    ($($name:ident: $signature:ty,)*) => {
        #[allow(non_snake_case)]
        pub struct Umf {
            $($name: $signature,)*
        }

        impl Umf {
            /// # Safety
            ///
            /// The library follows UMF's headers, and stays loaded.
            unsafe fn bind(library: &libloading::Library) -> Result<Self> {
                // SAFETY: the signatures are those of UMF's headers.
                Ok(unsafe { Self { $($name: *library.get(stringify!($name).as_bytes())?,)* } })
            }

            fn addresses(&self) -> Vec<*const c_void> {
                vec![$(self.$name as *const c_void,)*]
            }
        }
    };
}

functions! {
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

/// Calls a function that returns a pointer, or a result that must be success.
macro_rules! call {
    ($umf:expr, $name:ident($($argument:expr),*) -> _) => {
        // SAFETY: every handle and block passed is live, and every out-pointer is to a local.
        unsafe { ($umf.$name)($($argument),*) }
    };
    ($umf:expr, $name:ident($($argument:expr),*)) => {
        assert_eq!(call!($umf, $name($($argument),*) -> _), 0, stringify!($name))
    };
}

impl Umf {
    /// Loads the library at `path`, and proves that it is the one whose code will run: both have
    /// the same soname.
    pub fn load(path: &Path, is_ours: bool) -> Result<&'static Self> {
        let path = fs::canonicalize(path).with_context(|| format!("cannot find {path:?}"))?;
        let names_us = fs::read(&path)?
            .windows(12)
            .any(|bytes| bytes == b"USMPOOL_CONF");
        ensure!(
            names_us == is_ours,
            "{path:?} is not {} library",
            if is_ours { "our" } else { "Intel's" }
        );
        // SAFETY: the user names a libumf.so.1, and it is never unloaded.
        let umf = unsafe { Self::bind(Box::leak(Box::new(libloading::Library::new(&path)?)))? };
        for function in umf.addresses() {
            let found = file_of(function);
            ensure!(
                found.as_deref() == path.to_str(),
                "wanted {path:?}, but a function came from {found:?}"
            );
        }
        call!(umf, umfInit());
        Ok(Box::leak(Box::new(umf)))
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

fn file_of(function: *const c_void) -> Option<String> {
    // SAFETY: `Dl_info` is plain data, and `dladdr` sets its name when it succeeds.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &mut info) != 0).then(|| {
            CStr::from_ptr(info.dli_fname)
                .to_string_lossy()
                .into_owned()
        })
    }
}

/// A handle of the library's, and the function that ends it.
pub struct Owned {
    umf: &'static Umf,
    raw: Raw,
    destroy: unsafe extern "C" fn(Raw) -> c_int,
}

// SAFETY: UMF's pools and providers may be used from any thread.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        call!(self, destroy(self.raw));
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
            umf: self,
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
            umf: self,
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
        call!(self.umf, umfPoolByPtr(address.as_ptr(), &mut pool));
        pool
    }
}

#[inline]
fn allocated(pointer: Raw) -> Block {
    Block::from_ptr(pointer).expect("an allocation failed")
}

impl Pool for Owned {
    type Handle = Owned;
    type Importer = Raw;

    #[inline]
    fn allocate(&self, size: usize) -> Block {
        allocated(call!(self.umf, umfPoolMalloc(self.raw, size) -> _))
    }

    #[inline]
    fn allocate_aligned(&self, size: usize, align: usize) -> Block {
        allocated(call!(self.umf, umfPoolAlignedMalloc(self.raw, size, align) -> _))
    }

    #[inline]
    fn allocate_zeroed(&self, size: usize) -> Block {
        allocated(call!(self.umf, umfPoolCalloc(self.raw, 1, size) -> _))
    }

    #[inline]
    fn reallocate(&self, block: Block, size: usize) -> Block {
        allocated(call!(self.umf, umfPoolRealloc(self.raw, block.as_ptr(), size) -> _))
    }

    #[inline]
    fn free(&self, block: Block) {
        call!(self.umf, umfPoolFree(self.raw, block.as_ptr()));
    }

    #[inline]
    fn free_by_address(&self, block: Block) {
        call!(self.umf, umfFree(block.as_ptr()));
    }

    #[inline]
    fn usable_size(&self, block: Block) -> usize {
        let mut size = 0;
        call!(
            self.umf,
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
        call!(self.umf, umfPoolGetTag(pool, &mut tag));
        tag as u64
    }

    fn used_bytes(&self) -> u64 {
        self.umf
            .read(c"umf.pool.by_handle.{}.stats.used_memory", self.raw)
    }

    fn trim(&self) {
        call!(self.umf, umfPoolTrimMemory(self.raw, 0));
    }

    fn export(&self, block: Block) -> Owned {
        let (mut raw, mut size) = (null_mut(), 0);
        call!(
            self.umf,
            umfGetIPCHandle(block.as_ptr(), &mut raw, &mut size)
        );
        Owned {
            umf: self.umf,
            raw,
            destroy: self.umf.umfPutIPCHandle,
        }
    }

    fn importer(&self) -> Raw {
        let mut handler = null_mut();
        call!(self.umf, umfPoolGetIPCHandler(self.raw, &mut handler));
        handler
    }

    fn open_and_close(&self, importer: &Raw, handle: &Owned) {
        let mut opened = null_mut();
        call!(
            self.umf,
            umfOpenIPCHandle(*importer, handle.raw, &mut opened)
        );
        call!(self.umf, umfCloseIPCHandle(opened));
    }
}
