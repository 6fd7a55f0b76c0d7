//! Calling the driver, and turning its results into errors.

use std::ffi::{CStr, c_void};

use level_zero_sys::*;

use crate::{Address, Error, ErrorKind, Result};

/// Calls a function of an [`Api`], which takes an `unsafe` block, and checks its result.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::level_zero::call::check(stringify!($function), $api.$function($($argument),*))
    };
}
pub(super) use call;

#[inline]
pub(super) fn check(function: &'static str, result: ze_result_t) -> Result<()> {
    match result {
        ZE_RESULT_SUCCESS => Ok(()),
        _ => Err(failure(function, result)),
    }
}

#[cold]
fn failure(function: &'static str, result: ze_result_t) -> Error {
    use ErrorKind::*;
    let (kind, message) = match result {
        ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY => (OutOfDeviceMemory, "is out of device memory"),
        ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY => (OutOfHostMemory, "is out of host memory"),
        ZE_RESULT_ERROR_UNSUPPORTED_SIZE => (TooLarge, "finds the size too large"),
        ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT => (InvalidAlignment, "refuses the alignment"),
        ZE_RESULT_ERROR_DEVICE_LOST | ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET => {
            (DeviceLost, "has lost the device")
        }
        ZE_RESULT_ERROR_UNSUPPORTED_FEATURE | ZE_RESULT_ERROR_UNSUPPORTED_VERSION => {
            (Unsupported, "lacks this function")
        }
        ZE_RESULT_ERROR_UNINITIALIZED => (Unavailable, "is missing, has no GPU, or has shut down"),
        ZE_RESULT_ERROR_INVALID_ARGUMENT | ZE_RESULT_ERROR_INVALID_NULL_HANDLE => {
            (InvalidArgument, "refuses an argument")
        }
        _ => (Driver, "failed"),
    };
    Error::new(kind, format_args!("the Level Zero driver {message}"))
        .with_native(function, result.into())
}

/// Reads a list the Level Zero way: one call for its length, and one for its items.
pub(super) fn list<T: Clone + Default>(
    query: impl Fn(*mut u32, *mut T) -> Result<()>,
) -> Result<Vec<T>> {
    let mut count = 0;
    query(&mut count, std::ptr::null_mut())?;
    let mut items = vec![T::default(); count as usize];
    if count > 0 {
        query(&mut count, items.as_mut_ptr())?;
    }
    items.truncate(count as usize);
    Ok(items)
}

/// The address that a successful call of `function` wrote.
pub(super) fn returned(function: &'static str, pointer: *mut c_void) -> Result<Address> {
    Address::from_ptr(pointer).ok_or_else(|| {
        Error::new(
            ErrorKind::Driver,
            "the Level Zero driver returned no memory",
        )
        .with_native(function, 0)
    })
}

/// An extension structure, as a link for `pNext`.
pub(super) fn link<T>(extension: &mut T) -> *mut c_void {
    std::ptr::from_mut(extension).cast()
}

/// The text in a fixed-size C string.
pub(super) fn text(bytes: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(bytes).unwrap_or_default();
    text.to_string_lossy().into_owned()
}

/// Reports a failure to release something, where there is no caller to tell.
pub(super) fn warn_on_failure(result: Result<()>) {
    match result {
        // At exit the loader may go first, and takes everything with it.
        Err(error) if error.kind() != ErrorKind::Unavailable => log::warn!("{error}"),
        _ => {}
    }
}
