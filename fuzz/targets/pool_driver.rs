//! The same steps over host memory or, under `scripts/with-driver`, over that driver's providers.
#![no_main]

#[allow(dead_code, unused_imports, reason = "the simulated set-up is not used")]
#[path = "../../tests/pools/model/mod.rs"]
mod model;

use std::sync::LazyLock;

use model::{Model, Op, POOLS};
use usmpool::{ProviderHandle, discovery};

static PROVIDERS: LazyLock<Vec<ProviderHandle>> = LazyLock::new(|| {
    let rig = usmpool_rig::Driver::get();
    let wanted = match &rig {
        Some(driver) if driver.is_neo() => "level-zero",
        Some(_) => "opencl",
        None => "host",
    };
    let report = discovery::drivers()
        .into_iter()
        .find(|it| it.driver == wanted);
    let devices = report.unwrap().devices.unwrap();
    rig.inspect(usmpool_rig::Driver::assert_loaded);
    devices[0]
        .providers
        .iter()
        .map(|name| discovery::open(name).unwrap())
        .collect()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let [pool, provider, steps @ ..] = input {
        let provider = PROVIDERS[usize::from(*provider) % PROVIDERS.len()].clone();
        provider.set_limit(Some(256 << 20));
        // The limit stays, so that no input can fill the machine.
        let bounded = |op: &Op| {
            !matches!(
                op,
                Op::Limit {
                    bytes: None,
                    of_provider: true
                }
            )
        };
        let model = Model::new(provider, POOLS[usize::from(*pool) % POOLS.len()]);
        model.run(Op::decode_all(steps, 22).filter(bounded));
    }
});
