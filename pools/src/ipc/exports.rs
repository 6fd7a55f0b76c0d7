//! The producer's cache: one provider handle for each exported allocation.
#![forbid(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex};

use hashbrown::HashMap;
use usmpool_providers::{Address, Error, ErrorKind, ProviderHandle, Result, catch_panic, os};

use super::handle::{Origin, Template};
use super::ipc_of;
use crate::backing::RegionSpan;
use crate::owner::locked;
use crate::{Backing, Range};

/// A pool's exports, by the serial number of the region.
#[derive(Debug, Default)]
pub(crate) struct Exports {
    /// Spares a pool that never exports the lock.
    is_used: AtomicBool,
    /// Held across the provider's call, so that racing threads export once.
    making: Mutex<()>,
    made: Mutex<HashMap<u64, Export>>,
}

#[derive(Debug)]
struct Export {
    /// Where the driver's allocation starts: before the region, if that was over-aligned.
    base: Address,
    template: Template,
}

impl Exports {
    /// A handle of `address`, which lies in `region`.
    pub(super) fn handle(
        &self,
        backing: &Backing,
        region: RegionSpan,
        address: Address,
    ) -> Result<Vec<u8>> {
        let (provider, serial) = (backing.provider(), region.serial());
        let stamp = |export: &Export| {
            export
                .template
                .at(address.get().wrapping_sub(export.base.get()))
        };
        let cached = || locked(&self.made).get(&serial).map(stamp);
        if let Some(handle) = cached() {
            return Ok(handle);
        }
        let _making = locked(&self.making);
        if let Some(handle) = cached() {
            return Ok(handle);
        }
        if !backing.is_allocation(region) {
            let message = format_args!(
                "pool {:?} uses virtual memory, which can't be shared: create it as exportable",
                backing.name()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        super::handle_size(provider)?;
        let ipc = ipc_of(provider)?;
        let Range {
            address: start,
            size,
        } = region.range();
        let (base, size) = provider.driver_allocation(start, size);
        let native = catch_panic("a provider", || ipc.export(base, size))?;
        let template = Template::new(new_origin(base, size), &native)
            .inspect_err(|_| unexport(provider, &native))?;
        let export = Export { base, template };
        let handle = stamp(&export);
        self.is_used.store(true, Ordering::Release);
        locked(&self.made).insert(serial, export);
        Ok(handle)
    }

    /// Ends the export of `region`, if any, before it is freed, split or merged.
    pub(crate) fn end(&self, provider: &ProviderHandle, region: RegionSpan) {
        if self.is_used.load(Ordering::Acquire) {
            let export = locked(&self.made).remove(&region.serial());
            if let Some(export) = export {
                unexport(provider, export.template.native());
            }
        }
    }
}

/// A failure does not stop the memory from going back.
fn unexport(provider: &ProviderHandle, native: &[u8]) {
    if let Err(error) =
        ipc_of(provider).and_then(|ipc| catch_panic("a provider", || ipc.unexport(native)))
    {
        log::warn!("provider {} kept an IPC handle: {error}", provider.name());
    }
}

fn new_origin(base: Address, size: u64) -> Origin {
    static RANDOM: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    Origin {
        process: RANDOM.hash_one(os::process_id()),
        base: base.get(),
        serial: SERIAL.fetch_add(1, Ordering::Relaxed),
        size,
    }
}
