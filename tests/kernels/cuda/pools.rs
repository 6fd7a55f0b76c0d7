//! The pools under CUDA kernels.

use usmpool::{Address, ErrorKind, MemoryKind, PoolHandle};

use super::rig::Cuda;
use crate::gpu::{Gpu, KIB, MIB, Queue};
use crate::pooled::{self, arena, free, on_each_pool};
use crate::stress::{self, Load, patterns_survive};

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn kernels_write_through_neighbouring_blocks() {
    Cuda::on_each_memory(pooled::kernels_write_through_neighbouring_blocks);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_race_corrupts_a_plain_free_and_not_an_ordered_one() {
    pooled::a_race_corrupts_a_plain_free_and_not_an_ordered_one(&Cuda::open());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_block_used_on_a_second_stream_waits_for_that_one_too() {
    pooled::a_block_used_on_a_second_stream_waits_for_that_one_too(&Cuda::open());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn trim_and_destroy_spare_memory_that_a_kernel_will_use() {
    pooled::trim_and_destroy_spare_memory_that_a_kernel_will_use(&Cuda::open());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn patterns_survive_threads_trims_and_limits() {
    let mut gpu = Cuda::open();
    for (kind, steps, size_bits) in [(MemoryKind::Device, 2000, 26), (MemoryKind::Host, 300, 20)] {
        gpu.kind = kind;
        patterns_survive(
            &gpu,
            &Load {
                threads: 16,
                steps,
                size_bits,
            },
        );
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn frees_of_other_threads_refuse_nothing() {
    Cuda::on_each_memory(stress::frees_of_other_threads_refuse_nothing);
}

/// Allocates and fills blocks of `size` until the pool refuses.
fn fill_up(
    pool: &PoolHandle,
    queue: &dyn Queue,
    size: u64,
    blocks: &mut Vec<(Address, u64)>,
) -> usmpool::Error {
    loop {
        match pool.allocate_raw(size, 0) {
            Ok(address) => {
                queue.fill(address, size, blocks.len() as u32);
                blocks.push((address, size));
            }
            Err(error) => return error,
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_full_card_refuses_and_goes_on_working() {
    let gpu = Cuda::open();
    let (queue, capacity) = (gpu.queue(), gpu.context.device().memory);
    on_each_pool(&gpu, |pool| {
        let (room, mut blocks) = (pool.provider().room(), Vec::new());
        for size in [1024 * MIB, 24 * MIB, 512 * KIB] {
            let refusal = fill_up(pool, &*queue, size, &mut blocks);
            assert_eq!(refusal.kind(), ErrorKind::OutOfDeviceMemory, "{refusal}");
            assert_eq!(refusal.shortage().unwrap().requested, size);
        }
        let live = pool.stats().in_use;
        println!(
            "{}: {} of {} MiB live",
            pool.kind(),
            live / MIB,
            capacity / MIB
        );
        assert!(live > room / 100 * 99);

        // A stream and a first launch on it need the headroom.
        let checker = gpu.queue();
        queue.finish();
        for (seed, &(address, size)) in (0..).zip(&blocks) {
            checker.check(address, size, seed);
        }
        assert!(checker.all_intact());

        let (oldest, size) = blocks[0];
        free(pool, oldest);
        blocks[0].0 = pool.allocate_raw(size, 0).unwrap();
        checker.fill(blocks[0].0, size, 9);
        assert!(checker.holds(blocks[0].0, size, 9));
        blocks
            .into_iter()
            .for_each(|(address, _)| free(pool, address));
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn idle_chunks_move_to_fit_a_block_larger_than_any_hole() {
    const SIZE: u64 = 128 * MIB;
    let gpu = Cuda::open();
    let (pool, queue) = (arena(&gpu.provider(), true), gpu.queue());
    pool.set_limit(Some(16 * SIZE));
    let mut blocks = Vec::new();
    assert_eq!(
        fill_up(&pool, &*queue, SIZE, &mut blocks).kind(),
        ErrorKind::OverLimit
    );
    assert_eq!(blocks.len(), 16);

    // The holes are still in use when the large block is asked for.
    let gate = queue.gate();
    for (seed, &(address, _)) in (0..).zip(&blocks).step_by(2) {
        queue.check(address, SIZE, seed);
        // SAFETY: the block is live, and only this queue uses it.
        unsafe { pool.free_on(address, &queue.stream()) }.unwrap();
    }
    let large = gate.blocks(|| pool.allocate_raw(6 * SIZE, 0).unwrap());
    queue.fill(large, 6 * SIZE, 99);
    assert!(queue.holds(large, 6 * SIZE, 99));
    for (seed, &(address, _)) in (0..).zip(&blocks).skip(1).step_by(2) {
        assert!(queue.holds(address, SIZE, seed));
        free(&pool, address);
    }
    free(&pool, large);
    let stats = pool.stats();
    assert_eq!((stats.held_peak, stats.fallbacks), (16 * SIZE, 0));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_stream_takes_its_own_busy_chunks_along_with_no_wait() {
    const SIZE: u64 = 128 * MIB;
    let gpu = Cuda::open();
    let (pool, queue) = (arena(&gpu.provider(), true), gpu.queue());
    let stream = queue.stream();
    let blocks = [(); 16].map(|()| pool.allocate_on(SIZE, 0, &stream).unwrap());
    let gate = queue.gate();
    for (seed, &address) in (0..).zip(&blocks) {
        queue.fill(address, SIZE, seed);
    }
    for (seed, &address) in (0..).zip(&blocks).step_by(2) {
        queue.check(address, SIZE, seed);
        // SAFETY: the block is live, and only this queue uses it.
        unsafe { pool.free_on(address, &stream) }.unwrap();
    }
    let large = pool.allocate_on(8 * SIZE, 0, &stream).unwrap();
    queue.fill(large, 8 * SIZE, 99);
    // Each of the eight holes may strand a chunk at both ends. With no moves it would be 24 blocks.
    assert!(pool.stats().held_peak <= 18 * SIZE);
    gate.holds_up(&*queue);
    assert!(queue.holds(large, 8 * SIZE, 99));
    for (seed, &address) in (0..).zip(&blocks).skip(1).step_by(2) {
        assert!(queue.holds(address, SIZE, seed));
        free(&pool, address);
    }
    free(&pool, large);
    pool.trim(0).unwrap();
    assert_eq!((pool.stats().held, pool.stats().fallbacks), (0, 0));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_captured_graph_keeps_its_blocks_until_it_is_released() {
    const SIZES: [u64; 3] = [KIB, MIB, 64 * MIB];
    let gpu = Cuda::open();
    let (queue, bystander) = (gpu.cuda_queue(), gpu.queue());
    on_each_pool(&gpu, |pool| {
        let stream = queue.stream();
        // Pending frees, which tempt the pool to record, query or wait during the capture.
        for stream in [&stream, &bystander.stream()] {
            // SAFETY: the block is live and unused.
            unsafe { pool.free_on(pool.allocate_on(MIB, 0, stream).unwrap(), stream) }.unwrap();
        }
        let (scope, mut captured) = (pool.new_capture(), Vec::new());
        scope.begin(&stream).unwrap();
        let graph = queue.capture(|| {
            for (seed, size) in (0..).zip(SIZES.repeat(2)) {
                let block = pool.allocate_on(size, 0, &stream).unwrap();
                queue.fill(block, size, seed);
                queue.check(block, size, seed);
                // SAFETY: the block is live, and only this queue uses it.
                unsafe { pool.free_on(block, &stream) }.unwrap();
                captured.push(block);
            }
        });
        scope.end();

        pool.trim(0).unwrap();
        let later = SIZES.map(|size| (pool.allocate_on(size, 0, &stream).unwrap(), size));
        later
            .iter()
            .for_each(|&(block, size)| queue.fill(block, size, 77));
        queue.replay(&graph);
        queue.replay(&graph);
        queue.finish();
        for (block, size) in later {
            assert!(queue.holds(block, size, 77) && !captured.contains(&block));
            free(pool, block);
        }
        drop((graph, scope));
        queue.finish();
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held, 0, "{}", pool.kind());
    });
}
