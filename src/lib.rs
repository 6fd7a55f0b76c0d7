//! A memory-pool allocator for GPU runtimes.

pub mod ctl;
pub mod record;

pub mod discovery;
#[cfg(any(feature = "cuda", feature = "level-zero", feature = "opencl"))]
mod pool_set;

#[cfg(any(feature = "cuda", feature = "level-zero", feature = "opencl"))]
pub use pool_set::{DeviceId, PoolSet, PoolSetBuilder, Pooling};
pub use usmpool_pools::*;
pub use usmpool_providers::*;

#[cfg(all(doctest, feature = "level-zero"))]
#[doc = include_str!("../docs/embedding.md")]
struct EmbeddingPage;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/pools.md")]
struct PoolsPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/streams.md")]
struct StreamsPage;
