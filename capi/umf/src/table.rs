//! What the ops tables of pools and of providers have in common.

use std::mem::MaybeUninit;

use crate::status::{Outcome, Status, ensure};

/// A version as `UMF_MAKE_VERSION(1, minor)` makes it.
pub const fn version(minor: u32) -> u32 {
    1 << 16 | minor
}

/// # Safety
///
/// It is a `u32` version and then nothing but nullable function pointers, in C's layout, and no
/// version is longer than it.
pub unsafe trait Table: Sized {
    /// The bytes in a table of that version, if it is known.
    fn length_of(version: u32) -> Option<usize>;

    /// Copies a table, reading no entry that its version lacks. Those become null.
    ///
    /// # Safety
    ///
    /// `table` is null or a table of the version that it states.
    unsafe fn read(table: *const Self) -> Outcome<Self> {
        ensure(!table.is_null())?;
        let mut copy = MaybeUninit::<Self>::zeroed();
        // SAFETY: the caller's promise. Zero is valid for every entry.
        unsafe {
            let length =
                Self::length_of(table.cast::<u32>().read()).ok_or(Status::NOT_SUPPORTED)?;
            std::ptr::copy_nonoverlapping(table.cast::<u8>(), copy.as_mut_ptr().cast(), length);
            Ok(copy.assume_init())
        }
    }

    /// The addresses of its functions, to tell whether two tables are the same.
    fn entries(&self) -> &[usize] {
        let count = size_of::<Self>() / size_of::<usize>() - 1;
        // SAFETY: they follow the word that holds the version.
        unsafe {
            std::slice::from_raw_parts(std::ptr::from_ref(self).cast::<usize>().add(1), count)
        }
    }
}
