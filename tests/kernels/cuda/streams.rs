//! Streams and events of every flavour.

use usmpool::cuda::{CudaEvent, CudaStream};
use usmpool::sim::SimDevice;
use usmpool::{Event, Stream};

use super::rig::{Cuda, CudaQueue, Raw, created, cu, inside};
use crate::gpu::{Gpu, MIB, Queue, check_ordering};
use crate::pooled::{free, on_each_pool};

const LEGACY: Raw = 1 as Raw;
const PER_THREAD: Raw = 2 as Raw;

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn events_order_our_streams_and_the_default_ones() {
    let gpu = Cuda::open();
    check_ordering(&gpu.provider(), &*gpu.queue(), &*gpu.queue());
    for default in [Raw::default(), LEGACY, PER_THREAD] {
        // SAFETY: default streams always exist.
        let adopted = CudaQueue::on(unsafe { CudaStream::adopt(&gpu.context, default) });
        assert_eq!(adopted.stream().info().in_order, default != PER_THREAD);
        check_ordering(&gpu.provider(), &adopted, &*gpu.queue());
        check_ordering(&gpu.provider(), &*gpu.queue(), &adopted);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_transient_stream_can_be_recorded_after_it_is_destroyed() {
    let gpu = Cuda::open();
    let raw = inside(&gpu.context, || created!(cuStreamCreate(1 => u32)));
    // SAFETY: only `record` is called once it is destroyed.
    let stream = unsafe { CudaStream::adopt_transient(&gpu.context, raw) };
    let gate = CudaQueue::on(stream.clone()).gate();
    cu!(cuStreamDestroy_v2(raw => Raw));
    let event = stream.record().unwrap();
    assert!(!event.is_complete().unwrap());
    gate.blocks(|| event.wait().unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_runtime_lends_or_gives_its_event() {
    let gpu = Cuda::open();
    let stream = CudaStream::new(&gpu.context).unwrap();
    let gate = CudaQueue::on(stream.clone()).gate();
    let raw = inside(&gpu.context, || created!(cuEventCreate(0 => u32)));
    cu!(cuEventRecord(raw => Raw, stream.as_raw() => Raw));
    // SAFETY: the handle is dropped before the event is given away.
    let lent = unsafe { CudaEvent::adopt(&gpu.context, raw) }.unwrap();
    assert!(!lent.is_complete().unwrap());
    drop(lent);
    // SAFETY: nothing else uses it now.
    let given = unsafe { CudaEvent::take(&gpu.context, raw) }.unwrap();
    gate.blocks(|| given.wait().unwrap());
    assert!(given.is_complete().unwrap());

    let foreign = SimDevice::default().stream().record().unwrap();
    assert!(!stream.wait_for(&foreign).unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_block_freed_on_one_threads_default_stream_is_safe_on_anothers() {
    let gpu = Cuda::open();
    // SAFETY: default streams always exist.
    let stream = unsafe { CudaStream::adopt(&gpu.context, PER_THREAD) };
    on_each_pool(&gpu, |pool| {
        let size = 8 * MIB;
        let [here, there] = [(); 2].map(|()| CudaQueue::on(stream.clone()));
        let block = pool.allocate_on(size, 0, &here.stream()).unwrap();
        pool.set_limit(Some(pool.stats().held));
        let gate = here.gate();
        here.fill(block, size, 1);
        // SAFETY: the block is live, and only this thread's stream uses it.
        unsafe { pool.free_on(block, &here.stream()) }.unwrap();
        let taken = gate.blocks(move || {
            let mut taken = Vec::new();
            while taken.last() != Some(&block) {
                taken.push(pool.allocate_on(size, 0, &there.stream()).unwrap());
            }
            there.fill(block, size, 2);
            there.finish();
            taken
        });
        assert!(here.holds(block, size, 2), "{}", pool.kind());
        taken.into_iter().for_each(|block| free(pool, block));
    });
}
