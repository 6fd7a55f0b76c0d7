//! The providers that need no driver.

use usmpool_providers::host::OsMemory;
use usmpool_providers::sim::{SimConfig, SimDevice};
use usmpool_providers::{MemoryKind, Provider, ProviderBuilder, ProviderHandle, Result, os};

use super::{DeviceClass, DeviceReport, Driver, Source, names_on, pick};

pub(super) const HOST: Driver = Driver {
    name: "host",
    sources: &[Source::new("host", |number| {
        only(&HOST, number, OsMemory::new())
    })],
    devices: || {
        Ok(vec![report(
            &HOST,
            "host memory",
            &OsMemory::new(),
            os::physical_memory(),
        )])
    },
};

/// Each opening is a new device, with a budget of its own.
pub(super) const SIM: Driver = Driver {
    name: "sim",
    sources: &[
        Source::new("sim", |number| only(&SIM, number, simulated(false))),
        Source::new("sim-virtual", |number| only(&SIM, number, simulated(true))),
    ],
    devices: || {
        let provider = simulated(false);
        Ok(vec![report(
            &SIM,
            "simulated device",
            &provider,
            provider.info().total_memory,
        )])
    },
};

fn simulated(virtual_memory: bool) -> impl Provider {
    let config = SimConfig {
        virtual_memory,
        ..SimConfig::default()
    };
    SimDevice::new(config).provider(MemoryKind::Device)
}

fn only(driver: &Driver, number: usize, provider: impl Provider) -> Result<ProviderBuilder> {
    pick(driver.name, &[()], number)?;
    Ok(ProviderHandle::builder(provider))
}

fn report(driver: &Driver, name: &str, provider: &dyn Provider, memory: u64) -> DeviceReport {
    DeviceReport {
        name: name.to_owned(),
        driver: provider.info().driver.clone(),
        class: DeviceClass::Other,
        memory,
        providers: names_on(0, driver.sources),
    }
}
