//! Mapping, unmapping and purging pages.

use std::fs::File;
use std::ptr::null_mut;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::failed;
use crate::{Address, Error, ErrorKind, Result};

/// What the host may do with mapped memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protection {
    /// It may be read.
    pub read: bool,
    /// It may be written.
    pub write: bool,
    /// It may be run as code.
    pub execute: bool,
}

impl Protection {
    /// Every touch faults.
    pub const NONE: Self = Self {
        read: false,
        write: false,
        execute: false,
    };
    /// Writes fault.
    pub const READ: Self = Self {
        read: true,
        ..Self::NONE
    };
    /// Ordinary memory, and the default.
    pub const READ_WRITE: Self = Self {
        write: true,
        ..Self::READ
    };

    /// Whether the host may both read and write.
    pub fn is_read_write(self) -> bool {
        self.read && self.write
    }

    fn flags(self) -> ProtFlags {
        let mut flags = ProtFlags::empty();
        flags.set(ProtFlags::READ, self.read);
        flags.set(ProtFlags::WRITE, self.write);
        flags.set(ProtFlags::EXEC, self.execute);
        flags
    }
}

impl Default for Protection {
    fn default() -> Self {
        Self::READ_WRITE
    }
}

/// What stands behind a mapping.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// Private pages of zeros.
    Anonymous,
    /// A file from an offset on. Writes stay in this process.
    Private(&'a File, u64),
    /// A file from an offset on. Writes reach the file, and directly if it is persistent memory.
    Shared(&'a File, u64),
}

/// The size of a page in bytes.
#[inline]
pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// The machine's memory and swap, in bytes.
pub fn physical_memory() -> u64 {
    let info = rustix::system::sysinfo();
    (info.totalram + info.totalswap) as u64 * u64::from(info.mem_unit)
}

/// Maps `size` bytes, rounded up to pages, at a multiple of `align`. Zero means a page.
pub fn map(size: u64, align: u64, protection: Protection, source: Source<'_>) -> Result<Address> {
    let page = page_size();
    if align <= page {
        // SAFETY: the kernel picks unused addresses.
        return unsafe { map_at(None, size, protection, source) };
    }
    let too_large = || {
        let message = format_args!("{size} bytes aligned to {align} exceed the address space");
        Error::new(ErrorKind::TooLarge, message)
    };
    let size = size.checked_next_multiple_of(page).ok_or_else(too_large)?;
    let padded = size.checked_add(align - page).ok_or_else(too_large)?;
    let is_anonymous = matches!(source, Source::Anonymous);
    let padding_protection = if is_anonymous {
        protection
    } else {
        Protection::NONE
    };
    let outer = map(padded, 0, padding_protection, Source::Anonymous)?;
    let head = outer.get().next_multiple_of(align) - outer.get();
    let start = outer.offset(head);
    // SAFETY: every range lies in `outer`, which nobody else has seen. An unmap that fails leaves
    // untouched addresses behind, and no memory.
    unsafe {
        if !is_anonymous && let Err(error) = map_at(Some(start), size, protection, source) {
            let _ = unmap(outer, padded);
            return Err(error);
        }
        for (address, length) in [(outer, head), (start.offset(size), padded - head - size)] {
            if length > 0 {
                let _ = unmap(address, length);
            }
        }
    }
    Ok(start)
}

/// # Safety
///
/// Nothing uses the range at `at`, which is replaced.
unsafe fn map_at(
    at: Option<Address>,
    size: u64,
    protection: Protection,
    source: Source<'_>,
) -> Result<Address> {
    let (hint, fixed) = at.map_or((null_mut(), MapFlags::empty()), |at| {
        (at.as_ptr(), MapFlags::FIXED)
    });
    let (length, protection) = (size as usize, protection.flags());
    // SAFETY: only the caller's unused range can be replaced.
    let mapped = unsafe {
        let map_file =
            |file, offset, flags| mm::mmap(hint, length, protection, flags | fixed, file, offset);
        match source {
            Source::Anonymous => {
                mm::mmap_anonymous(hint, length, protection, MapFlags::PRIVATE | fixed)
            }
            Source::Private(file, offset) => {
                map_file(file, offset, MapFlags::PRIVATE | MapFlags::NORESERVE)
            }
            // Only persistent memory accepts MAP_SYNC.
            Source::Shared(file, offset) => {
                map_file(file, offset, MapFlags::SHARED_VALIDATE | MapFlags::SYNC)
                    .or_else(|_| map_file(file, offset, MapFlags::SHARED))
            }
        }
    };
    let pointer = mapped.map_err(|errno| match errno {
        Errno::NOMEM if size > physical_memory() => {
            let message = format_args!("{size} bytes are more than this machine has");
            Error::new(ErrorKind::TooLarge, message)
                .with_native("mmap", errno.raw_os_error().into())
        }
        _ => failed("mmap", errno, format_args!("mapping {size} bytes")),
    })?;
    Address::from_ptr(pointer).ok_or_else(|| Error::new(ErrorKind::Driver, "mmap returned null"))
}

/// Unmaps the pages of a range that starts on a page.
///
/// # Safety
///
/// Nothing uses those pages any more.
pub unsafe fn unmap(address: Address, size: u64) -> Result<()> {
    // SAFETY: the caller gives the pages up.
    unsafe { mm::munmap(address.as_ptr(), size as usize) }.map_err(|errno| {
        failed(
            "munmap",
            errno,
            format_args!("unmapping {size} bytes at {address}"),
        )
    })
}

/// How pages are given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purge {
    /// When the kernel needs them. For private, anonymous pages.
    Lazy,
    /// At once. A file keeps what was written to it.
    Force,
    /// At once, and from the shared file too.
    Remove,
}

/// Gives up the whole pages of a range that starts on a page, and keeps its addresses. A last page
/// that the range only partly covers keeps its contents.
///
/// # Safety
///
/// The contents of the range are no longer needed.
pub unsafe fn purge(address: Address, size: u64, how: Purge) -> Result<()> {
    let advice = match how {
        Purge::Lazy => Advice::LinuxFree,
        Purge::Force => Advice::LinuxDontNeed,
        Purge::Remove => Advice::LinuxRemove,
    };
    let whole_pages = size - size % page_size();
    // SAFETY: the caller gives the contents up.
    unsafe { mm::madvise(address.as_ptr(), whole_pages as usize, advice) }.map_err(|errno| {
        failed(
            "madvise",
            errno,
            format_args!("purging {size} bytes at {address}"),
        )
    })
}
