//! Damaged IPC handles. One must be refused, or map memory that can be read to its stated end.
//!
//! Only the numbers in a handle are changed. Its path stays that of our own shared memory, so that no
//! input makes the provider look at another file.
#![no_main]

use std::sync::LazyLock;

use usmpool::host::{OsMemory, OsMemoryParams, Visibility};
use usmpool::{Address, Block, PoolHandle, ProviderHandle, ipc};

/// The provider's handle begins with five numbers, then the length of its path.
const NATIVE_NUMBERS: usize = 40;

static SHARED: LazyLock<(ProviderHandle, [Block; 2])> = LazyLock::new(|| {
    let params = OsMemoryParams {
        visibility: Visibility::Shared,
        ..Default::default()
    };
    let provider = ProviderHandle::new(OsMemory::with_params(params).unwrap()).unwrap();
    let pool = PoolHandle::arena(&provider).unwrap();
    (
        provider,
        [1000, 3 << 20].map(|size| pool.allocate(size).unwrap()),
    )
});

fn read_ends(address: Address, size: u64) {
    for at in [address, address.offset(size - 1)] {
        // SAFETY: the range is open. If it is not wholly mapped, the crash is the finding.
        unsafe { at.as_ptr::<u8>().read_volatile() };
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, Option<u16>, i32, Vec<(u8, u8)>)| {
    let (large, cut, size_change, edits) = input;
    let (provider, blocks) = &*SHARED;
    let block = &blocks[usize::from(large)];
    let backend = provider.provider().ipc().unwrap();
    let intact = ipc::export(block.address()).unwrap();
    let native_at = intact.len() - backend.handle_size();

    let mut handle = intact.clone();
    for (at, change) in edits {
        handle[usize::from(at) % (native_at + NATIVE_NUMBERS)] ^= change;
    }
    handle.truncate(cut.map_or(usize::MAX, usize::from));
    match ipc::Importer::new(provider).open(&handle) {
        Ok(opened) => read_ends(opened.address(), opened.available()),
        Err(error) => assert!(handle != intact, "{error}"),
    }

    // The checksum stops nearly all damage, so the provider gets its part directly too.
    let whole = usmpool::owner_of(block.address())
        .unwrap()
        .allocation()
        .size;
    let size = whole.wrapping_add_signed(i64::from(size_change) * 61);
    if let Ok(address) = backend.open(handle.get(native_at..).unwrap_or_default(), size) {
        read_ends(address, size);
        // SAFETY: just opened.
        unsafe { backend.close(address, size) }.unwrap();
    }
});
