//! The pools under OpenCL kernels.

use std::thread;
use std::time::Duration;

use cl3::ext as cl;
use usmpool::PoolHandle;

use super::rig::{KernelQueue, OpenCl};
use crate::gpu::{Gpu, MIB};
use crate::pooled;
use crate::stress::{self, Load, patterns_survive};

#[test]
#[ignore = "needs a driver"]
fn kernels_write_through_neighbouring_blocks() {
    OpenCl::on_each_memory(|gpu| pooled::kernels_write_through_neighbouring_blocks(gpu));
}

#[test]
#[ignore = "needs a driver"]
fn a_race_corrupts_a_plain_free_and_not_an_ordered_one() {
    OpenCl::on_coarse_svm(|gpu| {
        for in_order in [true, false] {
            gpu.in_order = in_order;
            pooled::a_race_corrupts_a_plain_free_and_not_an_ordered_one(gpu);
        }
    });
}

#[test]
#[ignore = "needs a driver"]
fn a_block_used_on_a_second_stream_waits_for_that_one_too() {
    OpenCl::on_coarse_svm(|gpu| {
        pooled::a_block_used_on_a_second_stream_waits_for_that_one_too(gpu)
    });
}

#[test]
#[ignore = "needs a driver"]
fn trim_and_destroy_spare_memory_that_a_kernel_will_use() {
    OpenCl::on_coarse_svm(|gpu| pooled::trim_and_destroy_spare_memory_that_a_kernel_will_use(gpu));
}

#[test]
#[ignore = "needs a driver"]
fn a_proxy_free_waits_for_the_kernel_that_is_running() {
    OpenCl::on_each_memory(|gpu| {
        let pool = PoolHandle::proxy(&gpu.provider()).unwrap();
        let queue = KernelQueue::on(gpu.context.new_queue().unwrap());
        let block = pool.allocate(4 * MIB).unwrap();
        let kernel = queue.fill_slowly(block.address(), 4 * MIB, 1, 400);
        let status = || kernel.command_execution_status().unwrap().0;
        while status() > cl::CL_RUNNING {
            thread::sleep(Duration::from_millis(1));
        }
        drop(block);
        assert_eq!(status(), cl::CL_COMPLETE);
        assert_eq!(pool.provider().stats().allocated, 0);
    });
}

#[test]
#[ignore = "needs a driver"]
fn patterns_survive_threads_trims_and_limits() {
    let load = Load {
        threads: 4,
        steps: 300,
        size_bits: 20,
    };
    OpenCl::on_each_memory(|gpu| patterns_survive(gpu, &load));
}

#[test]
#[ignore = "needs a driver"]
fn frees_of_other_threads_refuse_nothing() {
    OpenCl::on_each_memory(|gpu| stress::frees_of_other_threads_refuse_nothing(gpu));
}
