//! The C library's pools, streams and captures, as owned values.

use std::ffi::{c_int, c_void};
use std::ptr;

use pyo3::prelude::*;

/// A `usmpool_pool *`, `usmpool_stream *` or `usmpool_capture *`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(*mut c_void);

// SAFETY: every function of the C library may be called from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

const STREAM_TRANSIENT: u32 = 2;

unsafe extern "C" {
    fn usmpool_stream_adopt(pool: Handle, native: usize, flags: u32, stream: &mut Handle) -> c_int;
    fn usmpool_stream_synchronize(stream: Handle) -> c_int;
    fn usmpool_stream_release(stream: Handle) -> c_int;
    fn usmpool_allocate_on(
        pool: Handle,
        size: usize,
        alignment: usize,
        stream: Handle,
        block: &mut usize,
    ) -> c_int;
    fn usmpool_free_on(pool: Handle, block: usize, stream: Handle) -> c_int;
    fn usmpool_try_allocate_on(
        pool: Handle,
        size: usize,
        alignment: usize,
        stream: Handle,
        block: &mut usize,
    ) -> c_int;
    fn usmpool_try_free_on(pool: Handle, block: usize, stream: Handle, freed: &mut bool) -> c_int;
    fn usmpool_capture_new(pool: Handle, capture: &mut Handle) -> c_int;
    fn usmpool_capture_begin(capture: Handle, stream: Handle) -> c_int;
    fn usmpool_capture_end(capture: Handle) -> c_int;
    fn usmpool_capture_release(capture: Handle) -> c_int;
}

/// The status of a failed call. Its message is the thread's last error.
pub struct Failure(c_int);

impl From<Failure> for PyErr {
    fn from(Failure(status): Failure) -> Self {
        Python::attach(|py| {
            let library = py.import("usmpool._library");
            let error = library.and_then(|library| library.call_method1("last_error", (status,)));
            error.map_or_else(|error| error, Self::from_value)
        })
    }
}

fn check(status: c_int) -> Result<(), Failure> {
    match status {
        0 => Ok(()),
        _ => Err(Failure(status)),
    }
}

fn make(call: impl FnOnce(&mut Handle) -> c_int) -> Result<Handle, Failure> {
    let mut handle = Handle(ptr::null_mut());
    check(call(&mut handle)).map(|()| handle)
}

/// A pool that is never closed.
pub struct Pool(Handle);

impl Pool {
    /// # Safety
    ///
    /// `address` is a `usmpool_pool *` that stays open.
    pub unsafe fn new(address: usize) -> Self {
        Self(Handle(ptr::with_exposed_provenance_mut(address)))
    }

    /// A stream whose events stand for the whole device. CuPy destroys streams without notice, and
    /// can't say which other streams use an array.
    ///
    /// # Safety
    ///
    /// `native` is a stream of the pool's device whenever the result is allocated on.
    pub unsafe fn adopt(&self, native: usize) -> Result<Stream, Failure> {
        // SAFETY: the pool is open, and the caller vouches for the stream.
        make(|stream| unsafe { usmpool_stream_adopt(self.0, native, STREAM_TRANSIENT, stream) })
            .map(Stream)
    }

    /// The address of a new block.
    pub fn allocate(&self, size: usize, stream: &Stream) -> Result<usize, Failure> {
        let mut block = 0;
        // SAFETY: both handles are live.
        check(unsafe { usmpool_allocate_on(self.0, size, 0, stream.0, &mut block) })?;
        Ok(block)
    }

    /// # Safety
    ///
    /// No later work uses the block.
    pub unsafe fn free(&self, block: usize, stream: &Stream) -> Result<(), Failure> {
        // SAFETY: both handles are live, and the caller vouches for the block.
        check(unsafe { usmpool_free_on(self.0, block, stream.0) })
    }

    /// The address of a block that takes no call to the driver, if there is one.
    pub fn try_allocate(&self, size: usize, stream: &Stream) -> Option<usize> {
        let mut block = 0;
        // SAFETY: both handles are live. A failure leaves null.
        unsafe { usmpool_try_allocate_on(self.0, size, 0, stream.0, &mut block) };
        (block != 0).then_some(block)
    }

    /// Frees a block if that takes no call to the driver, and says whether it did.
    ///
    /// # Safety
    ///
    /// No later work uses the block.
    pub unsafe fn try_free(&self, block: usize, stream: &Stream) -> bool {
        let mut freed = false;
        // SAFETY: both handles are live, and the caller vouches for the block. A failure leaves false.
        unsafe { usmpool_try_free_on(self.0, block, stream.0, &mut freed) };
        freed
    }

    /// A closed capture scope.
    pub fn new_capture(&self) -> Result<Capture, Failure> {
        // SAFETY: the pool is open.
        make(|capture| unsafe { usmpool_capture_new(self.0, capture) }).map(Capture)
    }
}

/// A reference to an adopted stream.
pub struct Stream(Handle);

impl Stream {
    /// Waits for the whole device.
    pub fn synchronize(&self) -> Result<(), Failure> {
        // SAFETY: the handle is live.
        check(unsafe { usmpool_stream_synchronize(self.0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { usmpool_stream_release(self.0) };
    }
}

/// Keeps a graph's blocks at their addresses until it is dropped.
pub struct Capture(Handle);

impl Capture {
    /// Opens the scope for `stream`.
    pub fn begin(&self, stream: &Stream) -> Result<(), Failure> {
        // SAFETY: both handles are live.
        check(unsafe { usmpool_capture_begin(self.0, stream.0) })
    }

    /// Closes the scope for all of its streams.
    pub fn end(&self) -> Result<(), Failure> {
        // SAFETY: the handle is live.
        check(unsafe { usmpool_capture_end(self.0) })
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { usmpool_capture_release(self.0) };
    }
}
