//! Finding devices, and a context's pool set. `scripts/tests/12-embedding` runs the ignored tests.
#![allow(clippy::undocumented_unsafe_blocks)]

mod discovery;
#[cfg(feature = "level-zero")]
mod level_zero;
#[cfg(feature = "opencl")]
mod opencl;
