//! What the CUDA driver knows about a stream, and CuPy does not.

use std::ffi::c_int;

use libloading::{Error, Library};

/// `CU_STREAM_LEGACY`. Null means the same.
const STREAM_LEGACY: usize = 1;
/// `CU_STREAM_PER_THREAD`.
pub const STREAM_PER_THREAD: usize = 2;

/// The loaded driver.
pub struct Driver {
    is_capturing: unsafe extern "C" fn(usize, &mut c_int) -> c_int,
    get_id: unsafe extern "C" fn(usize, &mut u64) -> c_int,
    _library: Library,
}

impl Driver {
    /// Loads it, but does not start it.
    pub fn load() -> Result<Self, Error> {
        // SAFETY: the signatures are those of `cuda.h`, and the library is kept with them.
        unsafe {
            let library = Library::new("libcuda.so.1")?;
            Ok(Self {
                is_capturing: *library.get(b"cuStreamIsCapturing")?,
                get_id: *library.get(b"cuStreamGetId")?,
                _library: library,
            })
        }
    }

    /// Whether a capture has begun and not ended, even if it has failed.
    ///
    /// # Safety
    ///
    /// `stream` has not been destroyed.
    pub unsafe fn is_capturing(&self, stream: usize) -> bool {
        let mut status = 0;
        // SAFETY: the caller's promise.
        stream > STREAM_LEGACY
            && unsafe { (self.is_capturing)(stream, &mut status) } == 0
            && status != 0
    }

    /// A number that no other stream with this handle has ever had.
    ///
    /// # Safety
    ///
    /// `stream` has not been destroyed. Asking during its capture breaks the capture.
    pub unsafe fn unique_id(&self, stream: usize) -> Option<u64> {
        let mut id = 0;
        // SAFETY: the caller's promise.
        (stream <= STREAM_PER_THREAD || unsafe { (self.get_id)(stream, &mut id) } == 0)
            .then_some(id)
    }
}
