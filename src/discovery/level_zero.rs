//! Level Zero GPUs. Those of one driver share a context.

use usmpool_providers::level_zero::{LevelZeroMemory, LevelZeroProvider, Loader};
use usmpool_providers::{ProviderBuilder, ProviderHandle, Result};

use super::{DeviceClass, DeviceReport, Driver, Source, names_on};

pub(super) const DRIVER: Driver = Driver {
    name: "level-zero",
    sources: &[
        Source::new("level-zero", |number| open(number, LevelZeroMemory::Device)),
        Source::new("level-zero-host", |number| {
            open(number, LevelZeroMemory::Host)
        }),
        Source::new("level-zero-shared", |number| {
            open(number, LevelZeroMemory::Shared)
        }),
        Source::new("level-zero-shared-read-only", |number| {
            open(number, LevelZeroMemory::SharedReadOnly)
        }),
    ],
    devices,
};

fn open(number: usize, memory: LevelZeroMemory) -> Result<ProviderBuilder> {
    LevelZeroProvider::discover(number, memory).map(ProviderHandle::builder)
}

fn devices() -> Result<Vec<DeviceReport>> {
    let mut reports = Vec::new();
    for driver in Loader::system()?.drivers()? {
        for device in &driver.devices {
            reports.push(DeviceReport {
                name: device.name.clone(),
                driver: driver.to_string(),
                class: DeviceClass::of_gpu(device.integrated),
                memory: device.capacity().unwrap_or(0),
                providers: names_on(reports.len(), DRIVER.sources),
            });
        }
    }
    Ok(reports)
}
