//! A memory-pool allocator for GPU runtimes.

pub mod ctl;

pub use usmpool_pools::*;
pub use usmpool_providers::*;
