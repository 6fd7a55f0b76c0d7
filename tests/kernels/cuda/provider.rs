//! The provider by itself, under no pool.

use usmpool::cuda::{CudaContext, CudaProvider, CudaStream, devices};
use usmpool::{ErrorKind, FreePolicy, MemoryKind, Provider, ProviderHandle};

use super::rig::{Cuda, CudaQueue, KINDS, Raw, created, cu, inside};
use crate::gpu::{Gpu, KIB, MIB, Queue, check_deferred_free};

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_kernel_uses_every_kind_of_memory_at_every_alignment() {
    let gpu = Cuda::open();
    let queue = gpu.queue();
    for kind in KINDS {
        let provider = gpu.provider_of(kind);
        for (size, align) in [(4, 0), (4 * KIB, 512), (KIB, 64 * KIB), (3 * MIB, 4 * MIB)] {
            let address = provider.allocate(size, align).unwrap();
            assert!(address.is_aligned(align.max(512)), "{kind:?} at {address}");
            queue.fill(address, size, 7);
            assert!(queue.holds(address, size, 7) && !queue.holds(address, size, 8));
            if provider.info().host_accessible {
                // SAFETY: the host may read it, and the kernels have finished.
                assert_eq!(unsafe { *address.as_ptr::<u32>() }, 7);
            }
            // SAFETY: allocated above.
            unsafe { provider.free(address, size) }.unwrap();
        }
        assert_eq!(provider.stats().allocated, 0);
        assert_eq!(provider.budget().is_some(), kind == MemoryKind::Device);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn calls_leave_the_current_context_as_it_was() {
    let gpu = Cuda::open();
    let provider = gpu.provider();
    let use_it = |provider: &ProviderHandle| {
        let address = provider.allocate(MIB, 0).unwrap();
        let owner = created!(cuPointerGetAttribute(1 => i32, address.get() => u64));
        // SAFETY: allocated above.
        unsafe { provider.free(address, MIB) }.unwrap();
        (owner, created!(cuCtxGetCurrent()))
    };
    assert_eq!(use_it(&provider), (gpu.context.as_raw(), Raw::default()));
    // SAFETY: there is none to outlive.
    assert!(unsafe { CudaContext::current() }.unwrap().is_none());

    let other = created!(cuCtxCreate_v2(0 => u32, 0 => i32));
    assert_eq!(use_it(&provider), (gpu.context.as_raw(), other));
    // SAFETY: it is destroyed last.
    let adopted = unsafe { CudaContext::current() }.unwrap().unwrap();
    assert_eq!(adopted.device(), &devices().unwrap()[0]);
    let in_other = ProviderHandle::new(CudaProvider::new(&adopted, MemoryKind::Device).unwrap());
    let seen = inside(&gpu.context, || use_it(&in_other.unwrap()));
    assert_eq!(seen, (other, gpu.context.as_raw()));
    cu!(cuCtxDestroy_v2(other => Raw));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn flags_reach_the_driver() {
    const WRITE_COMBINED: u32 = 4;
    let gpu = Cuda::open();
    let with = |kind, flags| {
        CudaProvider::new(&gpu.context, kind)
            .unwrap()
            .with_flags(flags)
    };
    let pinned = with(MemoryKind::Host, WRITE_COMBINED);
    let (address, mut flags) = (pinned.allocate(KIB, 1).unwrap(), 0);
    inside(
        &gpu.context,
        || cu!(cuMemHostGetFlags(&mut flags => *mut u32, address.as_ptr() => Raw)),
    );
    assert_ne!(flags & WRITE_COMBINED, 0);
    // SAFETY: allocated above.
    unsafe { pinned.free(address, KIB, FreePolicy::Blocking) }.unwrap();

    let error = with(MemoryKind::Shared, 0xff).allocate(KIB, 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_eq!(error.native().unwrap().call, "cuMemAllocManaged");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn refusals_have_their_own_kinds() {
    let gpu = Cuda::open();
    let provider = gpu.provider();
    let all = provider.info().total_memory;
    let by_driver = provider.provider().allocate(all, 1).unwrap_err();
    assert_eq!(by_driver.kind(), ErrorKind::OutOfDeviceMemory);
    assert_eq!(by_driver.native().unwrap().code, 2);
    assert_eq!(
        provider.allocate(all + 1, 0).unwrap_err().kind(),
        ErrorKind::TooLarge
    );
    assert_eq!(
        CudaContext::primary(999).err().unwrap().kind(),
        ErrorKind::Unavailable
    );
    assert!(gpu.provider_of(MemoryKind::Host).provider().ipc().is_none());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_budget_follows_memory_that_others_hold() {
    let gpu = Cuda::open();
    let provider = gpu.provider();
    let (before, size) = (provider.room(), 1024 * MIB);
    let outsider = CudaProvider::new(&gpu.context, MemoryKind::Device).unwrap();
    let address = outsider.allocate(size, 1).unwrap();
    let error = provider.allocate(before - size / 2, 0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfDeviceMemory);
    assert_eq!(error.native(), None, "the budget refuses before the driver");
    // SAFETY: allocated above.
    unsafe { outsider.free(address, size, FreePolicy::Blocking) }.unwrap();
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_blocking_free_waits_for_a_running_kernel() {
    let gpu = Cuda::open();
    let queue = gpu.queue();
    for (kind, size) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, 512), (kind, 4 * MIB)])
    {
        let provider = gpu.provider_of(kind);
        // With a neighbour, a small free gives no page back, and so has the least need to wait.
        let [address, neighbour] = [(); 2].map(|()| provider.allocate(size, 0).unwrap());
        let gate = queue.gate();
        queue.fill(address, size, 1);
        // SAFETY: allocated above.
        gate.blocks(|| unsafe { provider.free(address, size) }.unwrap());
        queue.finish();
        // SAFETY: allocated above.
        unsafe { provider.free(neighbour, size) }.unwrap();
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_deferred_free_returns_at_once_and_stays_charged() {
    let gpu = Cuda::open();
    for kind in KINDS {
        check_deferred_free(&gpu.provider_of(kind), &*gpu.queue());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_chunk_keeps_its_contents_when_it_moves() {
    let gpu = Cuda::open();
    let (provider, queue) = (gpu.provider(), gpu.queue());
    let size = provider.virtual_granularity().unwrap();
    let first = provider.reserve_range(1 << 40).unwrap();
    let far = first.offset(1 << 39);
    // SAFETY: the ranges are reserved, and each step waits for the kernels before it.
    unsafe {
        let chunk = provider.map_new(first, size).unwrap();
        let gate = queue.gate();
        queue.fill(first, size, 5);
        gate.blocks(|| provider.wait_before_unmap().unwrap());
        provider.unmap(first, size).unwrap();
        provider.map(far, size, chunk).unwrap();
        assert!(queue.holds(far, size, 5));
        provider.unmap(far, size).unwrap();
        provider.destroy_chunk(chunk, size).unwrap();
        provider.release_range(first, 1 << 40).unwrap();
    }
    assert_eq!(provider.stats().allocated, 0);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn allocating_and_mapping_leave_a_graph_capture_intact() {
    let gpu = Cuda::open();
    let queue = gpu.cuda_queue();
    let providers = KINDS.map(|kind| gpu.provider_of(kind));
    let (device, size) = (&providers[0], 8 * MIB);
    let earlier = gpu.queue().stream().record().unwrap();
    let range = device.reserve_range(size).unwrap();
    let (mut plain, mut chunk) = (Vec::new(), None);
    let graph = queue.capture(|| {
        plain.extend(
            providers
                .iter()
                .map(|provider| provider.allocate(size, 0).unwrap()),
        );
        // SAFETY: reserved above.
        chunk = Some(unsafe { device.map_new(range, size) }.unwrap());
        plain
            .iter()
            .chain([&range])
            .for_each(|&address| queue.fill(address, size, 3));
        for provider in &providers {
            // SAFETY: no work uses it.
            unsafe { provider.free(provider.allocate(size, 0).unwrap(), size) }.unwrap();
        }
        device.wait_before_unmap().unwrap();
        earlier.is_complete().unwrap();
        assert!(!queue.stream().wait_for(&earlier).unwrap());
        assert_eq!(
            queue.stream().record().err().unwrap().kind(),
            ErrorKind::Unsupported
        );
    });
    queue.replay(&graph);
    assert!(
        plain
            .iter()
            .chain([&range])
            .all(|&address| queue.holds(address, size, 3))
    );
    // SAFETY: all were allocated above, and the queue is idle.
    unsafe {
        for (provider, address) in providers.iter().zip(plain) {
            provider.free(address, size).unwrap();
        }
        device.unmap(range, size).unwrap();
        device.destroy_chunk(chunk.unwrap(), size).unwrap();
        device.release_range(range, size).unwrap();
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_blocking_free_notices_a_capture_on_a_runtimes_blocking_stream() {
    let gpu = Cuda::open();
    let native = inside(&gpu.context, || created!(cuStreamCreate(0 => u32)));
    // SAFETY: the stream is destroyed last.
    let queue = CudaQueue::on(unsafe { CudaStream::adopt(&gpu.context, native) });
    let provider = gpu.provider();
    let [kept, freed] = [(); 2].map(|()| provider.allocate(MIB, 0).unwrap());
    let graph = queue.capture(|| {
        queue.fill(kept, MIB, 3);
        // SAFETY: no work uses it.
        unsafe { provider.free(freed, MIB) }.unwrap();
        provider.wait_before_unmap().unwrap();
    });
    queue.replay(&graph);
    assert!(queue.holds(kept, MIB, 3));
    // SAFETY: allocated above, and the queue is idle.
    unsafe { provider.free(kept, MIB) }.unwrap();
    cu!(cuStreamDestroy_v2(native => Raw));
}
