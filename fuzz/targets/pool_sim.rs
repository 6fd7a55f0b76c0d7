//! Steps on each pool over the simulated device, against the shadow model.
#![no_main]

#[allow(unused_imports, reason = "the property tests use more of it")]
#[path = "../../tests/pools/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|input: &[u8]| model::run_simulated(input));
