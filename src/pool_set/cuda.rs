//! The pools of some CUDA contexts.

use usmpool_providers::cuda::{CudaContext, CudaProvider};
use usmpool_providers::{Error, ProviderHandle, Result};

use super::{DeviceId, PoolSet, PoolSetBuilder};

impl From<&CudaContext> for DeviceId {
    fn from(context: &CudaContext) -> Self {
        context.as_raw().into()
    }
}

impl PoolSetBuilder<'_> {
    /// Makes the pools of one context for each device. Host memory is pinned in the first.
    pub fn cuda(self, contexts: &[CudaContext]) -> Result<PoolSet> {
        self.start()?
            .set_of(contexts, CudaProvider::new, set_peer_access)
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
