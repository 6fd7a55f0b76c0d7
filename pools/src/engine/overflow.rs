//! When a request may have host memory, and when that memory goes again.

#![forbid(unsafe_code)]

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use usmpool_providers::{Address, Error, ErrorKind, Result};

use super::recovery::Need;
use super::{CUSTOM, PoolCore};
use crate::base::{HostUse, Range, Sweep};
use crate::pool::{Arena, Proxy, Request, SlabPool};
use crate::stream::HostWait;

/// Recovery waits for the device and empties every cache, which is too dear for each request of a spike. Once it
/// has been in vain, this many requests may go straight to host memory that the pool holds.
const REQUESTS_PER_RECOVERY: u32 = 1024;

/// What a pool remembers of its recent overflow.
#[derive(Default)]
pub(super) struct Spike {
    /// How many more requests may skip recovery.
    skips: AtomicU32,
    /// Whether a request has overflowed since the last sweep.
    is_recent: AtomicBool,
    pub move_back_due: AtomicBool,
}

impl PoolCore {
    pub(super) fn arena(&self) -> Option<&Arena> {
        let pool: &dyn Any = &*self.pool;
        Some(&pool.downcast_ref::<SlabPool<Arena>>()?.source)
    }

    pub fn set_overflow(&self, most: u64) -> Result<()> {
        if most != 0 && self.kind == CUSTOM {
            return Err(Error::unsupported("overflow", "a custom pool"));
        }
        if most != 0 {
            self.backing.provider().host_memory()?;
        }
        let overflow = &self.backing.overflow;
        overflow.limit.set(Some(most));
        // A failure has been counted, and the limit holds for growth either way.
        let _ = self.release_overflow(overflow.bytes().saturating_sub(most));
        Ok(())
    }

    /// `large` is the request to the heap of large blocks, if it is for a stream.
    #[cold]
    pub(super) fn allocate_on_host(
        &self,
        size: u64,
        align: u64,
        large: Option<Request>,
        host: HostUse,
    ) -> Result<Address> {
        match self.arena() {
            Some(arena) => arena.overflow(
                &large.unwrap_or_else(|| arena.large.request(size, align)),
                host,
            ),
            None if host == HostUse::Grow => {
                // A block that `disjoint` passes through is still as aligned as its smallest.
                let align = align.max(self.classes.smallest());
                let backing = self.backing.clone();
                Proxy { backing }.allocate_on_host(size, align)
            }
            None => Err(self.backing.overflow.refusal(size)),
        }
    }

    /// Serves a request in the middle of a spike, unless reclaiming idle memory could.
    pub(super) fn continue_overflow<T>(
        &self,
        size: u64,
        attempt: &impl Fn(Need) -> Result<T>,
    ) -> Option<T> {
        let overflow = &self.backing.overflow;
        if !(1..=overflow.most()).contains(&overflow.bytes()) {
            return None;
        }
        let fewer = |skips: u32| skips.checked_sub(1);
        self.spike
            .skips
            .fetch_update(Relaxed, Relaxed, fewer)
            .ok()?;
        attempt(Need::Exact).ok().or_else(|| {
            let granted =
                (!self.could_reclaim(size)).then(|| attempt(Need::Host(HostUse::Reuse)).ok())??;
            self.spike.is_recent.store(true, Relaxed);
            Some(granted)
        })
    }

    /// Whether this pool and its siblings have `size` bytes idle within its limit. Unlike `fits`, it drains no cache.
    pub(super) fn could_reclaim(&self, size: u64) -> bool {
        let provider = self.backing.provider();
        let size = size.max(provider.info().page_size);
        size <= self.backing.room_without(self.streams.idle_bytes())
            && size <= provider.room_after_reclaim()
    }

    /// The last step for a request that recovery could not serve, and that got `refusal`.
    pub(super) fn overflow_or_refuse<T>(
        &self,
        refusal: Error,
        attempt: &impl Fn(Need) -> Result<T>,
    ) -> Result<T> {
        // A refusal with no figures is for want of memory for the pool's own tables.
        let Some(&shortage) = refusal
            .shortage()
            .filter(|_| self.backing.overflow.most() != 0)
        else {
            return Err(refusal);
        };
        let mut outcome = attempt(Need::Host(HostUse::Grow));
        // Idle host memory may be in the wrong sizes, or out of the stream's reach.
        if outcome.as_ref().is_err_and(Error::is_shortage)
            && self.release_overflow(u64::MAX).unwrap_or(0) != 0
        {
            outcome = attempt(Need::Host(HostUse::Grow));
        }
        match outcome {
            Ok(granted) => {
                self.spike.skips.store(REQUESTS_PER_RECOVERY, Relaxed);
                self.spike.is_recent.store(true, Relaxed);
                Ok(granted)
            }
            Err(error) if error.is_shortage() || error.kind() == ErrorKind::TooLarge => {
                let name = self.backing.name();
                let message = format_args!(
                    "pool {name:?} is out of device memory and can't overflow ({error})"
                );
                let explained = Error::new(refusal.kind(), message).with_shortage(shortage);
                Err(match refusal.native() {
                    Some(native) => explained.with_native(native.call, native.code),
                    None => explained,
                })
            }
            Err(error) => Err(error),
        }
    }

    pub(super) fn trim_overflow(&self, keep: u64) -> Result<u64> {
        self.release_overflow(self.backing.cached().saturating_sub(keep))
    }

    /// Returns at least `bytes` of idle host memory if there is that much, and says how much.
    fn release_overflow(&self, bytes: u64) -> Result<u64> {
        let before = self.backing.overflow.bytes();
        if before == 0 || bytes == 0 || self.backing.is_capturing() {
            return Ok(0);
        }
        self.streams.poll(HostWait::Allowed);
        // A slab that came from the user's reserve may be on the host. This returns the empty ones to their heap.
        self.pool.trim(u64::MAX)?;
        self.arena()
            .map(|arena| arena.release_overflow_bytes(bytes))
            .transpose()?;
        Ok(before.saturating_sub(self.backing.overflow.bytes()))
    }

    pub(super) fn decay_overflow(&self, sweep: &Sweep) {
        let is_over = !self.spike.is_recent.swap(false, Relaxed);
        let arena = self.arena().filter(|_| self.backing.overflow.bytes() != 0);
        let is_due = arena.is_some_and(|arena| {
            // Failures have been counted, and the memory stays for the next sweep.
            let _ = arena.release_overflow(|_, idleness| idleness.has_expired(sweep));
            is_over && arena.uses_host_chunks()
        });
        self.spike.move_back_due.store(is_due, Relaxed);
    }

    pub fn is_move_back_due(&self) -> bool {
        self.spike.move_back_due.load(Relaxed)
    }

    /// How much of a block, or of one byte, is on the host.
    pub fn bytes_on_host(&self, range: Range) -> u64 {
        if self.backing.is_in_host_region(range.address) {
            return range.size;
        }
        let heap = self
            .heap
            .as_ref()
            .filter(|_| self.backing.overflow.bytes() != 0);
        heap.map_or(0, |heap| heap.bytes_on_host(range))
    }
}
