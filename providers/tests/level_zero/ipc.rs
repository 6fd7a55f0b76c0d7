//! Sharing memory with a second process.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use usmpool_providers::level_zero::sys::*;
use usmpool_providers::{FreePolicy, Provider};

use super::*;

const SIZE: u64 = 4 * MIB;
const HANDLE_FILE: &str = "EXPORTED_HANDLE";

fn exporters(gpu: &Gpu) -> Vec<LevelZeroProvider> {
    let mut providers = Vec::from(MEMORIES.map(|memory| gpu.provider(memory)));
    providers.retain(|provider| provider.ipc().is_some());
    assert_eq!(providers.len(), if gpu.is_old() { 1 } else { 2 });
    providers
}

fn open_files() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
#[ignore = "needs a driver"]
fn another_process_opens_host_and_device_memory() {
    let gpu = Gpu::open();
    if let Some(path) = std::env::var_os(HANDLE_FILE) {
        let bytes = std::fs::read(path).unwrap();
        return import(&gpu, &exporters(&gpu)[bytes[0] as usize], &bytes[1..]);
    }
    // The importer is our child, which Yama does not otherwise let take our files.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) };

    for (which, provider) in (0..).zip(exporters(&gpu)) {
        let (ipc, address) = (
            provider.ipc().unwrap(),
            provider.allocate(SIZE, 512).unwrap(),
        );
        let word = last_word(&provider, address);
        word.inspect(|word| word.store(20, SeqCst));
        let handle = ipc.export(address, SIZE).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, [&[which], &handle[..]].concat()).unwrap();

        let mut importer = gpu.driver.rerun();
        importer
            .args(["--ignored", "another_process_opens"])
            .env(HANDLE_FILE, file.path());
        let output = importer.output().unwrap();
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"),
            "{output:?}"
        );
        word.inspect(|word| assert_eq!(word.load(SeqCst), 21));

        ipc.unexport(&handle).unwrap();
        unsafe { provider.free(address, SIZE, FreePolicy::Blocking) }.unwrap();
    }
}

fn last_word(provider: &LevelZeroProvider, address: Address) -> Option<&AtomicU64> {
    let word = || unsafe { AtomicU64::from_ptr(address.offset(SIZE - 8).as_ptr()) };
    provider.info().host_accessible.then(word)
}

fn import(gpu: &Gpu, provider: &LevelZeroProvider, handle: &[u8]) {
    let (ipc, files) = (provider.ipc().unwrap(), open_files());
    assert_eq!(
        ipc.open(handle, 2 * SIZE).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    let address = ipc.open(handle, SIZE).unwrap();
    assert_ne!(
        gpu.type_at(address.offset(SIZE - 1)),
        ZE_MEMORY_TYPE_UNKNOWN
    );
    last_word(provider, address).inspect(|word| assert_eq!(word.fetch_add(1, SeqCst), 20));
    unsafe { ipc.close(address, SIZE) }.unwrap();
    assert_eq!(open_files(), files);
}

#[test]
#[ignore = "needs a driver"]
fn opening_and_closing_ones_own_handle_leaves_the_memory_alone() {
    let gpu = Gpu::open();
    for provider in exporters(&gpu) {
        provider.set_dma_buf_export(true);
        let (ipc, address) = (
            provider.ipc().unwrap(),
            provider.allocate(SIZE, 512).unwrap(),
        );
        for _ in 0..2 {
            let handle = ipc.export(address, SIZE).unwrap();
            unsafe { ipc.close(ipc.open(&handle, SIZE).unwrap(), SIZE) }.unwrap();
            ipc.unexport(&handle).unwrap();
        }
        unsafe { provider.free(address, SIZE, FreePolicy::Blocking) }.unwrap();
    }
}

#[test]
#[ignore = "needs a driver"]
fn a_damaged_handle_is_an_error() {
    let gpu = Gpu::open();
    for provider in exporters(&gpu) {
        let (ipc, address) = (
            provider.ipc().unwrap(),
            provider.allocate(SIZE, 512).unwrap(),
        );
        assert_eq!(
            ipc.export(address.offset(512), 1).unwrap_err().kind(),
            ErrorKind::InvalidPointer
        );
        let handle = ipc.export(address, SIZE).unwrap();

        let plain_file = tempfile::tempfile().unwrap();
        let with_file = |file: i32| [&file.to_ne_bytes(), &handle[4..]].concat();
        let damaged = [
            handle[..handle.len() - 1].to_vec(),
            vec![0; handle.len()],
            vec![0xff; handle.len()],
            with_file(1 << 30),
            with_file(std::os::fd::AsRawFd::as_raw_fd(&plain_file)),
        ];
        for damaged in damaged {
            assert!(ipc.open(&damaged, SIZE).is_err());
        }
        ipc.unexport(&handle).unwrap();
        unsafe { provider.free(address, SIZE, FreePolicy::Blocking) }.unwrap();
    }
}

#[test]
#[ignore = "needs a driver"]
fn two_threads_that_open_one_handle_do_not_close_each_others_file() {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    static CLOSED: AtomicU64 = AtomicU64::new(0);
    /// Closes the file as some drivers do, and lingers so that the other thread can take its number.
    extern "C" fn open(
        _: ze_context_handle_t,
        _: ze_device_handle_t,
        handle: ze_ipc_mem_handle_t,
        _: u32,
        _: *mut *mut std::ffi::c_void,
    ) -> u32 {
        let file = i32::from_ne_bytes(*handle.data.first_chunk().unwrap());
        CLOSED.fetch_add((unsafe { libc::close(file) } == 0).into(), SeqCst);
        CALLS.fetch_add(1, SeqCst);
        std::thread::sleep(std::time::Duration::from_millis(50));
        ZE_RESULT_ERROR_UNKNOWN
    }
    let gpu = Gpu::open();
    let context = gpu.adopted_with(|api| api.zeMemOpenIpcHandle = Some(open));
    let provider = LevelZeroProvider::new(&context, LevelZeroMemory::Device, Some(gpu.device));
    let provider = provider.unwrap();
    let (ipc, address) = (
        provider.ipc().unwrap(),
        provider.allocate(SIZE, 512).unwrap(),
    );
    let handle = ipc.export(address, SIZE).unwrap();
    std::thread::scope(|scope| {
        let first = scope.spawn(|| ipc.open(&handle, SIZE).unwrap_err());
        while CALLS.load(SeqCst) == 0 && !first.is_finished() {
            std::thread::yield_now();
        }
        ipc.open(&handle, SIZE).unwrap_err();
    });
    assert_eq!(CLOSED.load(SeqCst), 2);
    ipc.unexport(&handle).unwrap();
    unsafe { provider.free(address, SIZE, FreePolicy::Blocking) }.unwrap();
}
