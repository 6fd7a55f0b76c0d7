//! Zeroing and reallocation: the only calls that touch a pool's memory.

use usmpool_providers::{Address, Error, Result};

use crate::PoolHandle;
use crate::detours::OF_FREE;
use crate::heap::GRANULE;

/// A block up to this size stays where it is when it shrinks.
const KEPT_WHOLE: u64 = 32 << 10;

impl PoolHandle {
    /// Allocates a block of zeros, where the host can touch the memory.
    pub fn allocate_zeroed_raw(&self, size: u64, align: u64) -> Result<Address> {
        self.require_host_access("zeroed allocation")?;
        let address = self.allocate_raw(size, align)?;
        if !(self.provider().info().zeroed && self.front().pool.passes_through(address)) {
            // SAFETY: the block is new, at least that long, and the host can touch it.
            unsafe { address.as_ptr::<u8>().write_bytes(0, size as usize) }
        }
        Ok(address)
    }

    /// Changes the size of a block and keeps its contents, where the host can touch the memory. A block
    /// that moves has the default alignment. After an error the old block is as it was.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    pub unsafe fn reallocate(&self, address: Address, size: u64) -> Result<Address> {
        // SAFETY: the caller's promise.
        unsafe { self.reallocate_aligned(address, size, 0) }
    }

    pub(crate) unsafe fn reallocate_aligned(
        &self,
        address: Address,
        size: u64,
        align: u64,
    ) -> Result<Address> {
        self.require_host_access("reallocation")?;
        let old_size = self.usable_size(address)?;
        let (front, shrinks) = (self.front(), size <= old_size && size != 0);
        // Moving a small block to a smaller class would cost more than it saves.
        let stays = shrinks && (size > old_size / 2 || old_size <= KEPT_WHOLE);
        let resizes = || {
            old_size >= GRANULE
                && front.is_routine(size, 0, OF_FREE)
                && front.pool.resize(address, size)
        };
        if stays || resizes() || (shrinks && front.pool.block_size(size, align) >= old_size) {
            return Ok(address);
        }
        // A small block that grows is likely to grow again.
        let roomy = size
            .checked_next_power_of_two()
            .filter(|&roomy| size > old_size && front.quick.class_for(roomy, align).is_some());
        let moved = match roomy.map(|roomy| self.allocate_raw(roomy, align)) {
            Some(Ok(moved)) => moved,
            Some(Err(error)) if !error.is_out_of_memory() => return Err(error),
            _ => self.allocate_raw(size, align)?,
        };
        // SAFETY: both blocks are live, distinct and long enough, and the host can touch them. Then the
        // caller gives up the old one; if that fails, nobody has seen the new one.
        unsafe {
            moved
                .as_ptr::<u8>()
                .copy_from_nonoverlapping(address.as_ptr(), size.min(old_size) as usize);
            self.free(address).inspect_err(|_| drop(self.free(moved)))?;
        }
        Ok(moved)
    }

    #[inline]
    fn require_host_access(&self, feature: &str) -> Result<()> {
        let info = self.provider().info();
        match info.host_accessible {
            true => Ok(()),
            false => Err(Error::unsupported(
                format_args!("{feature} of memory that the host can't touch"),
                &info.driver,
            )),
        }
    }
}
