//! The consumer's side: opening handles, and keeping their allocations mapped for the next one.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use usmpool_providers::{Address, Error, ErrorKind, ProviderHandle, Result, catch_panic};

use super::handle::Parsed;
use super::ipc_of;
use super::mappings::{Key, Mappings};
use crate::Range;
use crate::owner::locked;

/// One table for the process, so that memory can be closed by its address alone.
static MAPPINGS: Mutex<Mappings<Weak<Shared>>> = Mutex::new(Mappings::new());

/// The settings of an [`Importer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImporterParams {
    /// The user's own word, which [`opened_at`] reports.
    pub tag: u64,
    /// Above this many mapped allocations, those not in use are unmapped, oldest first. A mapping
    /// can keep its producer's memory from going back to the device. The default is 64.
    pub max_open: usize,
}

impl Default for ImporterParams {
    fn default() -> Self {
        Self {
            tag: 0,
            max_open: 64,
        }
    }
}

/// Opens other processes' handles through a provider. Dropping its last clone unmaps everything.
#[derive(Clone, Debug)]
pub struct Importer(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    id: u64,
    provider: ProviderHandle,
    params: ImporterParams,
    /// Held across the provider's calls, so that racing threads map once.
    changing: Mutex<()>,
    mapped: AtomicUsize,
}

impl Importer {
    /// With default settings.
    pub fn new(provider: &ProviderHandle) -> Self {
        Self::with_params(provider, ImporterParams::default())
    }

    /// With these settings.
    pub fn with_params(provider: &ProviderHandle, params: ImporterParams) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(Shared {
            id: NEXT_ID.fetch_add(1, Relaxed),
            provider: provider.clone(),
            params,
            changing: Mutex::new(()),
            mapped: AtomicUsize::new(0),
        }))
    }

    /// Maps the memory that `handle` names, until the result is dropped.
    pub fn open(&self, handle: &[u8]) -> Result<Opened> {
        let (key, address, offset) = self.0.open(handle)?;
        Ok(Opened {
            importer: self.clone(),
            key,
            address: address.offset(offset),
            available: key.origin.size - offset,
        })
    }

    /// Maps the memory that `handle` names, until [`close`] or the importer's end.
    pub fn open_raw(&self, handle: &[u8]) -> Result<Address> {
        self.0
            .open(handle)
            .map(|(_, address, offset)| address.offset(offset))
    }

    /// Unmaps every allocation that is not in use.
    pub fn trim(&self) {
        self.0.shrink_to(0);
    }

    /// How many allocations are mapped, in use or not.
    pub fn mapped(&self) -> usize {
        self.0.mapped.load(Relaxed)
    }
}

impl Shared {
    fn open(self: &Arc<Self>, handle: &[u8]) -> Result<(Key, Address, u64)> {
        let ipc = ipc_of(&self.provider)?;
        let handle = Parsed::new(handle)?;
        let Parsed { origin, offset, .. } = handle;
        let key = Key {
            importer: self.id,
            origin,
        };
        let cached = || locked(&MAPPINGS).acquire(key, &handle);
        if let Some(address) = cached()? {
            return Ok((key, address, offset));
        }
        let template = handle.verify()?;
        let _changing = locked(&self.changing);
        if let Some(address) = cached()? {
            return Ok((key, address, offset));
        }
        self.unmap_each(|mappings| mappings.take_replaced_by(key));
        self.unmap_idle_above(self.params.max_open.saturating_sub(1));
        let map = || catch_panic("a provider", || ipc.open(template.native(), origin.size));
        let address = match map() {
            Err(error) if error.is_out_of_memory() && self.unmap_idle_above(0) => map(),
            result => result,
        }?;
        self.mapped.fetch_add(1, Relaxed);
        locked(&MAPPINGS).insert(key, address, template, Arc::downgrade(self));
        Ok((key, address, offset))
    }

    fn shrink_to(&self, count: usize) {
        if self.mapped.load(Relaxed) > count {
            let _changing = locked(&self.changing);
            self.unmap_idle_above(count);
        }
    }

    fn unmap_idle_above(&self, count: usize) -> bool {
        self.unmap_each(|mappings| match self.mapped.load(Relaxed) > count {
            true => mappings.take_oldest_idle(self.id),
            false => None,
        })
    }

    /// Unmaps what `take` removes from the table until it has no more, and says whether it had any.
    fn unmap_each(&self, take: impl Fn(&mut Mappings<Weak<Self>>) -> Option<Range>) -> bool {
        let mut any = false;
        for Range { address, size } in std::iter::from_fn(|| take(&mut locked(&MAPPINGS))) {
            any = true;
            self.mapped.fetch_sub(1, Relaxed);
            // SAFETY: the range is that of one `open`, and it has no user or its importer has ended.
            let close = || unsafe { ipc_of(&self.provider)?.close(address, size) };
            if let Err(error) = catch_panic("a provider", close) {
                log::warn!(
                    "provider {} left {size} bytes at {address} mapped: {error}",
                    self.provider.name()
                );
            }
        }
        any
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.unmap_each(|mappings| mappings.take_any(self.id));
    }
}

/// Another process's memory, mapped in this one. It keeps its importer alive.
#[derive(Debug)]
pub struct Opened {
    importer: Importer,
    key: Key,
    address: Address,
    available: u64,
}

impl Opened {
    /// Where the exported address is in this process.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The bytes from there to the end of the mapping: the bound for a length that the producer sends.
    pub fn available(&self) -> u64 {
        self.available
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        locked(&MAPPINGS).release(self.key);
        self.importer.0.shrink_to(self.importer.0.params.max_open);
    }
}

/// Ends one [`Importer::open_raw`] of the allocation that holds `address`.
///
/// # Safety
///
/// That call has not been ended yet, and nothing uses the memory through it any more.
pub unsafe fn close(address: Address) -> Result<()> {
    let mut mappings = locked(&MAPPINGS);
    let (key, ..) = mappings.in_use_at(address).ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidPointer,
            format_args!("{address} is not memory opened from an IPC handle"),
        )
    })?;
    let importer = mappings.release(key).and_then(Weak::upgrade);
    drop(mappings);
    if let Some(importer) = importer {
        importer.shrink_to(importer.params.max_open);
    }
    Ok(())
}

/// What is known of opened memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpenedInfo {
    /// The whole mapped allocation.
    pub allocation: Range,
    /// The provider that mapped it.
    pub provider: ProviderHandle,
    /// The importer's tag.
    pub tag: u64,
}

/// Finds opened memory by any address in it.
pub fn opened_at(address: Address) -> Option<OpenedInfo> {
    let (allocation, importer) = {
        let mappings = locked(&MAPPINGS);
        let (_, allocation, importer) = mappings.in_use_at(address)?;
        (allocation, importer.upgrade()?)
    };
    Some(OpenedInfo {
        allocation,
        provider: importer.provider.clone(),
        tag: importer.params.tag,
    })
}
