//! Call sequences through `libumf.so.1` on OS memory, against a record of the live blocks.
#![no_main]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

type Handle = *mut c_void;

static LIBRARY: LazyLock<libloading::Library> = LazyLock::new(|| {
    let path = std::env::current_exe()
        .unwrap()
        .with_file_name("deps/libumf.so");
    // SAFETY: it is our own library.
    unsafe { libloading::Library::new(path) }.unwrap()
});

fn symbol<F: Copy>(name: &str) -> F {
    // SAFETY: each caller names the type that UMF's header gives the function.
    *unsafe { LIBRARY.get::<F>(name.as_bytes()) }.unwrap()
}

/// Calls a function with pointer-sized arguments. A status is the default result.
macro_rules! umf {
    ($name:ident($($argument:expr),*)) => { umf!($name($($argument),*) -> u32) };
    ($name:ident($($argument:expr),*) -> $result:ty) => {
        symbol::<extern "C" fn($(umf!(@word $argument)),*) -> $result>(stringify!($name))($($argument as usize),*)
    };
    (@word $argument:expr) => { usize };
}

struct Live {
    pool: Handle,
    size: usize,
    mark: u8,
}

struct Program {
    pools: [Handle; 2],
    live: BTreeMap<usize, Live>,
    freed: usize,
}

fn create_pool([kind, slab, poolable, bucket]: [u8; 4]) -> Handle {
    let [mut os, mut provider, mut params, mut pool] = [null_mut::<c_void>(); 4];
    assert_eq!(umf!(umfOsMemoryProviderParamsCreate(&raw mut os)), 0);
    let ops = umf!(umfOsMemoryProviderOps() -> Handle);
    assert_eq!(umf!(umfMemoryProviderCreate(ops, os, &raw mut provider)), 0);
    umf!(umfOsMemoryProviderParamsDestroy(os));

    let names = [
        "umfDisjointPoolOps",
        "umfProxyPoolOps",
        "umfScalablePoolOps",
        "umfJemallocPoolOps",
    ];
    let ops = symbol::<extern "C" fn() -> Handle>(names[usize::from(kind % 4)])();
    if kind % 4 == 0 {
        assert_eq!(umf!(umfDisjointPoolParamsCreate(&raw mut params)), 0);
        umf!(umfDisjointPoolParamsSetSlabMinSize(
            params,
            size(slab, kind)
        ));
        umf!(umfDisjointPoolParamsSetMaxPoolableSize(
            params,
            size(poolable, slab) - 1
        ));
        umf!(umfDisjointPoolParamsSetMinBucketSize(
            params,
            1 << (bucket % 14)
        ));
        umf!(umfDisjointPoolParamsSetCapacity(params, bucket / 64));
    }
    const OWNS_PROVIDER: usize = 1;
    assert_eq!(
        umf!(umfPoolCreate(
            ops,
            provider,
            params,
            OWNS_PROVIDER,
            &raw mut pool
        )),
        0
    );
    if !params.is_null() {
        umf!(umfDisjointPoolParamsDestroy(params));
    }
    pool
}

fn size(bits: u8, fraction: u8) -> usize {
    let power = 1 << (bits % 22);
    power + power * usize::from(fraction) / 256
}

fn byte(address: usize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address)
}

impl Program {
    fn admit(&mut self, pool: Handle, address: usize, size: usize, mark: u8) {
        let (mut usable, mut owner) = (0usize, null_mut::<c_void>());
        assert_eq!(
            umf!(umfPoolMallocUsableSize(pool, address, &raw mut usable)),
            0
        );
        assert_eq!(umf!(umfPoolByPtr(address + size - 1, &raw mut owner)), 0);
        assert!(usable >= size && owner == pool);
        let before = self.live.range(..address + usable).next_back();
        assert!(before.is_none_or(|(start, live)| start + live.size <= address));
        // SAFETY: the block is new, and that long.
        unsafe {
            byte(address).write(mark);
            byte(address + size - 1).write(mark);
        }
        self.live.insert(address, Live { pool, size, mark });
    }

    fn forget(&mut self, address: usize) -> Live {
        let live = self.live.remove(&address).unwrap();
        // SAFETY: the block is still allocated.
        assert_eq!(unsafe { byte(address + live.size - 1).read() }, live.mark);
        self.freed = address;
        live
    }

    fn step(&mut self, [code, a, b, c]: [u8; 4]) {
        let (pool, size) = (self.pools[usize::from(code / 128)], size(a, b));
        let picked = self
            .live
            .keys()
            .nth(usize::from(c) % self.live.len().max(1))
            .copied();
        match (code % 16, picked) {
            (0..=3, _) => self.admit(pool, umf!(umfPoolMalloc(pool, size) -> usize), size, c),
            (4..=5, _) => {
                let address = umf!(umfPoolAlignedMalloc(pool, size, 1 << (c % 23)) -> usize);
                assert_eq!(address % (1 << (c % 23)), 0);
                self.admit(pool, address, size, c);
            }
            (6, _) => {
                let address = umf!(umfPoolCalloc(pool, size, 2) -> usize);
                if address != 0 {
                    // SAFETY: the block is new, and that long.
                    assert_eq!(unsafe { byte(address + 2 * size - 1).read() }, 0);
                    self.admit(pool, address, 2 * size, c);
                }
            }
            (7, Some(old)) => {
                let live = self.forget(old);
                let new = umf!(umfPoolRealloc(live.pool, old, size) -> usize);
                let (address, size) = if new == 0 {
                    (old, live.size)
                } else {
                    (new, size)
                };
                // SAFETY: one of the two is live.
                assert_eq!(unsafe { byte(address).read() }, live.mark);
                self.admit(live.pool, address, size, c);
            }
            (8..=10, Some(address)) => {
                let pool = self.forget(address).pool;
                assert_eq!(umf!(umfPoolFree(pool, address)), 0);
            }
            (11, Some(address)) => {
                self.forget(address);
                assert_eq!(umf!(umfFree(address)), 0);
            }
            (12, Some(address)) => {
                let live = &self.live[&address];
                assert!(live.pool == pool || umf!(umfPoolFree(pool, address)) != 0);
                assert!(size >= live.size || umf!(umfFree(address + size)) != 0);
            }
            (13, _) if self.freed != 0 && !self.live.contains_key(&self.freed) => {
                assert_ne!(umf!(umfPoolFree(pool, self.freed)), 0);
            }
            (14, _) => {
                assert_eq!(umf!(umfPoolMalloc(pool, usize::MAX - size) -> usize), 0);
                assert_eq!(
                    umf!(umfPoolCalloc(pool, usize::MAX / 2 + size, 2) -> usize),
                    0
                );
                assert_eq!(umf!(umfPoolAlignedMalloc(pool, size, 3 * size) -> usize), 0);
            }
            _ => drop(umf!(umfPoolTrimMemory(pool, size - 1))),
        }
        let count = self.live.values().filter(|live| live.pool == pool).count();
        assert_eq!(get(c"umf.pool.by_handle.{}.stats.alloc_count", pool), count);
    }
}

fn get(path: &CStr, pool: Handle) -> usize {
    type Get = unsafe extern "C" fn(*const c_char, *mut usize, usize, ...) -> u32;
    let mut value = 0;
    // SAFETY: the path takes one handle, and its value is a size_t.
    let status = unsafe { symbol::<Get>("umfCtlGet")(path.as_ptr(), &mut value, 8, pool) };
    assert_eq!(status, 0);
    value
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let ([first, second, steps @ ..], _) = input.as_chunks() else {
        return;
    };
    let pools = [*first, *second].map(create_pool);
    let mut program = Program {
        pools,
        live: BTreeMap::new(),
        freed: 0,
    };
    steps.iter().for_each(|&step| program.step(step));
    assert_eq!(pools.map(|pool| umf!(umfPoolDestroy(pool))), [0; 2]);
    for address in program.live.into_keys() {
        let mut owner = null_mut::<c_void>();
        assert_ne!(umf!(umfPoolByPtr(address, &raw mut owner)), 0);
    }
});
