//! Work to do when the process ends.

/// Runs `hook` when the process exits normally, or when this library is unloaded.
pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the C library keeps only the pointer, and calls it before this code is unmapped.
    unsafe { libc::atexit(hook) };
}
