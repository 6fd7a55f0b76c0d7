//! Memory whose free failed, and which nobody else will free.

use super::{ProviderHandle, Shared};
use crate::unwind::lock;
use crate::{Address, Chunk, FreePolicy};

#[derive(Clone, Copy)]
pub(super) enum Abandoned {
    Allocation(Address),
    Chunk(Chunk),
}

impl ProviderHandle {
    /// Frees for an owner that can't try again, such as a pool being destroyed. If the driver
    /// fails, the provider tries again at each [`release`](Self::release), and when it is dropped.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    pub unsafe fn abandon(&self, address: Address, size: u64) {
        // SAFETY: the caller's promise.
        unsafe { self.0.abandon(address, size, self.free_policy()) }
    }
}

impl Shared {
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    pub(super) unsafe fn abandon(&self, address: Address, size: u64, policy: FreePolicy) {
        // SAFETY: the caller's promise.
        if unsafe { self.free(address, size, policy) }.is_err() {
            self.retry_later(Abandoned::Allocation(address), size);
        }
    }

    pub(super) fn retry_later(&self, memory: Abandoned, size: u64) {
        lock(&self.abandoned).push((memory, size));
    }

    /// Returns the bytes freed.
    pub(super) fn retry_abandoned(&self) -> u64 {
        let mut waiting = std::mem::take(&mut *lock(&self.abandoned));
        let mut freed = 0;
        waiting.retain(|&(memory, size)| {
            // SAFETY: the owner gave it up, and its free failed, so it is still allocated.
            let failed = unsafe {
                match memory {
                    Abandoned::Allocation(address) => {
                        self.free(address, size, self.free_policy()).is_err()
                    }
                    Abandoned::Chunk(chunk) => self.destroy_chunk(chunk, size).is_err(),
                }
            };
            freed += if failed { 0 } else { size };
            failed
        });
        lock(&self.abandoned).append(&mut waiting);
        freed
    }
}
