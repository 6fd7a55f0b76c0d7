//! Raw Level Zero declarations, loaded at run time.
//!
//! This is the part of `ze_api.h` that a memory allocator needs, under the header's own names. The
//! [specification](https://oneapi-src.github.io/level-zero-spec/) documents each item. Building
//! needs no SDK: [`Api::load`] opens the loader.
//!
//! A structure's `Default` is all zeros but for its `stype`.
#![allow(non_camel_case_types, non_snake_case, clippy::too_many_arguments)]

mod api;
mod constants;
mod types;

pub use api::{Api, LOADER_NAME};
pub use constants::*;
pub use libloading::Error as LoadError;
pub use types::*;

#[cfg(test)]
mod header_check;
