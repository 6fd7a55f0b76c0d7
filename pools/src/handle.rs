//! The handle through which programs use a pool.

use std::any::Any;
use std::fmt;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use usmpool_ctl::Node;
use usmpool_providers::{Address, Error, ErrorKind, ProviderHandle, Result};

use crate::front::Front;
use crate::keeper::Handles;
use crate::pool::not_a_block;
use crate::{Backing, BucketStats, Leak, Pool, PoolStats, Range};

/// A shared pool. It is destroyed, and its memory returned, when the last handle and the last
/// [`Block`](crate::Block) are dropped.
///
/// Sizes are in bytes and never zero. An alignment is a power of two, or zero for the pool's default.
#[derive(Clone)]
pub struct PoolHandle(pub(crate) Arc<Handles>);

impl PoolHandle {
    #[inline(always)]
    pub(crate) fn front(&self) -> &Front {
        &self.0.front
    }

    pub(crate) fn backing(&self) -> &Backing {
        &self.front().backing
    }

    /// Allocates a block that the caller must free.
    #[inline]
    pub fn allocate_raw(&self, size: u64, align: u64) -> Result<Address> {
        self.front().allocate(size, align)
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
        unsafe { self.front().free(address) }
    }

    /// The size of the live block that starts at `address`. It is at least what was asked for, and does
    /// not change.
    #[inline]
    pub fn usable_size(&self, address: Address) -> Result<u64> {
        self.front()
            .pool
            .usable_size(address)
            .ok_or_else(|| not_a_block(address))
    }

    /// The live block that holds `address`.
    #[inline]
    pub fn block_at(&self, address: Address) -> Option<Range> {
        self.front().pool.block_at(address)
    }

    /// Returns idle memory to the provider until at most `keep` bytes are cached, and says how much.
    pub fn trim(&self, keep: u64) -> Result<u64> {
        self.front().trim(keep)
    }

    /// Returns at least `bytes` of idle memory if there is that much, and says how much.
    pub fn release(&self, bytes: u64) -> Result<u64> {
        self.front().release(bytes)
    }

    /// Takes memory ahead, so that `bytes` can be allocated with no driver call. It decays like any idle
    /// memory, unless [`set_floor`](Self::set_floor) keeps it.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        self.front().reserve(bytes)
    }

    /// Whether a request for `size` bytes would succeed now, if need be by releasing idle memory. It
    /// allocates and releases nothing.
    pub fn fits(&self, size: u64) -> bool {
        let (front, provider) = (self.front(), self.provider());
        let room = || {
            front
                .backing
                .room()
                .saturating_add(front.idle_bytes())
                .min(provider.room_after_reclaim())
        };
        provider.check(size, 0).is_ok() && (size <= front.pool.largest_free() || size <= room())
    }

    /// The statistics.
    pub fn stats(&self) -> PoolStats {
        self.front().stats()
    }

    /// The statistics of each size class.
    pub fn buckets(&self) -> Vec<BucketStats> {
        self.front().pool.buckets()
    }

    /// The driver allocations and the mapped chunks that the pool holds.
    pub fn regions(&self) -> Vec<Range> {
        let mut regions = self.backing().regions();
        regions.extend(
            self.front()
                .heap
                .iter()
                .flat_map(|heap| heap.backed_ranges()),
        );
        regions
    }

    /// The most bytes that the pool's thread caches can hold, however many threads there are.
    pub fn thread_cache_bound(&self) -> u64 {
        self.front().pool.thread_cache_bound()
    }

    /// Sets every peak to the current value.
    pub fn reset_peaks(&self) {
        self.backing().lanes.reset_peaks();
    }

    /// The hard limit on bytes held.
    pub fn limit(&self) -> Option<u64> {
        self.backing().limit()
    }

    /// Sets the hard limit on bytes held, and releases idle memory above it. Live blocks stay.
    pub fn set_limit(&self, limit: Option<u64>) {
        self.front().set_limit(limit);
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
        self.front().sweep(false);
    }

    /// The user's own number, which [`owner_of`](crate::owner_of) finds from any address.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.backing().identity.tag.load(Acquire)
    }

    /// Sets the tag.
    pub fn set_tag(&self, tag: u64) {
        self.backing().identity.tag.store(tag, Release);
    }

    /// The name in ctl.
    pub fn name(&self) -> &str {
        self.backing().name()
    }

    /// A number that no other pool or provider has.
    pub fn id(&self) -> u64 {
        self.backing().identity.id()
    }

    /// `arena`, `disjoint`, `proxy` or `custom`.
    pub fn kind(&self) -> &'static str {
        self.front().kind
    }

    /// The provider.
    #[inline]
    pub fn provider(&self) -> &ProviderHandle {
        self.front().backing.provider()
    }

    /// The user's own pool, if it is a `P`.
    pub fn custom<P: Pool>(&self) -> Option<&P> {
        (&*self.front().pool as &dyn Any).downcast_ref()
    }

    /// This pool's part of the ctl tree.
    pub fn ctl(&self) -> &dyn Node {
        &*self.0.hold.keeper.gate
    }

    /// Checks the pool's invariants, while no other call is in progress.
    pub fn check(&self) -> Result<()> {
        self.front().check()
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
        let keeper = Arc::clone(&self.0.hold.keeper);
        drop(self);
        let keeper = Arc::try_unwrap(keeper).map_err(shared)?;
        Ok(keeper.front.leak())
    }
}

impl PartialEq for PoolHandle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.front, &other.0.front)
    }
}

impl Eq for PoolHandle {}

impl fmt::Debug for PoolHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} pool {:?} #{}", self.kind(), self.name(), self.id())
    }
}
