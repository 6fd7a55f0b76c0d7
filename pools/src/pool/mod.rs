//! The trait that every pool implements, and the built-in pools.

mod arena;
mod custom;
mod disjoint;
mod proxy;
mod slab;

use std::any::Any;

use usmpool_ctl::Knobs;
use usmpool_providers::{Address, Error, Result};

use crate::base::{BucketStats, Range, Sweep, not_a_block};
use crate::sync::ForkGuards;
pub use arena::ArenaParams;
pub(crate) use arena::{Arena, ArenaHeap, Outlook, PARAMS as ARENA_PARAMS, Piece, Pieces, Request};
pub(crate) use custom::Custom;
pub(crate) use disjoint::{Disjoint, PARAMS as DISJOINT_PARAMS};
pub use disjoint::{DisjointParams, SharedLimit};
pub(crate) use proxy::Proxy;
pub(crate) use slab::{SlabPool, SlabSource};

/// A way to divide a provider's memory into blocks.
///
/// Programs use a pool through a [`PoolHandle`](crate::PoolHandle), which checks arguments, recovers
/// from out-of-memory and orders frees on streams. The pool takes its memory from a
/// [`Backing`](crate::Backing), and reports each block to it.
///
/// # Safety
///
/// A block must be as long and as aligned as asked for, overlap no other live or parked block, and stay
/// valid until it is freed.
pub unsafe trait Pool: Any + Send + Sync {
    /// Allocates. `size` is not zero and within the provider's largest request; `align` is a power of
    /// two, or zero for the pool's default.
    fn allocate(&self, size: u64, align: u64) -> Result<Address>;

    /// Frees a live block. Any other address must be refused, and change nothing.
    ///
    /// # Safety
    ///
    /// Nothing uses the block any more.
    unsafe fn free(&self, address: Address) -> Result<()>;

    /// The live block that holds `address`, with its usable size.
    fn block_at(&self, address: Address) -> Option<Range>;

    /// The usable size of the live block that starts at `address`.
    fn usable_size(&self, address: Address) -> Option<u64> {
        self.block_at(address)
            .filter(|block| block.address == address)
            .map(|block| block.size)
    }

    /// Makes a live block hold `size` bytes without moving it, if it can.
    fn resize(&self, _address: Address, _size: u64) -> bool {
        false
    }

    /// Returns idle memory to the provider, until at most `keep` bytes are cached or none is idle.
    fn trim(&self, keep: u64) -> Result<()>;

    /// The last try before out-of-memory: searches everywhere, and takes no more than it must.
    fn allocate_exact(&self, size: u64, align: u64) -> Result<Address> {
        self.allocate(size, align)
    }

    /// The usable size that a request would get from new memory.
    fn block_size(&self, size: u64, _align: u64) -> u64 {
        size
    }

    /// Whether a new block came straight from the provider, so that nothing has written to it.
    fn passes_through(&self, _address: Address) -> bool {
        false
    }

    /// Sets a live block aside while the device finishes with it, and returns its usable size. A
    /// second free is refused whether or not the pool overrides this.
    fn park(&self, address: Address) -> Result<u64> {
        self.usable_size(address)
            .ok_or_else(|| not_a_block(address))
    }

    /// Makes a parked block live again.
    fn unpark(&self, _address: Address) -> Result<()> {
        Ok(())
    }

    /// Frees a parked block.
    ///
    /// # Safety
    ///
    /// The device has finished with the block.
    unsafe fn free_parked(&self, address: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.free(address) }
    }

    /// Returns memory that has been idle for the sweep's window.
    fn decay(&self, _sweep: &Sweep) {}

    /// Takes `bytes` from the provider now, for later requests.
    fn reserve(&self, _bytes: u64) -> Result<()> {
        Err(Error::unsupported(
            "reserving memory",
            "a pool that caches nothing",
        ))
    }

    /// The largest block that could be allocated with no call to the provider.
    fn largest_free(&self) -> u64 {
        0
    }

    /// Whether [`allocate_exact`](Self::allocate_exact) would succeed with no new memory.
    fn can_serve(&self, size: u64) -> bool {
        size <= self.largest_free()
    }

    /// About how many bytes [`trim`](Self::trim) could return now.
    fn idle_bytes(&self) -> u64 {
        0
    }

    /// The most bytes that thread caches can hold, however many threads there are.
    fn thread_cache_bound(&self) -> u64 {
        0
    }

    /// The statistics of each size class.
    fn buckets(&self) -> Vec<BucketStats> {
        Vec::new()
    }

    /// The pool's own paths in ctl.
    fn knobs(&self) -> Knobs<'_> {
        Knobs::none()
    }

    /// Checks the pool's invariants, while no other call is in progress.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Takes the locks of a built-in pool.
    #[doc(hidden)]
    fn lock_for_fork(&'static self, _guards: &mut ForkGuards) {}
}
