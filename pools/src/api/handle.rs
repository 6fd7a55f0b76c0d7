//! The handle through which programs use a pool.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use usmpool_ctl::Node;
use usmpool_providers::{Address, Error, ErrorKind, ProviderHandle, Result};

use super::lifetime::Handles;
use crate::backing::Backing;
use crate::base::{BucketStats, Leak, PoolStats, Range, not_a_block};
use crate::engine::PoolCore;
use crate::pool::{Custom, Pool};

/// A shared pool. It is destroyed, and its memory returned, when the last handle and the last
/// [`Block`](crate::Block) are dropped.
///
/// Sizes are in bytes and never zero. An alignment is a power of two, or zero for the pool's default.
#[derive(Clone)]
pub struct PoolHandle(pub(super) Arc<Handles>);

impl PoolHandle {
    #[inline(always)]
    pub(crate) fn core(&self) -> &PoolCore {
        &self.0.core
    }

    pub(crate) fn backing(&self) -> &Backing {
        &self.core().backing
    }

    /// Allocates a block that the caller must free.
    #[inline]
    pub fn allocate_raw(&self, size: u64, align: u64) -> Result<Address> {
        self.core().allocate(size, align)
    }

    /// Frees a block that the device has finished with. Any address but that of one of this pool's live
    /// blocks is refused, and changes nothing.
    ///
    /// # Safety
    ///
    /// The caller owns the block, and nothing uses it any more but streams named to
    /// [`record_use`](Self::record_use).
    #[inline]
    pub unsafe fn free(&self, address: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.core().free(address) }
    }

    /// Allocates a block of zeros, where the host can touch the memory.
    pub fn allocate_zeroed_raw(&self, size: u64, align: u64) -> Result<Address> {
        self.core().allocate_zeroed(size, align)
    }

    /// Changes the size of a block and keeps its contents, where the host can touch the memory. A block
    /// that moves has the default alignment. After an error the old block is as it was.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    #[inline]
    pub unsafe fn reallocate(&self, address: Address, size: u64) -> Result<Address> {
        // SAFETY: the caller's promise.
        unsafe { self.core().reallocate(address, size, 0) }
    }

    /// The size of the live block that starts at `address`. It is at least what was asked for, and does
    /// not change.
    #[inline]
    pub fn usable_size(&self, address: Address) -> Result<u64> {
        self.core()
            .pool
            .usable_size(address)
            .ok_or_else(|| not_a_block(address))
    }

    /// The live block that holds `address`.
    #[inline]
    pub fn block_at(&self, address: Address) -> Option<Range> {
        self.core().pool.block_at(address)
    }

    /// Returns idle memory to the provider until at most `keep` bytes are cached, and says how much.
    pub fn trim(&self, keep: u64) -> Result<u64> {
        self.core().trim(keep)
    }

    /// Returns at least `bytes` of idle memory if there is that much, and says how much.
    pub fn release(&self, bytes: u64) -> Result<u64> {
        self.core().release(bytes)
    }

    /// Takes memory ahead, so that `bytes` can be allocated with no driver call. It decays like any idle
    /// memory, unless [`set_floor`](Self::set_floor) keeps it.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        self.core().reserve(bytes)
    }

    /// Whether a request for `size` bytes would succeed now without overflow, if need be by waiting for the device
    /// and releasing idle memory. It allocates, releases and waits for nothing.
    pub fn fits(&self, size: u64) -> bool {
        self.core().fits(size)
    }

    /// The statistics. While memory is pending, it asks the streams and events how far they are.
    pub fn stats(&self) -> PoolStats {
        self.core().stats()
    }

    /// The same but for `pending`, which is zero here. It takes no lock and calls no driver.
    pub fn counters(&self) -> PoolStats {
        self.core().counters()
    }

    /// The statistics of each size class.
    pub fn buckets(&self) -> Vec<BucketStats> {
        self.core().pool.buckets()
    }

    /// The driver allocations and the mapped chunks that the pool holds.
    pub fn regions(&self) -> Vec<Range> {
        let mut regions = self.backing().regions();
        regions.extend(
            self.core()
                .heap
                .iter()
                .flat_map(|heap| heap.backed_ranges()),
        );
        regions
    }

    /// The most bytes that the pool's thread caches can hold, however many threads there are.
    pub fn thread_cache_bound(&self) -> u64 {
        self.core().pool.thread_cache_bound()
    }

    /// Sets every peak to the current value.
    pub fn reset_peaks(&self) {
        self.core().reset_peaks();
    }

    /// The hard limit on bytes held.
    pub fn limit(&self) -> Option<u64> {
        self.backing().limit()
    }

    /// Sets the hard limit on bytes held, and releases idle memory above it. Live blocks stay.
    pub fn set_limit(&self, limit: Option<u64>) {
        self.core().set_limit(limit);
    }

    /// Sets how many bytes decay leaves the pool holding.
    pub fn set_floor(&self, bytes: u64) {
        self.backing().schedule.floor.store(bytes, Relaxed);
    }

    /// Sets how long memory stays idle before it is returned, or `None` for ever.
    pub fn set_decay(&self, window: Option<Duration>) {
        self.backing().schedule.set_window(window);
    }

    /// Runs decay now. Allocations do so by themselves; this is for a program that has gone quiet.
    pub fn decay(&self) {
        self.core().sweep();
    }

    /// The user's own number, which [`owner_of`](crate::owner_of) finds from any address.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.backing().record.tag.load(Acquire)
    }

    /// Sets the tag.
    pub fn set_tag(&self, tag: u64) {
        self.backing().record.tag.store(tag, Release);
    }

    /// The name in ctl.
    pub fn name(&self) -> &str {
        self.backing().name()
    }

    /// A number that no other pool or provider has.
    pub fn id(&self) -> u64 {
        self.backing().record.id()
    }

    /// `arena`, `disjoint`, `proxy` or `custom`.
    pub fn kind(&self) -> &'static str {
        self.core().kind
    }

    /// The provider.
    #[inline]
    pub fn provider(&self) -> &ProviderHandle {
        self.core().backing.provider()
    }

    /// The user's own pool, if it is a `P`.
    pub fn custom<P: Pool>(&self) -> Option<&P> {
        let pool: &dyn Any = &*self.core().pool;
        Some(&pool.downcast_ref::<Custom<P>>()?.inner)
    }

    /// This pool's part of the ctl tree.
    pub fn ctl(&self) -> &dyn Node {
        self.core()
    }

    /// Checks the pool's invariants, while no other call is in progress.
    pub fn check(&self) -> Result<()> {
        self.core().check()
    }

    /// Destroys the pool, and says what was still live. It is an error, and only drops this handle, if
    /// other handles or blocks remain.
    pub fn close(self) -> Result<Leak> {
        let shared = |_| {
            Error::new(
                ErrorKind::InvalidArgument,
                "the pool has other handles or blocks, and lives until they are dropped",
            )
        };
        let owner = Arc::clone(&self.0.reference.owner);
        drop(self);
        let owner = Arc::try_unwrap(owner).map_err(shared)?;
        Ok(owner.core.leak())
    }
}

impl PartialEq for PoolHandle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.core, &other.0.core)
    }
}

impl Eq for PoolHandle {}

impl fmt::Debug for PoolHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} pool {:?} #{}", self.kind(), self.name(), self.id())
    }
}
