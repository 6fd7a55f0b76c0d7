//! OS memory that other processes can open: ranges of one file in memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::file_handle::{FileBacked, Handles, NamedFile};
use super::{Protection, invalid, lock, not_allocated};
use crate::os::file::{self, Access};
use crate::os::{self, Source};
use crate::{Address, Error, ErrorKind, Result};

/// A file in memory. Only the process that made it grows, empties or removes it, so that the child
/// of a `fork` leaves its parent's data alone.
#[derive(Debug)]
struct Segment {
    named: NamedFile,
    creator: u32,
    has_name: bool,
}

impl Segment {
    fn create(name: Option<&str>) -> Result<Arc<Self>> {
        let (file, path) = match name.map(file::shared_memory_path).transpose()? {
            Some(path) => (file::open(&path, Access::CreateNew)?, path),
            None => file::anonymous()?,
        };
        let named = NamedFile::new(file, &path)?;
        Ok(Arc::new(Self {
            named,
            creator: os::process_id(),
            has_name: name.is_some(),
        }))
    }

    fn is_ours(&self) -> bool {
        self.creator == os::process_id()
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let NamedFile { path, facts, .. } = &self.named;
        let is_still_there =
            || file::Facts::at(path).is_ok_and(|now| now.identity == facts.identity);
        if self.has_name && self.is_ours() && is_still_there() {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// Where an allocation starts in its file.
#[derive(Clone, Debug)]
struct Place {
    segment: Arc<Segment>,
    offset: u64,
}

#[derive(Debug)]
struct State {
    /// Offsets are never used twice, so a stale handle cannot reach a later allocation.
    next: Place,
    live: HashMap<Address, Place>,
}

#[derive(Debug)]
pub struct SharedPages {
    handles: Handles,
    state: Mutex<State>,
}

impl SharedPages {
    pub fn new(name: Option<&str>, protection: Protection) -> Result<Self> {
        let next = Place {
            segment: Segment::create(name)?,
            offset: 0,
        };
        Ok(Self {
            handles: Handles {
                granule: os::page_size(),
                protection,
                only_in_memory: true,
            },
            state: Mutex::new(State {
                next,
                live: HashMap::new(),
            }),
        })
    }

    pub fn allocate(&self, size: u64, align: u64) -> Result<Address> {
        // The kernel would map any length, and kill the process when it is touched.
        if size > os::physical_memory() {
            let message =
                format_args!("{size} bytes of shared memory are more than this machine has");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let length = size.next_multiple_of(os::page_size());
        let mut state = lock(&self.state);
        if !state.next.segment.is_ours() {
            state.next = Place {
                segment: Segment::create(None)?,
                offset: 0,
            };
        }
        let place = state.next.clone();
        let file = &place.segment.named.file;
        file::set_length(file, place.offset + length)?;
        // `/dev/shm` has a size of its own, and a write past it raises a signal.
        if place.segment.has_name {
            file::take_space(file, place.offset, length)?;
        }
        let address = os::map(
            length,
            align,
            self.handles.protection,
            Source::Shared(file, place.offset),
        )
        .inspect_err(|_| _ = file::release_space(file, place.offset, length))?;
        state.next.offset += length;
        state.live.insert(address, place);
        Ok(address)
    }

    /// # Safety
    ///
    /// `size` is that of the allocation, which nothing uses any more.
    pub unsafe fn free(&self, address: Address, size: u64) -> Result<()> {
        let Place { segment, offset } = {
            let mut state = lock(&self.state);
            let place = state.place(address, size)?;
            // SAFETY: the caller gives the allocation up.
            unsafe { os::unmap(address, size)? };
            state.live.remove(&address);
            place
        };
        // The address is gone, so the free has happened even if the pages stay until the file goes.
        if segment.is_ours()
            && let Err(error) = file::release_space(
                &segment.named.file,
                offset,
                size.next_multiple_of(os::page_size()),
            )
        {
            log::warn!("{error}");
        }
        Ok(())
    }

    pub fn split(&self, address: Address, size: u64, first: u64) -> Result<()> {
        let mut state = lock(&self.state);
        let mut place = state.place(address, size)?;
        place.offset += first;
        state.live.insert(address.offset(first), place);
        Ok(())
    }

    pub fn merge(&self, low: Address, high: Address, size: u64) -> Result<()> {
        let mut state = lock(&self.state);
        let (first, second) = (state.place(low, size)?, state.place(high, size)?);
        if !Arc::ptr_eq(&first.segment, &second.segment)
            || second.offset != first.offset + (high.get() - low.get())
        {
            return Err(invalid(format_args!(
                "{low} and {high} do not touch in the shared file"
            )));
        }
        state.live.remove(&high);
        Ok(())
    }
}

impl State {
    fn place(&self, address: Address, size: u64) -> Result<Place> {
        self.live
            .get(&address)
            .cloned()
            .ok_or_else(|| not_allocated(address, size))
    }
}

impl FileBacked for SharedPages {
    fn handles(&self) -> &Handles {
        &self.handles
    }

    fn handle_of(&self, address: Address, size: u64) -> Result<Vec<u8>> {
        let place = lock(&self.state).place(address, size)?;
        Ok(self
            .handles
            .encode(&place.segment.named, place.offset, size))
    }
}
