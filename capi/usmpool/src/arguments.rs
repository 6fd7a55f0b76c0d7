//! Checks and conversions of what C passes in and gets back.

use std::ffi::{CStr, CString, c_char, c_void};

use usmpool::{Address, Error, ErrorKind, Result};

/// Refuses null.
#[inline]
pub fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| invalid(format_args!("{name} is null")))
}

/// The address of a block.
#[inline]
pub fn address(block: *const c_void) -> Result<Address> {
    Address::from_ptr(block)
        .ok_or_else(|| Error::new(ErrorKind::InvalidPointer, "the block is null"))
}

/// Reads a string.
///
/// # Safety
///
/// `pointer` is null or a C string that lasts for `'a`.
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    required((!pointer.is_null()).then_some(()), name)?;
    // SAFETY: it is not null, and the caller vouches for the rest.
    let bytes = unsafe { CStr::from_ptr(pointer) };
    let text = bytes.to_str();
    text.map_err(|error| invalid(format_args!("{name} is not UTF-8: {error}")))
}

/// Reads an array, which may be null if it is empty.
///
/// # Safety
///
/// `start` is null or has `length` items that last for `'a`.
pub unsafe fn array<'a, T>(start: *const T, length: usize, name: &str) -> Result<&'a [T]> {
    if length == 0 {
        return Ok(&[]);
    }
    required((!start.is_null()).then_some(()), name)?;
    // SAFETY: it is not null, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts(start, length) })
}

/// Text for C, with any zero byte spelled out.
pub fn c_string(text: String) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// An [`ErrorKind::InvalidArgument`].
#[cold]
pub fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
