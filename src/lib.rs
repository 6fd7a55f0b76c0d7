//! A memory-pool allocator for GPU runtimes.

pub mod ctl;
pub mod record;

pub mod discovery;

pub use usmpool_pools::*;
pub use usmpool_providers::*;
