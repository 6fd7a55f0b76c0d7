use std::collections::BTreeMap;
use std::sync::Mutex;

use usmpool::sim::SimConfig;
use usmpool::{
    Address, Block, ErrorKind, FreePolicy, MemoryKind, PoolHandle, Provider, ProviderHandle,
    ProviderInfo, Result,
};

use crate::support::{ARENA, GIB, KIB, MIB, Random, Variant, assert_mentions, on, warnings};

on!(every_pool: two_drivers_may_hand_out_the_same_addresses);
on!(every_pool: a_leak_is_reported_by_count_and_bytes, threads_with_any_alignment_never_overlap);

fn a_leak_is_reported_by_count_and_bytes(variant: Variant) {
    let bench = variant.on(GIB);
    let leaky = || {
        let pool = bench.pool();
        for size in [512, 64 * KIB, 8 * MIB] {
            let _freed = pool.allocate(size).unwrap();
            pool.allocate_raw(size, 0).unwrap();
        }
        pool
    };
    let bytes = 512 + 64 * KIB + 8 * MIB;
    let leak = leaky().close().unwrap();
    assert_eq!((leak.blocks, leak.bytes), (3, bytes));

    let pool = leaky();
    assert_mentions(warnings(|| drop(pool)).concat(), &["3 ", "8.06 MiB"]);
    let stats = bench.provider.stats();
    assert_eq!((stats.leaked_blocks, stats.leaked_bytes), (6, 2 * bytes));
}

fn threads_with_any_alignment_never_overlap(variant: Variant) {
    let bench = variant.on_device(SimConfig {
        reuses_at_once: true,
        ignores_alignment: true,
        page_size: 512,
        ..SimConfig::default()
    });
    let pool = bench.pool();
    let live = Mutex::new(BTreeMap::<Address, Block>::new());
    let work = |mut random: Random| {
        for _ in 0..1000 {
            let (size, align) = (random.size(1, 8 * MIB), 1 << random.below(23));
            let block = pool.allocate_aligned(size, align).unwrap();
            let (start, end) = (block.address(), block.address().offset(size));
            assert!(start.is_aligned(align) && bench.device.is_backed(start, size));

            let mut live = live.lock().unwrap();
            let before = live.range(..end).next_back();
            assert!(before.is_none_or(|(other, block)| other.offset(block.size()) <= start));
            live.insert(start, block);
            let victim = live.keys().nth(random.below(200) as usize).copied();
            let victim = victim.and_then(|address| live.remove(&address));
            drop(live);
            if let Some(block) = victim {
                unsafe { pool.free(block.into_raw()) }.unwrap();
            }
        }
    };
    std::thread::scope(|scope| {
        for seed in 0..16 {
            scope.spawn(move || work(Random(seed)));
        }
    });
    pool.check().unwrap();
}

#[test]
fn a_missing_feature_is_named_with_its_driver() {
    let bench = ARENA.on_device(SimConfig {
        deferred_free: false,
        ..SimConfig::default()
    });
    let insisting = PoolHandle::builder(&bench.provider).config("params.virtual_memory=on");
    let pool = bench.pool();
    for (error, feature) in [
        (
            bench
                .provider
                .set_free_policy(FreePolicy::Deferred)
                .unwrap_err(),
            "deferred",
        ),
        (insisting.kind(ARENA.0).unwrap_err(), "virtual memory"),
        (pool.allocate_zeroed_raw(1, 0).unwrap_err(), "zero"),
        (
            usmpool::ipc::export(pool.allocate(1).unwrap().address()).unwrap_err(),
            "IPC",
        ),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_mentions(error, &[feature, "the simulated device"]);
    }
}

/// A driver whose addresses only rise, from wherever it is told to start.
struct Rising(ProviderInfo, Mutex<Address>);

unsafe impl Provider for Rising {
    fn info(&self) -> &ProviderInfo {
        &self.0
    }

    fn allocate(&self, size: u64, align: u64) -> Result<Address> {
        let mut next = self.1.lock().unwrap();
        let address = next.offset(next.get().wrapping_neg() % align);
        *next = address.offset(size);
        Ok(address)
    }

    unsafe fn free(&self, _: Address, _: u64, _: FreePolicy) -> Result<()> {
        Ok(())
    }
}

fn two_drivers_may_hand_out_the_same_addresses(variant: Variant) {
    // Addresses that no other test has.
    let owner = variant.on(80 * GIB);
    let ours = owner.provider.allocate(40 * GIB, 0).unwrap();
    let pools = ["one", "another"].map(|backend| {
        let mut info = ProviderInfo::new(backend, MemoryKind::Device);
        info.device = variant.on(80 * GIB).provider.info().device.clone();
        let provider = ProviderHandle::new(Rising(info, ours.into())).unwrap();
        PoolHandle::builder(&provider).kind(variant.0).unwrap()
    });
    let (mut random, mut live) = (Random(5), Vec::new());
    for _ in 0..2000 {
        let (pool, size) = (&pools[random.below(2) as usize], random.size(512, 16 * MIB));
        live.push((pool, pool.allocate_raw(size, 0).unwrap(), size));
        if live.len() > 500 {
            let (pool, address, size) = random.take(&mut live);
            assert_eq!(
                pool.block_at(address.offset(size - 1)).unwrap().address,
                address
            );
            unsafe { pool.free(address) }.unwrap();
        }
    }
    for (pool, address, _) in live {
        unsafe { pool.free(address) }.unwrap();
    }
    assert!(
        pools
            .into_iter()
            .all(|pool| pool.close().unwrap().blocks == 0)
    );
    unsafe { owner.provider.free(ours, 40 * GIB) }.unwrap();
}
