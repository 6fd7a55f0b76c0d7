//! Sharing device and host memory with other processes.
//!
//! A handle is the driver's, followed by the exporter's process id. On Linux the driver's begins
//! with a file descriptor, which older drivers leave to the program to carry across.

use std::sync::Mutex;

use level_zero_sys::*;

use super::call::{call, returned, warn_on_failure};
use super::{LevelZeroContext, LevelZeroProvider};
use crate::unwind::lock;
use crate::{Address, Error, ErrorKind, Ipc, MemoryKind, Result, os};

const NATIVE_SIZE: usize = size_of::<ze_ipc_mem_handle_t>();
const HANDLE_SIZE: usize = NATIVE_SIZE + size_of::<u32>();

/// Earlier drivers open host memory as device memory, which the host can't touch.
const FIRST_WITH_HOST_IPC: [u32; 3] = [1, 3, 25593];

/// Held while we or the driver may open a buffer's file, as [`os::lend_file`] requires.
static FILES: Mutex<()> = Mutex::new(());

pub(super) fn is_offered(context: &LevelZeroContext, kind: MemoryKind) -> bool {
    match kind {
        MemoryKind::Device => true,
        MemoryKind::Host => context.driver().version >= FIRST_WITH_HOST_IPC,
        MemoryKind::Shared => false,
    }
}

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

impl LevelZeroProvider {
    fn check_opened(&self, address: Address, size: u64) -> Result<()> {
        let length = self.context.length_from(address)?;
        let found = self
            .context
            .properties_at(address)?
            .map(|properties| properties.r#type);
        let message = if length < size {
            format!("an IPC handle claims {size} bytes, but its memory has {length}")
        } else if self.info.host_accessible && found == Some(ZE_MEMORY_TYPE_DEVICE) {
            "a provider of host memory can't open a handle of device memory".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }
}

impl Ipc for LevelZeroProvider {
    fn handle_size(&self) -> usize {
        HANDLE_SIZE
    }

    fn export(&self, address: Address, _size: u64) -> Result<Vec<u8>> {
        self.holdings.require(address)?;
        let (api, mut native) = (self.context.api(), ze_ipc_mem_handle_t::default());
        let _turn = lock(&FILES);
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
        let _turn = lock(&FILES);
        let file = os::file_of_process(exporter, i32::from_ne_bytes([a, b, c, d]))?;

        let (api, context, device) = (
            self.context.api(),
            self.context.handle(),
            self.device_handle(),
        );
        let mut pointer = std::ptr::null_mut();
        // Whether the driver closes the file depends on its version and on the kind of memory.
        os::lend_file(file, |descriptor| {
            native.data[..4].copy_from_slice(&descriptor.to_ne_bytes());
            // SAFETY: the handles are valid, and the kernel checks that the file is a GPU buffer.
            unsafe {
                call!(
                    api,
                    zeMemOpenIpcHandle(context, device, native, 0, &mut pointer)
                )
            }
        })?;
        let address = returned("zeMemOpenIpcHandle", pointer)?;
        self.check_opened(address, size).inspect_err(|_| {
            // SAFETY: just opened, and never handed out.
            warn_on_failure(unsafe { self.close(address, size) });
        })?;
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
