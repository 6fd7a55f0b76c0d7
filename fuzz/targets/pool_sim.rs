//! Steps on each pool over the simulated device, against the shadow model.
#![no_main]

#[path = "../../tests/pools/model/mod.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|input: &[u8]| model::run_simulated(input));
