//! Memory that needs no GPU driver.

mod os_memory;

pub use os_memory::OsMemory;
