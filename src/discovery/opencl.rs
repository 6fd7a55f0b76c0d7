//! OpenCL devices of every platform, GPUs first. A device's providers share one context.

use usmpool_providers::opencl::{self, OpenClContext, OpenClDevice, OpenClMemory, OpenClProvider};
use usmpool_providers::{ProviderBuilder, ProviderHandle, Result};

use super::{DeviceClass, DeviceReport, Driver, Source, names_on, pick};

/// The memory of each source, in order.
const MEMORIES: [OpenClMemory; 5] = {
    use OpenClMemory::*;
    [UsmDevice, UsmHost, UsmShared, SvmCoarse, SvmFine]
};

pub(super) const DRIVER: Driver = Driver {
    name: "opencl",
    sources: &[
        Source::new("opencl-usm", |number| open(number, MEMORIES[0])),
        Source::new("opencl-usm-host", |number| open(number, MEMORIES[1])),
        Source::new("opencl-usm-shared", |number| open(number, MEMORIES[2])),
        Source::new("opencl-svm", |number| open(number, MEMORIES[3])),
        Source::new("opencl-svm-fine", |number| open(number, MEMORIES[4])),
    ],
    devices: || {
        Ok(opencl::devices()?
            .into_iter()
            .enumerate()
            .map(report)
            .collect())
    },
};

fn open(number: usize, memory: OpenClMemory) -> Result<ProviderBuilder> {
    let context = OpenClContext::shared(pick(DRIVER.name, &opencl::devices()?, number)?)?;
    Ok(ProviderHandle::builder(OpenClProvider::new(
        &context, memory,
    )?))
}

fn report((number, device): (usize, OpenClDevice)) -> DeviceReport {
    let sources = DRIVER.sources.iter().zip(MEMORIES);
    let offered = sources.filter(|(_, memory)| device.offers.contains(memory));
    DeviceReport {
        providers: names_on(number, offered.map(|(source, _)| source)),
        class: match device.is_gpu {
            true => DeviceClass::of_gpu(device.integrated),
            false => DeviceClass::Other,
        },
        memory: device.memory,
        name: device.name,
        driver: device.driver,
    }
}
