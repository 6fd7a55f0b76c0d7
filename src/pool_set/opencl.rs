//! The pools of an OpenCL context.

use usmpool_providers::opencl::OpenClMemory::{
    self, SvmCoarse, SvmFine, UsmDevice, UsmHost, UsmShared,
};
use usmpool_providers::opencl::{OpenClContext, OpenClProvider};
use usmpool_providers::{Error, ErrorKind, ProviderHandle, Result};

use super::builder::{Role, no_devices};
use super::{DeviceId, DevicePools, PoolSet, PoolSetBuilder};

impl From<&OpenClContext> for DeviceId {
    fn from(context: &OpenClContext) -> Self {
        context.device().as_raw().into()
    }
}

impl PoolSetBuilder<'_> {
    /// Makes the pools of one `cl_context`, adopted once for each device or sub-device. They use
    /// Intel's USM where the device has it, and otherwise SVM: coarse-grained for device memory,
    /// fine-grained for the rest.
    pub fn opencl(self, contexts: &[OpenClContext]) -> Result<PoolSet> {
        let maker = self.start()?;
        let first = contexts.first().ok_or_else(no_devices)?;
        if contexts
            .iter()
            .any(|context| context.as_raw() != first.as_raw())
        {
            let message = "the devices of a pool set must be in one OpenCL context";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let pools_of = |(number, context): (usize, &OpenClContext)| {
            Ok(DevicePools {
                id: context.into(),
                device: maker.pool(
                    Role::Device(number),
                    provider(context, UsmDevice, SvmCoarse)?,
                    false,
                )?,
                shared: maker
                    .pool_if_offered(Role::Shared(number), provider(context, UsmShared, SvmFine))?,
                shared_read_only: None,
            })
        };
        Ok(PoolSet {
            host: maker.pool_if_offered(Role::Host, provider(first, UsmHost, SvmFine))?,
            devices: contexts
                .iter()
                .enumerate()
                .map(pools_of)
                .collect::<Result<_>>()?,
            set_peer_access,
        })
    }
}

fn provider(
    context: &OpenClContext,
    usm: OpenClMemory,
    svm: OpenClMemory,
) -> Result<OpenClProvider> {
    let has_usm = context.device().offers.contains(&usm);
    OpenClProvider::new(context, if has_usm { usm } else { svm })
}

fn set_peer_access(owner: &ProviderHandle, _peer: &ProviderHandle, _on: bool) -> Result<()> {
    Err(Error::unsupported(
        "control of peer access",
        &owner.info().driver,
    ))
}
