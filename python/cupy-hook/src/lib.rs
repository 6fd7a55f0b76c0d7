//! The module `usmpool._cupy_hook`: what runs each time that CuPy makes or drops an array.
//!
//! `usmpool.cupy` opens the pools, and deals with running out of memory.

mod block;
mod device;
mod driver;
mod library;
mod streams;

use std::sync::OnceLock;

use pyo3::exceptions::{PyIndexError, PyMemoryError};
use pyo3::prelude::*;

use crate::block::Block;
use crate::device::Device;

/// Makes CuPy's `MemoryPointer`s.
#[pyclass(frozen)]
struct Allocator {
    open: Py<PyAny>,
    recover: Py<PyAny>,
    null_is_per_thread: bool,
    runtime: Py<PyAny>,
    get_device: Py<PyAny>,
    unowned_memory: Py<PyAny>,
    memory_pointer: Py<PyAny>,
    /// Counted on first use, since that starts the driver. They last as long as the process.
    devices: OnceLock<&'static [OnceLock<Device>]>,
}

#[pymethods]
impl Allocator {
    /// `open` gives a device's `usmpool_pool *`. `recover` is given a size that found no room.
    #[new]
    fn new(
        py: Python<'_>,
        open: Py<PyAny>,
        recover: Py<PyAny>,
        null_is_per_thread: bool,
    ) -> PyResult<Self> {
        let cuda = py.import("cupy")?.getattr("cuda")?;
        let runtime = cuda.getattr("runtime")?;
        Ok(Self {
            open,
            recover,
            null_is_per_thread,
            get_device: runtime.getattr("getDevice")?.unbind(),
            runtime: runtime.unbind(),
            unowned_memory: cuda.getattr("UnownedMemory")?.unbind(),
            memory_pointer: cuda.getattr("MemoryPointer")?.unbind(),
            devices: OnceLock::new(),
        })
    }

    /// The function for `cupy.cuda.set_allocator`.
    #[pyo3(signature = (size, /))]
    fn allocate<'py>(&self, size: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        match self.attempt(size) {
            Err(error) if error.is_instance_of::<PyMemoryError>(size.py()) => {
                self.recover.bind(size.py()).call1((size,))
            }
            outcome => outcome,
        }
    }

    /// Allocates on the current device and stream, with no recovery.
    #[pyo3(signature = (size, /))]
    fn attempt<'py>(&self, size: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = size.py();
        let (index, bytes) = (self.current_device(py)?, size.extract()?);
        let block = (bytes != 0).then(|| Block::new(py, self.device(py, index)?, bytes));
        let block = block.transpose()?;
        // CuPy takes an `intptr_t`.
        let address = block.as_ref().map_or(0, |it| it.address().cast_signed());
        let memory = (self.unowned_memory.bind(py)).call1((address, size, block, index))?;
        self.memory_pointer.bind(py).call1((memory, 0))
    }

    /// Takes back the memory of every graph, or returns false if one is being captured.
    fn release_graphs(&self, py: Python<'_>) -> PyResult<bool> {
        let slots = self.devices.get().copied().unwrap_or_default();
        for device in slots.iter().filter_map(OnceLock::get) {
            if !device.release_graphs(py)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Allocator {
    fn slots(&self, py: Python<'_>) -> PyResult<&'static [OnceLock<Device>]> {
        if let Some(slots) = self.devices.get() {
            return Ok(slots);
        }
        let count: usize = (self.runtime.call_method0(py, "getDeviceCount")?).extract(py)?;
        let slots = || &*Vec::from_iter((0..count).map(|_| OnceLock::new())).leak();
        Ok(self.devices.get_or_init(slots))
    }

    fn current_device(&self, py: Python<'_>) -> PyResult<usize> {
        match self.slots(py)?.len() {
            1 => Ok(0),
            _ => self.get_device.bind(py).call0()?.extract(),
        }
    }

    fn device(&self, py: Python<'_>, index: usize) -> PyResult<&'static Device> {
        let slot = self.slots(py)?.get(index);
        let slot = slot.ok_or_else(|| PyIndexError::new_err("there is no such CUDA device"))?;
        if let Some(device) = slot.get() {
            return Ok(device);
        }
        let pool = self.open.call1(py, (index,))?.extract(py)?;
        // SAFETY: `usmpool.cupy` gives the device's pool, and never closes it.
        let device = unsafe { Device::new(py, index, pool, self.null_is_per_thread) }?;
        // If another thread came first, this drops `device`, which may call the driver.
        Ok(py.detach(|| slot.get_or_init(|| device)))
    }
}

#[pymodule]
mod _cupy_hook {
    #[pymodule_export]
    use super::Allocator;
}
