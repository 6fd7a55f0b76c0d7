//! Reserved ranges and chunks.

use usmpool_pools::{ArenaParams, PoolHandle};
use usmpool_providers::Provider;

use super::residency::{assert_resident, watched};
use super::*;

#[test]
#[ignore = "needs a driver"]
fn a_chunk_moves_within_a_reservation_and_stays_resident_on_peers() {
    let gpu = Gpu::open();
    let (provider, peer) = watched(&gpu);
    assert!(!provider.info().prefers_virtual);
    assert!(
        gpu.provider(LevelZeroMemory::Host)
            .virtual_memory()
            .is_none()
    );
    assert_eq!(provider.virtual_memory().is_none(), gpu.is_old());
    let Some(memory) = provider.virtual_memory() else {
        return;
    };

    let (range, size) = (64 << 30, 16 * memory.granularity());
    let start = memory.reserve(range).unwrap();
    assert!(start.is_aligned(memory.granularity()));
    let chunk = memory.create(size).unwrap();
    unsafe {
        memory.map(start, size, chunk).unwrap();
        provider.set_resident(peer, true).unwrap();
        assert_resident(peer, &[start]);

        memory.wait_idle().unwrap();
        memory.unmap(start, size).unwrap();
        let moved = start.offset(range - size);
        memory.map(moved, size, chunk).unwrap();
        assert_resident(peer, &[start, moved]);

        memory.unmap(moved, size).unwrap();
        memory.destroy(chunk, size).unwrap();
        memory.unreserve(start, range).unwrap();
    }
}

#[test]
#[ignore = "needs a driver"]
fn an_arena_that_asks_for_it_joins_scattered_free_memory() {
    let gpu = Gpu::open();
    let params = ArenaParams {
        virtual_memory: Some(true),
        ..Default::default()
    };
    let pool = PoolHandle::builder(&gpu.handle(LevelZeroMemory::Device))
        .limit(1024 * MIB)
        .arena(params);
    if gpu.is_old() {
        return assert_eq!(pool.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    let pool = pool.unwrap();
    drop(pool.allocate(1024 * MIB).unwrap());
    let mut blocks: Vec<_> = (0..16)
        .map(|_| Some(pool.allocate(64 * MIB).unwrap()))
        .collect();
    blocks.iter_mut().step_by(2).for_each(|block| *block = None);
    pool.allocate(512 * MIB).unwrap();
    assert_eq!(pool.stats().fallbacks, 0);
}
