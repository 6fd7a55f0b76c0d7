//! The consumer's side: opening handles, and keeping their allocations mapped for the next one.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use usmpool_providers::{Address, Error, ErrorKind, ProviderHandle, Result, catch_panic};

use super::handle::Parsed;
use super::ipc_of;
use super::mappings::{End, Mappings, Slot};
use crate::Range;
use crate::lock::{Guard, Lock, MAP, Thread};
use crate::owner::locked;

type Books = Mappings<Arc<Shared>>;

/// One table for the process, so that memory can be closed by its address alone.
#[inline(always)]
fn books() -> Guard<'static, Books> {
    static BOOKS: LazyLock<Lock<Books, MAP>> = LazyLock::new(|| Lock::new(Mappings::new()));
    Thread::take_seat();
    BOOKS.lock()
}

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
pub struct Importer(Arc<Keeper>);

/// Owns an importer for its users. Its mappings refer to it too, so they don't keep it from ending.
#[derive(Debug)]
struct Keeper(Arc<Shared>);

impl Drop for Keeper {
    fn drop(&mut self) {
        let _changing = locked(&self.0.changing);
        let ranges = books().take_all(self.0.id);
        ranges.into_iter().for_each(|range| self.0.unmap(range));
    }
}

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
        Self(Arc::new(Keeper(Arc::new(Shared {
            id: NEXT_ID.fetch_add(1, Relaxed),
            provider: provider.clone(),
            params,
            changing: Mutex::new(()),
            mapped: AtomicUsize::new(0),
        }))))
    }

    #[inline]
    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    /// Maps the memory that `handle` names, until the result is dropped.
    #[inline]
    pub fn open(&self, handle: &[u8]) -> Result<Opened> {
        Ok(Opened {
            view: self.shared().open(handle, End::BySlot)?,
            importer: self.clone(),
        })
    }

    /// Maps the memory that `handle` names, until [`close`] or the importer's end.
    #[inline]
    pub fn open_raw(&self, handle: &[u8]) -> Result<Address> {
        Ok(self.shared().open(handle, End::ByAddress)?.address)
    }

    /// Unmaps every allocation that is not in use.
    pub fn trim(&self) {
        self.shared().shrink_to(0);
    }

    /// How many allocations are mapped, in use or not.
    pub fn mapped(&self) -> usize {
        self.shared().mapped.load(Relaxed)
    }
}

/// One use of a mapping, from a handle's offset on.
#[derive(Debug)]
struct View {
    slot: Slot,
    address: Address,
    available: u64,
}

impl View {
    fn new(handle: &Parsed<'_>, (slot, start): (Slot, Address)) -> Self {
        Self {
            slot,
            address: start.offset(handle.offset),
            available: handle.origin.size - handle.offset,
        }
    }
}

impl Shared {
    #[inline(always)]
    fn open(self: &Arc<Self>, handle: &[u8], end: End) -> Result<View> {
        if let Ok(handle) = Parsed::new(handle)
            && let Some(mapping) = books().acquire(self.id, &handle, end)
        {
            return Ok(View::new(&handle, mapping));
        }
        self.map(handle, end)
    }

    #[cold]
    fn map(self: &Arc<Self>, handle: &[u8], end: End) -> Result<View> {
        let ipc = ipc_of(&self.provider)?;
        let handle = Parsed::new(handle)?;
        let (origin, template) = (handle.origin, handle.verify()?);
        let _changing = locked(&self.changing);
        if let Some(mapping) = books().acquire(self.id, &handle, end) {
            return Ok(View::new(&handle, mapping));
        }
        self.unmap_each(|books| books.take_replaced_by(self.id, &origin));
        self.unmap_idle_above(self.params.max_open.saturating_sub(1));
        let map = || catch_panic("a provider", || ipc.open(template.native(), origin.size));
        let start = match map() {
            Err(error) if error.is_out_of_memory() && self.unmap_idle_above(0) => map(),
            result => result,
        }?;
        self.mapped.fetch_add(1, Relaxed);
        let slot = books().insert(self.id, self.clone(), origin, template, start, end);
        Ok(View::new(&handle, (slot, start)))
    }

    #[inline]
    fn has_too_many(&self) -> bool {
        self.mapped.load(Relaxed) > self.params.max_open
    }

    #[cold]
    fn shrink_to(&self, count: usize) {
        let _changing = locked(&self.changing);
        self.unmap_idle_above(count);
    }

    fn unmap_idle_above(&self, count: usize) -> bool {
        self.unmap_each(|books| match self.mapped.load(Relaxed) > count {
            true => books.take_oldest_idle(self.id),
            false => None,
        })
    }

    /// Unmaps what `take` removes from the books until it has no more, and says whether it had any.
    fn unmap_each(&self, take: impl Fn(&mut Books) -> Option<Range>) -> bool {
        let taken = std::iter::from_fn(|| take(&mut books()));
        taken.map(|range| self.unmap(range)).count() > 0
    }

    /// The range has left the books: it has no user, or its importer has ended.
    fn unmap(&self, Range { address, size }: Range) {
        self.mapped.fetch_sub(1, Relaxed);
        // SAFETY: the range is that of one `open`, and nothing uses it.
        let close = || unsafe { ipc_of(&self.provider)?.close(address, size) };
        if let Err(error) = catch_panic("a provider", close) {
            log::warn!(
                "provider {} left {size} bytes at {address} mapped: {error}",
                self.provider.name()
            );
        }
    }
}

/// Another process's memory, mapped in this one. It keeps its importer alive.
#[derive(Debug)]
pub struct Opened {
    importer: Importer,
    view: View,
}

impl Opened {
    /// Where the exported address is in this process.
    pub fn address(&self) -> Address {
        self.view.address
    }

    /// The bytes from there to the end of the mapping: the bound for a length that the producer sends.
    pub fn available(&self) -> u64 {
        self.view.available
    }
}

impl Drop for Opened {
    #[inline]
    fn drop(&mut self) {
        books().release(self.view.slot, End::BySlot);
        let importer = self.importer.shared();
        if importer.has_too_many() {
            importer.shrink_to(importer.params.max_open);
        }
    }
}

/// Ends one [`Importer::open_raw`] of the allocation that holds `address`.
///
/// # Safety
///
/// That call has not been ended yet, and nothing uses the memory through it any more.
#[inline]
pub unsafe fn close(address: Address) -> Result<()> {
    let mut books = books();
    let Some(slot) = books.closable_at(address) else {
        drop(books);
        let message = format_args!("{address} is not memory opened from an IPC handle");
        return Err(Error::new(ErrorKind::InvalidPointer, message));
    };
    let crowded = books
        .release(slot, End::ByAddress)
        .filter(|it| it.has_too_many())
        .cloned();
    drop(books);
    if let Some(importer) = crowded {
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
    let books = books();
    let (_, allocation, importer) = books.in_use_at(address)?;
    Some(OpenedInfo {
        allocation,
        provider: importer.provider.clone(),
        tag: importer.params.tag,
    })
}
