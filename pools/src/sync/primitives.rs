//! What the locks are built from. The models in `tests/loom` supply a module of their own instead.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, compiler_fence};
pub(crate) use std::sync::{Mutex, MutexGuard};
pub(crate) use std::thread::sleep;
pub(crate) use std::thread_local as thread_locals;

pub(crate) use crossbeam_utils::Backoff as Spinner;
pub(crate) use usmpool_providers::os::{has_process_barrier, process_barrier};
pub(crate) use usmpool_providers::{HeldRank, try_new_box};
