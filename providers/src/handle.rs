//! A shared provider with its checks, accounts, limit and budget.
#![allow(unused_variables, missing_docs, clippy::missing_safety_doc)]

use std::sync::{Arc, Weak};

use crate::{Address, Chunk, FreePolicy, Provider, ProviderInfo, Result};

/// How far a reclaim may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Release what is idle now, without waiting for the device.
    Idle,
    /// Also wait for pending frees.
    Wait,
}

/// A pool, as a budget sees it.
pub trait Reclaim: Send + Sync {
    /// Returns about `bytes` of idle memory to the provider, and says how many. Never allocates.
    fn reclaim(&self, bytes: u64, effort: Effort) -> u64;
    /// The bytes that `reclaim` could release now, as far as can be told without doing it.
    fn reclaimable(&self) -> u64;
}

/// Keeps a pool on its provider's and its budget's lists until dropped.
pub struct Registration;

/// A shared provider.
#[derive(Clone)]
pub struct ProviderHandle(Arc<dyn Provider>);

impl ProviderHandle {
    /// With default settings. `ProviderHandle::builder(provider)` sets name, limit, policy and so on.
    pub fn new(provider: impl Provider) -> Result<Self> {
        Ok(Self(Arc::new(provider)))
    }
    pub fn info(&self) -> &ProviderInfo {
        self.0.info()
    }
    pub fn name(&self) -> &str {
        todo!()
    }
    /// The back end, if it is a `P`.
    pub fn backend<P: Provider>(&self) -> Option<&P> {
        todo!()
    }
    /// The back end.
    pub fn provider(&self) -> &dyn Provider {
        &*self.0
    }
    /// The largest single request that could ever succeed, given relaxed limits and capacity. One atomic load.
    pub fn largest_request(&self) -> u64 {
        todo!()
    }
    /// Refuses what can never succeed: size 0, a bad alignment (0 is the default), too large. Calls no driver.
    pub fn check(&self, size: u64, align: u64) -> Result<()> {
        todo!()
    }
    /// For programs: `try_allocate`, reclaiming and running the hook before it refuses.
    pub fn allocate(&self, size: u64, align: u64) -> Result<Address> {
        todo!()
    }
    /// For pools: one attempt, no reclaim. A refusal carries `OutOfMemory` with request, limit and cause.
    pub fn try_allocate(&self, size: u64, align: u64) -> Result<Address> {
        todo!()
    }
    /// Frees under the current policy. After an error the memory is still allocated and charged.
    pub unsafe fn free(&self, address: Address, size: u64) -> Result<()> {
        todo!()
    }
    /// Frees memory whose events have completed, without the policy's wait.
    pub unsafe fn free_finished(&self, address: Address, size: u64) -> Result<()> {
        todo!()
    }
    pub fn split(&self, address: Address, size: u64, first: u64) -> Result<()> {
        todo!()
    }
    pub fn merge(&self, low: Address, high: Address, size: u64) -> Result<()> {
        todo!()
    }
    pub fn free_policy(&self) -> FreePolicy {
        todo!()
    }
    /// Bytes that the limit and the budget still allow, with nothing reclaimed.
    pub fn room(&self) -> u64 {
        todo!()
    }
    /// The provider's hard limit.
    pub fn limit(&self) -> Option<u64> {
        todo!()
    }
    /// Puts a pool on the lists.
    pub fn register(&self, pool: Weak<dyn Reclaim>) -> Registration {
        todo!()
    }
    /// Asks the pools whose memory would help (this provider's, and its device's) for `bytes`; with `Effort::Wait`
    /// it also finishes deferred frees. Returns the bytes released. It never recurses.
    pub fn release(&self, bytes: u64, effort: Effort) -> u64 {
        todo!()
    }
    /// Runs the runtime's hook, which says whether it freed anything. It never recurses.
    pub fn run_pressure_hook(&self, bytes: u64) -> bool {
        todo!()
    }

    /// The granularity of virtual memory, if the provider has it.
    pub fn virtual_granularity(&self) -> Option<u64> {
        todo!()
    }
    pub fn reserve_range(&self, size: u64) -> Result<Address> {
        todo!()
    }
    pub unsafe fn release_range(&self, address: Address, size: u64) -> Result<()> {
        todo!()
    }
    /// Charges, creates and maps a chunk; one provider call. Rolls back on failure.
    pub unsafe fn map_new(&self, address: Address, size: u64) -> Result<Chunk> {
        todo!()
    }
    /// Maps a chunk that `unmap` left; one provider call.
    pub unsafe fn map(&self, address: Address, size: u64, chunk: Chunk) -> Result<()> {
        todo!()
    }
    /// Unmaps, and keeps the chunk and its charge; one provider call.
    pub unsafe fn unmap(&self, address: Address, size: u64) -> Result<()> {
        todo!()
    }
    /// Destroys an unmapped chunk and ends its charge; counted with its `unmap`, not again.
    pub unsafe fn destroy_chunk(&self, chunk: Chunk, size: u64) -> Result<()> {
        todo!()
    }
    /// The free policy's wait, before a batch of `unmap`s that no event vouches for.
    pub fn wait_before_unmap(&self) -> Result<()> {
        todo!()
    }
}
