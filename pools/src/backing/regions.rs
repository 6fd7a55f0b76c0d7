//! A pool's regions: its allocations from the provider, each listed here and in the page map.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;

use usmpool_providers::{Address, Error, ErrorKind, ProviderHandle, Result};

use super::Backing;
use crate::base::{Evidence, Home, Range};
use crate::pagemap::{Form, REGIONS, Region, RegionSpan};

/// The group of a region that no pool knows of. It is above those of heaps and buckets.
const STRAY: u16 = u16::MAX - 1;

/// Hears of regions that are about to go. It is called with no lock held.
pub(crate) trait RegionWatcher: Any + Send + Sync {
    /// The region is about to be freed.
    fn end(&self, provider: &ProviderHandle, region: RegionSpan);

    /// The region is about to be split or merged.
    fn suspend(&self, provider: &ProviderHandle, region: RegionSpan);

    /// The regions with the serial numbers `suspended` have become `successors`.
    fn inherit(&self, suspended: &[u64], successors: &[RegionSpan]);
}

impl Backing {
    /// Takes memory from the provider, in one attempt.
    pub fn allocate(&self, size: u64, align: u64) -> Result<Address> {
        Ok(self
            .acquire(Home::Device, size, align, |_| ())?
            .range()
            .address)
    }

    /// Returns one whole allocation. After an error it is still held.
    ///
    /// # Safety
    ///
    /// Nothing uses the memory, and no other thread frees, splits or merges it during the call.
    pub unsafe fn free(&self, address: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.release(self.region_starting(address)?, Evidence::UsersWord) }
    }

    /// The allocation that holds `address`.
    pub fn allocation_at(&self, address: Address) -> Option<Range> {
        Some(REGIONS.owned(address, self.record)?.range())
    }

    /// Makes two allocations of one, the first of `first` bytes, if the provider can.
    ///
    /// # Safety
    ///
    /// No other thread frees, splits or merges it during the call.
    pub unsafe fn split(&self, address: Address, first: u64) -> Result<()> {
        let whole = self.region_starting(address)?;
        let size = whole.size();
        if first == 0 || first >= size {
            let message = format_args!("can't split {size} bytes at {first}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let low = Range {
            address,
            size: first,
        };
        let high = Range {
            address: address.offset(first),
            size: size - first,
        };
        self.reshape([whole], [low, high], || {
            self.provider.split(address, size, first)
        })
    }

    /// Makes one allocation of two adjacent ones, if the provider can.
    ///
    /// # Safety
    ///
    /// No other thread frees, splits or merges either during the call.
    pub unsafe fn merge(&self, low: Address, high: Address) -> Result<()> {
        let (first, second) = (self.region_starting(low)?, self.region_starting(high)?);
        if low.offset(first.size()) != high {
            let message = format_args!("{low} does not end at {high}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let size = first.size() + second.size();
        let whole = Range { address: low, size };
        self.reshape([first, second], [whole], || {
            self.provider.merge(low, high, size)
        })
    }

    /// Replaces regions by others that cover the same bytes, if `tell_provider` succeeds.
    fn reshape<const OLD: usize, const NEW: usize>(
        &self,
        old: [RegionSpan; OLD],
        new: [Range; NEW],
        tell_provider: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let footprint = |ranges: &[Range]| {
            ranges
                .iter()
                .map(|it| self.provider.footprint(it.size))
                .sum()
        };
        let (serials, before) = (
            old.map(|it| it.serial()),
            footprint(&old.map(|it| it.range())),
        );
        for (watcher, region) in self.watcher.get().into_iter().cycle().zip(old) {
            watcher.suspend(&self.provider, region);
        }
        tell_provider()?;
        self.recharge(before, footprint(&new));
        old.into_iter().for_each(|region| self.forget(region));
        let mut successors = [old[0]; NEW];
        for (successor, range) in successors.iter_mut().zip(new) {
            *successor = self.list(range, |_| ())?;
        }
        if let Some(watcher) = self.watcher.get() {
            watcher.inherit(&serials, &successors);
        }
        Ok(())
    }

    /// Takes a region from the provider. `prepare` runs before a lookup can find it.
    pub(crate) fn acquire(
        &self,
        home: Home,
        size: u64,
        align: u64,
        prepare: impl Fn(&Region),
    ) -> Result<RegionSpan> {
        if home == Home::Host {
            return self.acquire_on_host(size, align, prepare);
        }
        if self.can_map_region(size, align) {
            self.provider.check(size, align)?;
            match self.acquire_mapped(size, &prepare) {
                Err(error) if !error.is_shortage() => self.note_fallback(&error),
                outcome => return outcome,
            }
        }
        // Padding is charged ahead too: undoing the allocation is a free, which would break a graph capture.
        let expected = self.provider.expected_footprint(size, align)?;
        let footprint_of = |address| self.provider.footprint_at(address, size);
        let region = self.charge(expected, || {
            let address = self.provider.try_allocate(size, align)?;
            let list = || self.list(Range { address, size }, prepare);
            let listed = match footprint_of(address).saturating_sub(expected) {
                0 => list(),
                padding => self.charge_more(padding, list),
            };
            // SAFETY: the allocation is ours, and was never handed out.
            listed.inspect_err(|_| unsafe { self.provider.abandon(address, size) })
        })?;
        let footprint = footprint_of(region.range().address);
        if footprint < expected {
            self.recharge(expected, footprint);
        }
        Ok(region)
    }

    /// Returns a region to the provider. After an error it is still held.
    ///
    /// # Safety
    ///
    /// The region is this backing's, nothing uses it, and no other thread releases it.
    pub(crate) unsafe fn release(&self, region: RegionSpan, evidence: Evidence) -> Result<()> {
        self.announce_end(region);
        REGIONS.hide(region);
        // SAFETY: the caller's promise.
        let freed = unsafe { self.free_memory_of(region, evidence) };
        if freed.is_err() {
            REGIONS.show(region);
            self.failed_frees.fetch_add(1, Relaxed);
            return freed;
        }
        self.unlist(region);
        REGIONS.recycle(region);
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`release`](Self::release).
    #[inline]
    unsafe fn free_memory_of(&self, region: RegionSpan, evidence: Evidence) -> Result<()> {
        let Range { address, size } = region.range();
        let footprint = self.provider.footprint_at(address, size);
        // SAFETY: the caller's promise.
        unsafe {
            match (
                region.detail.form.load(),
                region.detail.home.load(),
                evidence,
            ) {
                (Form::Mapped | Form::Unmapped, ..) => return self.free_mapped(region, evidence),
                (_, Home::Host, _) => return self.free_on_host(region.range(), evidence),
                (.., Evidence::UsersWord) => self.provider.free(address, size),
                (.., Evidence::Events) => self.provider.free_finished(address, size),
            }
        }?;
        self.discharge(footprint);
        Ok(())
    }

    /// Returns a region that the pool can't keep track of. If the driver refuses, it stays as a *stray*.
    ///
    /// # Safety
    ///
    /// The region is this backing's, and none of it was ever handed out.
    pub(crate) unsafe fn abandon(&self, region: RegionSpan) {
        // SAFETY: the caller's promise.
        if unsafe { self.release(region, Evidence::Events) }.is_err() {
            region.detail.group.store(STRAY, Relaxed);
            self.strays.fetch_add(1, Relaxed);
        }
    }

    /// Tries again to return each stray. With any, it is linear in the regions.
    pub(crate) fn release_strays(&self) {
        let claim = |region: &RegionSpan| {
            let group = &region.detail.group;
            (group.compare_exchange(STRAY, STRAY - 1, Relaxed, Relaxed)).is_ok()
        };
        for _ in 0..self.strays.swap(0, Relaxed) {
            let stray = self.regions.visit().iter().copied().find(claim);
            // SAFETY: it was never handed out, and this thread has claimed it.
            stray.inspect(|&region| unsafe { self.abandon(region) });
        }
    }

    /// It ends the charge for any region but a plain one on the device.
    ///
    /// # Safety
    ///
    /// As for [`release`](Self::release).
    unsafe fn abandon_memory_of(&self, region: RegionSpan) {
        let Range { address, size } = region.range();
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            let unmap = || self.free_mapped(region, Evidence::UsersWord);
            match (region.detail.form.load(), region.detail.home.load()) {
                (Form::Allocation, Home::Host) => self.provider.host_memory().map(|host| {
                    host.abandon(address, size);
                    self.overflow.limit.subtract(host.footprint(size));
                }),
                (Form::Allocation, _) => return self.provider.abandon(address, size),
                // A second try gets past a passing failure; there will be no later chance.
                _ => unmap().or_else(|_| unmap()),
            }
        };
        if let Err(error) = outcome {
            log::warn!("pool {:?} could not return a region: {error}", self.name);
        }
    }

    #[cold]
    pub(crate) fn note_fallback(&self, error: &Error) {
        self.fallbacks.fetch_add(1, Relaxed);
        log::warn!(
            "pool {:?} fell back to a plain allocation: {error}",
            self.name
        );
    }

    /// The pool's one watcher, which is made at first need.
    pub(crate) fn watcher<W: RegionWatcher + Default>(&self) -> Option<&W> {
        let watcher: &dyn Any = &**self.watcher.get_or_init(|| Box::new(W::default()));
        watcher.downcast_ref()
    }

    fn announce_end(&self, region: RegionSpan) {
        if let Some(watcher) = self.watcher.get() {
            watcher.end(&self.provider, region);
        }
    }

    pub(crate) fn regions(&self) -> Vec<Range> {
        self.regions
            .visit()
            .iter()
            .filter(|region| region.detail.home.load() != Home::Nowhere)
            .map(|region| region.range())
            .collect()
    }

    /// The regions that are made of a chunk.
    pub(crate) fn mapped_regions(&self) -> Result<Vec<RegionSpan>> {
        let (regions, mut mapped) = (self.regions.visit(), Vec::new());
        mapped.try_reserve_exact(regions.len())?;
        mapped.extend(
            regions
                .iter()
                .filter(|it| it.detail.form.load() != Form::Allocation),
        );
        Ok(mapped)
    }

    /// The bytes that the driver has added to the regions. Linear in them.
    pub(crate) fn page_rounding(&self) -> u64 {
        let added = |Range { size, .. }| self.provider.footprint(size) - size;
        let regions = self.regions.visit();
        regions.iter().map(|region| added(region.range())).sum()
    }

    /// Whether `region` came from the provider whole, and so is no range of virtual memory.
    pub(crate) fn is_allocation(&self, region: RegionSpan) -> bool {
        region.detail.form.load() == Form::Allocation && self.is_listed(region)
    }

    /// A heap's reserved range is not.
    pub(super) fn is_listed(&self, region: RegionSpan) -> bool {
        let regions = self.regions.visit();
        let listed = regions.get(region.detail.position.load(Relaxed) as usize);
        listed.is_some_and(|&listed| std::ptr::eq(listed, region))
    }

    fn region_starting(&self, address: Address) -> Result<RegionSpan> {
        let region = REGIONS.owned(address, self.record);
        region
            .filter(|it| it.base() == address.get())
            .ok_or_else(|| {
                let message =
                    format_args!("{address} is not an allocation of pool {:?}", self.name);
                Error::new(ErrorKind::InvalidPointer, message)
            })
    }

    pub(super) fn list(&self, range: Range, prepare: impl FnOnce(&Region)) -> Result<RegionSpan> {
        let mut regions = self.regions.lock();
        regions.try_reserve(1)?;
        let region = REGIONS.insert(range, self.record, 1, |region| {
            region.position.store(regions.len() as u32, Relaxed);
            region.form.store(Form::Allocation);
            region.home.store(Home::Device);
            prepare(region);
        })?;
        regions.push(region);
        Ok(region)
    }

    pub(super) fn forget(&self, region: RegionSpan) {
        self.unlist(region);
        REGIONS.remove(region);
    }

    fn unlist(&self, region: RegionSpan) {
        let mut regions = self.regions.lock();
        let position = region.detail.position.load(Relaxed);
        regions.swap_remove(position as usize);
        if let Some(moved) = regions.get(position as usize) {
            moved.detail.position.store(position, Relaxed);
        }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        for region in std::mem::take(self.regions.get_mut()) {
            self.announce_end(region);
            REGIONS.hide(region);
            if !self.is_leaking() {
                // SAFETY: the pool is gone, and its blocks' lives with it.
                unsafe { self.abandon_memory_of(region) }
            }
            REGIONS.recycle(region);
        }
        self.record.give_back();
    }
}
