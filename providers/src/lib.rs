//! Where usmpool's memory comes from: the [`Provider`] trait, its back ends, accounting and budgets.

mod address;
mod error;
mod handle;
pub mod host;
pub mod os;
mod provider;
mod stream;

pub use address::Address;
pub use error::{Error, ErrorKind, Fault, NativeError, OutOfMemory, Result, Shortage};
pub use handle::{Effort, ProviderHandle, Reclaim, Registration};
pub use provider::{
    Chunk, Device, DeviceKey, FreePolicy, Ipc, MemoryKind, Provider, ProviderInfo, VirtualMemory,
};
pub use stream::{Event, EventHandle, Stream, StreamHandle, StreamInfo};
