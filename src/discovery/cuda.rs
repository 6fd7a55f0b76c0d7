//! CUDA devices, in their primary contexts.

use usmpool_providers::cuda::{self, CudaContext, CudaDevice, CudaProvider};
use usmpool_providers::{MemoryKind, ProviderBuilder, ProviderHandle, Result};

use super::{DeviceClass, DeviceReport, Driver, Source, names_on, pick};

const MANAGED: &str = "cuda-managed";

pub(super) const DRIVER: Driver = Driver {
    name: "cuda",
    sources: &[
        Source::new("cuda", |number| open(number, MemoryKind::Device)),
        Source::new("cuda-pinned", |number| open(number, MemoryKind::Host)),
        Source::new(MANAGED, |number| open(number, MemoryKind::Shared)),
    ],
    devices: || {
        Ok(cuda::devices()?
            .into_iter()
            .enumerate()
            .map(report)
            .collect())
    },
};

fn open(number: usize, kind: MemoryKind) -> Result<ProviderBuilder> {
    let context = CudaContext::primary(pick(DRIVER.name, &cuda::devices()?, number)?.ordinal)?;
    Ok(ProviderHandle::builder(CudaProvider::new(&context, kind)?))
}

fn report((number, device): (usize, CudaDevice)) -> DeviceReport {
    let offered = |source: &&Source| source.name != MANAGED || device.managed_memory;
    DeviceReport {
        providers: names_on(number, DRIVER.sources.iter().filter(offered)),
        class: DeviceClass::of_gpu(device.integrated),
        memory: device.memory,
        name: device.name,
        driver: device.driver,
    }
}
