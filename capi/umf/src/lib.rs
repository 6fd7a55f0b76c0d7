//! `libumf.so.1`: the C interface of Intel's Unified Memory Framework, translated to usmpool.
//!
//! UMF's headers document each export and state its contract, which is what "the caller's promise"
//! means in this crate. As in UMF, every provider and pool is an ops table with a state pointer.
//! The built-in tables wrap usmpool's handles, and users' own tables get wrapped in one.

#[macro_use]
mod export;

mod ctl;
mod ffi;
mod ipc;
mod library;
mod logger;
mod memspace;
mod pool;
mod properties;
mod provider;
mod status;
mod table;
