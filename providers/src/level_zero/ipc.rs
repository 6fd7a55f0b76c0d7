//! Sharing device and host memory with other processes.
//!
//! A handle is the driver's, followed by the exporter's process id. On Linux the driver's begins
//! with a file descriptor, which older drivers leave to the program to carry across.

use std::os::fd::AsRawFd;

use level_zero_sys::*;

use super::LevelZeroProvider;
use super::call::{call, returned, warn_on_failure};
use crate::{Address, Error, ErrorKind, Ipc, Result, os};

const NATIVE_SIZE: usize = size_of::<ze_ipc_mem_handle_t>();
const HANDLE_SIZE: usize = NATIVE_SIZE + size_of::<u32>();

fn parse(handle: &[u8]) -> Result<(ze_ipc_mem_handle_t, u32)> {
    let parts = handle.split_first_chunk().and_then(|(&data, process)| {
        Some((
            ze_ipc_mem_handle_t { data },
            u32::from_ne_bytes(process.try_into().ok()?),
        ))
    });
    parts.ok_or_else(|| {
        let message = format!(
            "a Level Zero IPC handle has {HANDLE_SIZE} bytes, not {}",
            handle.len()
        );
        Error::new(ErrorKind::InvalidArgument, message)
    })
}

impl Ipc for LevelZeroProvider {
    fn handle_size(&self) -> usize {
        HANDLE_SIZE
    }

    fn export(&self, address: Address, _size: u64) -> Result<Vec<u8>> {
        self.holdings.require(address)?;
        let (api, mut native) = (self.context.api(), ze_ipc_mem_handle_t::default());
        // SAFETY: the address starts a live allocation.
        unsafe {
            call!(
                api,
                zeMemGetIpcHandle(self.context.handle(), address.as_ptr(), &mut native)
            )
        }?;
        Ok([&native.data[..], &os::process_id().to_ne_bytes()].concat())
    }

    fn unexport(&self, handle: &[u8]) -> Result<()> {
        let (native, _) = parse(handle)?;
        // SAFETY: the driver looks the handle up among those that it gave.
        match unsafe {
            call!(
                self.context.api(),
                zeMemPutIpcHandle(self.context.handle(), native)
            )
        } {
            // Before version 1.6 a handle lasts as long as its memory.
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
            other => other,
        }
    }

    fn open(&self, handle: &[u8], size: u64) -> Result<Address> {
        let (mut native, exporter) = parse(handle)?;
        let [a, b, c, d, ..] = native.data;
        let file = os::file_of_process(exporter, i32::from_ne_bytes([a, b, c, d]))?;
        native.data[..4].copy_from_slice(&file.as_raw_fd().to_ne_bytes());

        let (api, context, device) = (
            self.context.api(),
            self.context.handle(),
            self.device_handle(),
        );
        let mut pointer = std::ptr::null_mut();
        // SAFETY: the handles are valid, and the kernel checks that the file is a GPU buffer.
        unsafe {
            call!(
                api,
                zeMemOpenIpcHandle(context, device, native, 0, &mut pointer)
            )
        }?;
        let address = returned("zeMemOpenIpcHandle", pointer)?;

        let length = self.context.length_from(address).unwrap_or(0);
        if length < size {
            // SAFETY: just opened, and never handed out.
            warn_on_failure(unsafe { self.close(address, size) });
            let message = format!("an IPC handle claims {size} bytes, but its memory has {length}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(address)
    }

    unsafe fn close(&self, address: Address, _size: u64) -> Result<()> {
        // SAFETY: the caller passes an opened allocation that nothing uses.
        unsafe {
            call!(
                self.context.api(),
                zeMemCloseIpcHandle(self.context.handle(), address.as_ptr())
            )
        }
    }
}
