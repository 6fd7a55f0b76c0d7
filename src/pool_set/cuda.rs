//! The pools of some CUDA contexts.

use usmpool_providers::cuda::{CudaContext, CudaProvider};
use usmpool_providers::{Error, MemoryKind, ProviderHandle, Result};

use super::builder::{Role, no_devices};
use super::{DeviceId, DevicePools, PoolSet, PoolSetBuilder};

impl From<&CudaContext> for DeviceId {
    fn from(context: &CudaContext) -> Self {
        context.as_raw().into()
    }
}

impl PoolSetBuilder<'_> {
    /// Makes the pools of one context for each device. Host memory is pinned in the first.
    pub fn cuda(self, contexts: &[CudaContext]) -> Result<PoolSet> {
        let maker = self.start()?;
        let pinned = CudaProvider::new(contexts.first().ok_or_else(no_devices)?, MemoryKind::Host);
        let pools_of = |(number, context): (usize, &CudaContext)| {
            let provider = |kind| CudaProvider::new(context, kind);
            Ok(DevicePools {
                id: context.into(),
                device: maker.pool(Role::Device(number), provider(MemoryKind::Device)?, false)?,
                shared: maker
                    .pool_if_offered(Role::Shared(number), provider(MemoryKind::Shared))?,
                shared_read_only: None,
            })
        };
        Ok(PoolSet {
            host: maker.pool_if_offered(Role::Host, pinned)?,
            devices: contexts
                .iter()
                .enumerate()
                .map(pools_of)
                .collect::<Result<_>>()?,
            set_peer_access,
        })
    }
}

fn set_peer_access(owner: &ProviderHandle, peer: &ProviderHandle, on: bool) -> Result<()> {
    match [owner, peer].map(ProviderHandle::backend::<CudaProvider>) {
        [Some(owner), Some(peer)] if on => owner.enable_peer_access(peer.context()),
        _ => Err(Error::unsupported(
            "ending peer access",
            &owner.info().driver,
        )),
    }
}
