//! Random steps against the shadow model, from a fixed seed. `PROPTEST_CASES` runs more of them.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::model::{self, Model, Op, POOLS, SIM_SIZE_BITS};

/// Each case draws its steps from a few kinds, so that rare combinations of them come up often.
fn steps(size_bits: u32) -> impl Strategy<Value = Vec<Op>> {
    let (kinds, step) = (vec(any::<u8>(), 4..64), any::<[u8; Op::BYTES]>());
    (kinds.no_shrink(), vec(step.no_shrink(), 0..120)).prop_map(move |(kinds, steps)| {
        let decode = |mut step: [u8; Op::BYTES]| {
            step[0] = kinds[usize::from(step[0]) % kinds.len()];
            Op::decode(step, size_bits)
        };
        steps.into_iter().map(decode).collect()
    })
}

fn config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn arena_follows_the_model(
        pool in prop::sample::select(&[0u8, 3, 4][..]), quirks: u8, ops in steps(SIM_SIZE_BITS)
    ) {
        model::simulated(pool, quirks).run(ops);
    }

    #[test]
    fn disjoint_follows_the_model(
        pool in prop::sample::select(&[1u8, 5, 6, 7][..]), quirks: u8, ops in steps(SIM_SIZE_BITS)
    ) {
        model::simulated(pool, quirks).run(ops);
    }

    #[test]
    fn proxy_follows_the_model(quirks: u8, ops in steps(SIM_SIZE_BITS)) {
        model::simulated(2, quirks).run(ops);
    }

    #[test]
    fn every_pool_keeps_the_data_in_host_memory(pool in 0..POOLS.len(), ops in steps(22)) {
        Model::new(usmpool::discovery::open("host").unwrap(), POOLS[pool]).run(ops);
    }
}

#[test]
fn the_fuzzers_corpus_follows_the_model() {
    let corpus = concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/corpus/pool_sim");
    let inputs = Vec::from_iter(std::fs::read_dir(corpus).unwrap());
    assert!(!inputs.is_empty());
    for input in inputs {
        let path = input.unwrap().path();
        println!("{}", path.display());
        model::run_simulated(&std::fs::read(path).unwrap());
    }
}
