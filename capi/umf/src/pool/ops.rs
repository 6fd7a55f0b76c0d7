//! `umf_memory_pool_ops_t`.

use std::mem::offset_of;

use crate::ctl::ExtCtl;
use crate::ffi::{Handle, Out, Pointer, State, Text, table_prefix, version, words_from};
use crate::provider::Provider;
use crate::status::{Outcome, Status, ensure};

/// A table whose state is an `S`: a `void *` in users' tables, and a [`State`] in ours.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ops<S = Pointer> {
    pub version: u32,
    pub initialize: Option<unsafe extern "C" fn(Handle<Provider>, Pointer, Out<S>) -> Status>,
    pub finalize: Option<unsafe extern "C" fn(S) -> Status>,
    pub malloc: Option<unsafe extern "C" fn(S, usize) -> Pointer>,
    pub calloc: Option<unsafe extern "C" fn(S, usize, usize) -> Pointer>,
    pub realloc: Option<unsafe extern "C" fn(S, Pointer, usize) -> Pointer>,
    pub aligned_malloc: Option<unsafe extern "C" fn(S, usize, usize) -> Pointer>,
    pub usable_size: Option<unsafe extern "C" fn(S, Pointer, Out<usize>) -> Status>,
    pub free: Option<unsafe extern "C" fn(S, Pointer) -> Status>,
    pub last_error: Option<unsafe extern "C" fn(S) -> Status>,
    pub name: Option<unsafe extern "C" fn(S, Out<Text>) -> Status>,
    pub ctl: Option<ExtCtl<S>>,
    // Since 1.1.
    pub trim: Option<unsafe extern "C" fn(S, usize) -> Status>,
}

impl<S> Ops<State<S>> {
    /// The table as C sees it.
    pub const fn erased(&'static self) -> &'static Ops {
        // SAFETY: a state is a pointer, so only the pointee of a parameter differs.
        unsafe { &*std::ptr::from_ref(self).cast() }
    }
}

impl Ops {
    /// Copies a table, reading no entry that its version lacks.
    ///
    /// # Safety
    ///
    /// `table` is null or a table of the version that it states.
    pub unsafe fn read(table: *const Self) -> Outcome<Self> {
        ensure(!table.is_null())?;
        // SAFETY: every version starts with its number.
        let length = match unsafe { table.cast::<u32>().read() } {
            stated if stated <= version(0) => offset_of!(Self, trim),
            stated if stated == version(1) => size_of::<Self>(),
            _ => return Err(Status::NOT_SUPPORTED),
        };
        // SAFETY: that is the version's length, and every entry is optional.
        Ok(unsafe { table_prefix(table, length) })
    }

    /// The addresses of its functions, to tell whether two tables are the same.
    pub fn entries(&self) -> &[usize] {
        // SAFETY: all that follows the version is nullable function pointers.
        unsafe { words_from(self, offset_of!(Self, initialize)) }
    }
}
