//! A memory-pool allocator for GPU runtimes.

pub use usmpool_pools::*;
pub use usmpool_providers::*;
