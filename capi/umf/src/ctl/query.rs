//! One ctl call's verb and argument.

use std::ffi::{CStr, CString, c_int};
use std::ptr::null_mut;

use usmpool::ctl::{Type, parse_size};

use crate::ffi::{Buffer, Pointer, Text};
use crate::status::{Outcome, Required, Status, ensure};

/// C's `va_list`. As a parameter it is passed by address.
#[repr(C)]
pub struct VaList([u8; 0]);

/// The `ext_ctl` entry of an ops table.
pub type ExtCtl<S = Pointer> =
    unsafe extern "C" fn(S, Source, Text, Pointer, usize, Verb, *mut VaList) -> Status;

unsafe extern "C" {
    fn usmpool_next_pointer(rest: *mut VaList) -> Pointer;
    fn usmpool_next_index(rest: *mut VaList) -> u64;
    fn usmpool_call_ext_ctl(
        ext_ctl: ExtCtl,
        state: Pointer,
        source: Source,
        path: Text,
        arg: Pointer,
        size: usize,
        verb: Verb,
        rest: *mut VaList,
        ...
    ) -> Status;
}

/// `umf_ctl_query_type_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Verb(u32);

impl Verb {
    pub const READ: Self = Self(0);
    pub const WRITE: Self = Self(1);
    pub const RUN: Self = Self(2);
}

/// `umf_ctl_query_source_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Source(u32);

impl Source {
    pub const PROGRAM: Self = Self(1);
    /// The argument is text, whatever the leaf's type.
    pub const CONFIG: Self = Self(2);
}

pub struct Query {
    pub source: Source,
    pub verb: Verb,
    arg: Pointer,
    size: usize,
    rest: *mut VaList,
}

impl Query {
    /// A call with no argument.
    pub const RUN: Self = Self {
        source: Source::PROGRAM,
        verb: Verb::RUN,
        arg: null_mut(),
        size: 0,
        rest: null_mut(),
    };

    /// # Safety
    ///
    /// For as long as the query lives, `arg` is null or has `size` bytes, and `rest` is null or holds
    /// an argument of the right type for each `{}` in the path.
    pub unsafe fn new(
        source: Source,
        verb: Verb,
        arg: Pointer,
        size: usize,
        rest: *mut VaList,
    ) -> Self {
        Self {
            source,
            verb,
            arg,
            size: if arg.is_null() { 0 } else { size },
            rest,
        }
    }

    /// Lends `use_it` a write of these bytes.
    pub fn with_bytes<T>(source: Source, bytes: &[u8], use_it: impl FnOnce(&Self) -> T) -> T {
        let mut copy = Buffer::new(bytes);
        // SAFETY: the copy outlives the query.
        use_it(&unsafe { Self::new(source, Verb::WRITE, copy.pointer(), bytes.len(), null_mut()) })
    }

    /// Lends `use_it` a write of a value from a config string.
    pub fn with_text<T>(text: &str, use_it: impl FnOnce(&Self) -> T) -> T {
        Self::with_bytes(Source::CONFIG, &[text.as_bytes(), &[0]].concat(), use_it)
    }

    pub fn is_text(&self) -> bool {
        self.source == Source::CONFIG
    }

    /// The next variadic argument, at a place where the path takes a pointer.
    pub(super) fn next_pointer(&self) -> Outcome<Pointer> {
        // SAFETY: the promise made to `new`.
        Ok(unsafe { usmpool_next_pointer(self.variadics()?) })
    }

    /// The next variadic argument, at a place where the path takes an index.
    pub(super) fn next_index(&self) -> Outcome<u64> {
        // SAFETY: the promise made to `new`.
        Ok(unsafe { usmpool_next_index(self.variadics()?) })
    }

    fn variadics(&self) -> Outcome<*mut VaList> {
        if self.rest.is_null() || self.is_text() {
            Err(Status::INVALID_CTL_PATH)
        } else {
            Ok(self.rest)
        }
    }

    /// Passes the query to a table. It consumes none of the variadic arguments.
    ///
    /// # Safety
    ///
    /// `state` is a live state of the table that `ext_ctl` is from.
    pub unsafe fn forward(&self, ext_ctl: Option<ExtCtl>, state: Pointer, path: &str) -> Outcome {
        let (Some(ext_ctl), Ok(path)) = (ext_ctl, CString::new(path)) else {
            return Err(Status::INVALID_CTL_PATH);
        };
        let Self {
            source,
            verb,
            arg,
            size,
            rest,
        } = *self;
        // SAFETY: the caller's promise, and the one made to `new`.
        unsafe {
            usmpool_call_ext_ctl(
                ext_ctl,
                state,
                source,
                Text::lend(&path),
                arg,
                size,
                verb,
                rest,
            )
        }
        .ok()
    }

    /// Whether this is a read with room for a `T`.
    pub fn wants<T>(&self) -> bool {
        self.verb == Verb::READ && size_of::<T>() <= self.size
    }

    /// Answers a read. Any other verb, or too small a buffer, is an invalid argument.
    pub fn reply<T: Copy>(&self, value: T) -> Outcome {
        self.reply_all(&[value])
    }

    pub fn reply_all<T: Copy>(&self, values: &[T]) -> Outcome {
        let length = size_of_val(values);
        ensure(self.verb == Verb::READ && length <= self.size)?;
        // SAFETY: the buffer has room.
        unsafe {
            std::ptr::copy_nonoverlapping(values.as_ptr().cast::<u8>(), self.arg.cast(), length)
        };
        Ok(())
    }

    pub fn reply_text(&self, text: &[u8]) -> Outcome {
        self.reply_all(&[text, &[0]].concat())
    }

    /// The argument of a write or a run.
    pub fn bytes(&self) -> Outcome<&[u8]> {
        ensure(self.verb != Verb::READ && self.size != 0)?;
        // SAFETY: the promise made to `new`.
        Ok(unsafe { std::slice::from_raw_parts(self.arg.cast(), self.size) })
    }

    /// The argument as a string, with or without its terminator.
    pub fn text(&self) -> Outcome<CString> {
        let terminated = [self.bytes()?, &[0]].concat();
        CStr::from_bytes_until_nul(&terminated)
            .ok()
            .map(CStr::to_owned)
            .required()
    }

    fn decode<T, const N: usize>(
        &self,
        binary: fn([u8; N]) -> T,
        typed: fn(&str) -> Option<T>,
    ) -> Outcome<T> {
        match self.is_text() {
            true => typed(self.text()?.to_string_lossy().trim()),
            false => self.bytes()?.first_chunk().copied().map(binary),
        }
        .required()
    }

    /// The argument as a `size_t`.
    pub fn size(&self) -> Outcome<u64> {
        self.decode(u64::from_ne_bytes, |text| {
            number(text).or_else(|| parse_size(text))
        })
    }

    pub fn int(&self) -> Outcome<c_int> {
        self.decode(c_int::from_ne_bytes, |text| number(text)?.try_into().ok())
    }

    pub fn flag(&self) -> Outcome<bool> {
        self.decode(
            |[byte]| byte != 0,
            |text| match text {
                "y" | "Y" => Some(true),
                "n" | "N" => Some(false),
                _ => Type::Bool.parse(text)?.as_bool(),
            },
        )
    }
}

/// A decimal or hexadecimal number.
pub(super) fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}
