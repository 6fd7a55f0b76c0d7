//! usmpool through its own C library. There a pool makes its own provider from a config string.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use super::foreign::{self, Raw, allocated, call, functions};
use super::{Block, Kind, Library, Memory, Pool};

type Owned = foreign::Owned<C>;

functions! {
    C:
    usmpool_pool_open: unsafe extern "C" fn(*const c_char, *mut Raw) -> c_int,
    usmpool_pool_set_tag: unsafe extern "C" fn(Raw, u64) -> c_int,
    usmpool_pool_close: unsafe extern "C" fn(Raw) -> c_int,
    usmpool_allocate: unsafe extern "C" fn(Raw, usize, usize, *mut Raw) -> c_int,
    usmpool_allocate_zeroed: unsafe extern "C" fn(Raw, usize, usize, *mut Raw) -> c_int,
    usmpool_reallocate: unsafe extern "C" fn(Raw, Raw, usize, *mut Raw) -> c_int,
    usmpool_free: unsafe extern "C" fn(Raw, Raw) -> c_int,
    usmpool_free_by_address: unsafe extern "C" fn(Raw) -> c_int,
    usmpool_usable_size: unsafe extern "C" fn(Raw, Raw, *mut usize) -> c_int,
    usmpool_owner_tag: unsafe extern "C" fn(Raw, *mut u64) -> c_int,
    usmpool_ctl_get_u64: unsafe extern "C" fn(Raw, *const c_char, *mut u64) -> c_int,
    usmpool_ctl_run: unsafe extern "C" fn(Raw, *const c_char, *const c_char, *mut *mut c_char) -> c_int,
}

static DISJOINT: LazyLock<CString> = LazyLock::new(|| {
    let params = [
        ("slab_min_size", Kind::SLAB_MIN_SIZE),
        ("max_poolable_size", Kind::MAX_POOLABLE_SIZE),
        ("capacity", Kind::CAPACITY),
        ("min_bucket_size", Kind::MIN_BUCKET_SIZE),
    ];
    let params = params
        .map(|(name, value)| format!(";params.{name}={value}"))
        .concat();
    CString::new(format!("provider=host;pool=disjoint{params}")).unwrap()
});

impl C {
    fn open(&'static self, kind: Kind) -> Owned {
        let config = match kind {
            Kind::Disjoint => &DISJOINT,
            Kind::Arena => c"provider=host",
            Kind::Proxy => c"provider=host;pool=proxy",
        };
        let mut raw = null_mut();
        call!(self, usmpool_pool_open(config.as_ptr(), &mut raw));
        call!(self, usmpool_pool_set_tag(raw, raw as u64));
        Owned {
            library: self,
            raw,
            destroy: self.usmpool_pool_close,
        }
    }
}

impl Owned {
    fn read(&self, path: &CStr) -> u64 {
        let mut number = 0;
        call!(
            self.library,
            usmpool_ctl_get_u64(self.raw, path.as_ptr(), &mut number)
        );
        number
    }
}

impl Library for &'static C {
    type Provider = Owned;
    type Pool = Owned;

    fn provider(self, _: Memory) -> Owned {
        self.open(Kind::Proxy)
    }

    fn pool(self, _: &Owned, kind: Kind) -> Owned {
        self.open(kind)
    }

    fn allocated_bytes(self, provider: &Owned) -> u64 {
        provider.read(c"provider.stats.allocated")
    }
}

impl Pool for Owned {
    #[inline]
    fn allocate(&self, size: usize) -> Block {
        self.allocate_aligned(size, 0)
    }

    #[inline]
    fn allocate_aligned(&self, size: usize, align: usize) -> Block {
        let mut block = null_mut();
        call!(
            self.library,
            usmpool_allocate(self.raw, size, align, &mut block)
        );
        allocated(block)
    }

    #[inline]
    fn allocate_zeroed(&self, size: usize) -> Block {
        let mut block = null_mut();
        call!(
            self.library,
            usmpool_allocate_zeroed(self.raw, size, 0, &mut block)
        );
        allocated(block)
    }

    #[inline]
    fn reallocate(&self, block: Block, size: usize) -> Block {
        let mut resized = null_mut();
        call!(
            self.library,
            usmpool_reallocate(self.raw, block.as_ptr(), size, &mut resized)
        );
        allocated(resized)
    }

    #[inline]
    fn free(&self, block: Block) {
        call!(self.library, usmpool_free(self.raw, block.as_ptr()));
    }

    #[inline]
    fn free_by_address(&self, block: Block) {
        call!(self.library, usmpool_free_by_address(block.as_ptr()));
    }

    #[inline]
    fn usable_size(&self, block: Block) -> usize {
        let mut size = 0;
        call!(
            self.library,
            usmpool_usable_size(self.raw, block.as_ptr(), &mut size)
        );
        size
    }

    #[inline]
    fn is_found_from(&self, address: Block) -> bool {
        self.tag_from(address) == self.raw as u64
    }

    #[inline]
    fn tag_from(&self, block: Block) -> u64 {
        let mut tag = 0;
        call!(self.library, usmpool_owner_tag(block.as_ptr(), &mut tag));
        tag
    }

    fn used_bytes(&self) -> u64 {
        self.read(c"stats.in_use")
    }

    fn trim(&self) {
        call!(
            self.library,
            usmpool_ctl_run(self.raw, c"trim".as_ptr(), null(), null_mut())
        );
    }
}
