//! Work to do around a `fork`.

/// Runs `before` in a thread that is about to fork, and then `after` in both processes.
pub fn around_fork(before: extern "C" fn(), after: extern "C" fn()) {
    // SAFETY: the C library keeps only the pointers, and forgets them when this code is unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
}
