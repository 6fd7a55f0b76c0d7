//! Free policies and queue order, with kernels, under no pool.

use usmpool::ProviderHandle;
use usmpool::opencl::OpenClContext;

use super::rig::{DEVICE, KernelQueue, OpenCl};
use crate::gpu::{Gpu, MIB, Queue, check_deferred_free, check_ordering};

fn check_blocking_free(provider: &ProviderHandle, queue: &dyn Queue) {
    let address = provider.allocate(2 * MIB, 0).unwrap();
    let gate = queue.gate();
    // Inside the allocation, as a pooled block is.
    queue.fill(address.offset(MIB), MIB, 1);
    // SAFETY: allocated above.
    gate.blocks(|| unsafe { provider.free(address, 2 * MIB) }.unwrap());
    queue.finish();
}

#[test]
#[ignore = "needs a driver"]
fn a_blocking_free_waits_for_a_queued_kernel() {
    OpenCl::on_each_memory(|gpu| {
        let (provider, queue) = (gpu.provider(), gpu.queue());
        check_blocking_free(&provider, &*queue);
    });
}

#[test]
#[ignore = "needs a driver"]
fn a_blocking_free_of_usm_waits_for_a_queue_that_we_do_not_know() {
    OpenCl::on_each_memory(|runtime| {
        if runtime.memory.is_svm() {
            return;
        }
        let mut queue = KernelQueue::on(runtime.context.new_queue().unwrap());
        queue.passes_usm = true;
        let provider = OpenCl::adopt(runtime.memory).provider();
        check_blocking_free(&provider, &queue);
    });
}

#[test]
#[ignore = "needs a driver"]
fn a_deferred_free_returns_at_once_and_stays_charged() {
    OpenCl::on_each_memory(|gpu| check_deferred_free(&gpu.provider(), &*gpu.queue()));
}

#[test]
#[ignore = "needs a driver"]
fn events_order_queues_in_order_or_not() {
    OpenCl::on_each_memory(|gpu| {
        for in_order in [true, false] {
            gpu.in_order = in_order;
            let (writer, reader) = (gpu.queue(), gpu.queue());
            assert_eq!(writer.stream().info().in_order, in_order);
            check_ordering(&gpu.provider(), &*writer, &*reader);
        }
    });
}

#[test]
#[ignore = "needs a driver"]
fn a_queue_declines_an_event_of_another_context() {
    OpenCl::on_each_memory(|gpu| {
        let elsewhere = OpenClContext::new(&DEVICE).unwrap().new_queue().unwrap();
        let event = usmpool::Stream::record(&*elsewhere).unwrap();
        assert!(!gpu.queue().stream().wait_for(&event).unwrap());
        event.wait().unwrap();
    });
}
