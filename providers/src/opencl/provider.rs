//! The provider: allocations of each kind, and the free policies.

use std::any::Any;

use cl3::ext as cl;

use super::facts::{LARGEST_DRIVER_ALIGNMENT, describe};
use super::object::failed;
use super::usm::Usm;
use super::{OpenClContext, OpenClMemory, devices};
use crate::deferred::DeferredFrees;
use crate::{
    Address, Error, ErrorKind, FreePolicy, Interop, Provider, ProviderInfo, Result, Stream,
    Transfer,
};

const ALLOW_UNRESTRICTED_SIZE_INTEL: u64 = 1 << 23;
/// While other threads free without pause, NVIDIA's driver refuses one call in three. So this many in a row
/// happen once in billions. A lock would not keep out the runtime's own frees.
const SVM_ATTEMPTS_IN_A_RACE: u32 = 20;

/// One kind of OpenCL memory on one device.
pub struct OpenClProvider {
    context: OpenClContext,
    memory: OpenClMemory,
    info: ProviderInfo,
    /// `None` for SVM.
    pub(super) usm: Option<Usm>,
    deferred: DeferredFrees,
}

impl OpenClProvider {
    /// `memory` in the shared context of the best device that offers it.
    pub fn discover(memory: OpenClMemory) -> Result<Self> {
        let devices = devices()?;
        let offering = devices
            .iter()
            .find(|device| device.offers.contains(&memory));
        match (offering, devices.first()) {
            (Some(device), _) => Self::new(&OpenClContext::shared(device)?, memory),
            (None, Some(device)) => Err(device.lacks(memory)),
            (None, None) => Err(Error::new(
                ErrorKind::Unavailable,
                "no OpenCL driver shows a device",
            )),
        }
    }

    /// `memory` in `context`.
    ///
    /// For SVM in an adopted context that has neither queues nor a wait callback, a
    /// [`ProviderHandle`](crate::ProviderHandle) can be made only with the immediate free policy.
    pub fn new(context: &OpenClContext, memory: OpenClMemory) -> Result<Self> {
        let device = context.device();
        if !device.offers.contains(&memory) {
            return Err(device.lacks(memory));
        }
        let usm = (!memory.is_svm()).then(|| Usm::load(device, memory));
        Ok(Self {
            context: context.clone(),
            memory,
            info: describe(device, memory),
            usm: usm.transpose()?,
            deferred: DeferredFrees::default(),
        })
    }

    /// The provider's context.
    pub fn context(&self) -> &OpenClContext {
        &self.context
    }

    /// The provider's kind of memory.
    pub fn memory(&self) -> OpenClMemory {
        self.memory
    }

    fn allocate_svm(&self, mut flags: u64, size: usize, align: u32) -> Result<Address> {
        flags |= cl::CL_MEM_READ_WRITE;
        if self.memory == OpenClMemory::SvmFine {
            flags |= cl::CL_MEM_SVM_FINE_GRAIN_BUFFER;
        }
        let attempts = match self.context.device().svm_races_with_frees {
            true => SVM_ATTEMPTS_IN_A_RACE,
            false => 1,
        };
        // SAFETY: the context is retained, and the device offers this kind.
        let attempt =
            || unsafe { cl3::memory::svm_alloc(self.context.as_raw(), flags, size, align) };
        let address = (0..attempts).find_map(|_| Address::from_ptr(attempt().ok()?));
        address.ok_or_else(|| self.svm_refusal(size as u64).with_native("clSVMAlloc", 0))
    }

    /// The driver gives no reason. The arguments are valid, so only the size can be at fault.
    fn svm_refusal(&self, size: u64) -> Error {
        let (driver, largest) = (&self.info.driver, self.info.max_allocation);
        if size > largest && !self.context.device().is_intel_gpu {
            let message = format_args!(
                "{driver} refused {size} bytes of SVM: it does not relax its limit of {largest}"
            );
            return Error::new(ErrorKind::TooLarge, message);
        }
        let message = format_args!("{driver} has no room for {size} bytes of SVM");
        Error::new(ErrorKind::OutOfDeviceMemory, message)
    }

    /// # Safety
    ///
    /// `address` is a live allocation of this provider; unless `wait`, the device has finished with it.
    unsafe fn release(&self, address: Address, wait: bool) -> Result<()> {
        // For USM too: on Intel's CPU driver, the blocking free misses a kernel that was given the
        // pointer as SVM.
        if wait {
            self.context.finish()?;
        }
        if let Some(usm) = &self.usm {
            // SAFETY: the caller vouches for the address.
            return unsafe { usm.free(&self.context, address, wait) };
        }
        // SAFETY: the caller vouches for the address, and no work uses it any more.
        unsafe { cl3::memory::svm_free(self.context.as_raw(), address.as_ptr()) }
            .map_err(failed("clSVMFree"))
    }
}

// SAFETY: allocations are the driver's, and `info` never changes.
unsafe impl Provider for OpenClProvider {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn allocate(&self, size: u64, align: u64) -> Result<Address> {
        self.deferred_bytes(false);
        let align = align.min(LARGEST_DRIVER_ALIGNMENT) as u32;
        let relax = size > self.info.max_allocation && self.context.device().is_intel_gpu;
        let flags = if relax {
            ALLOW_UNRESTRICTED_SIZE_INTEL
        } else {
            0
        };
        match &self.usm {
            Some(usm) => usm.allocate(&self.context, flags, size as usize, align),
            None => self.allocate_svm(flags, size as usize, align),
        }
    }

    unsafe fn free(&self, address: Address, size: u64, policy: FreePolicy) -> Result<()> {
        // A wait callback that was set after the policy leaves only the blocking way.
        if policy == FreePolicy::Deferred && self.context.can_mark() {
            self.deferred_bytes(false);
            // With no memory to note the free in, waiting for the queues keeps its promise too.
            let events = self.context.mark_queues();
            match events.and_then(|events| self.deferred.push(address, size, events)) {
                Err(error) if error.is_out_of_memory() => {}
                result => return result,
            }
        }
        // SAFETY: the caller vouches for the address, and chose whether to wait.
        unsafe { self.release(address, policy != FreePolicy::Immediate) }
    }

    fn supports(&self, policy: FreePolicy) -> bool {
        match policy {
            FreePolicy::Blocking => self.usm.is_some() || self.context.can_finish(),
            FreePolicy::Deferred => self.context.can_mark(),
            FreePolicy::Immediate => true,
        }
    }

    fn policy_refusal(&self, policy: FreePolicy) -> Error {
        let (memory, driver) = (self.memory, &self.info.driver);
        let message = match policy {
            FreePolicy::Deferred => format!(
                "the deferred free policy is unsupported by {driver} for {memory} unless the \
                 context's queues are adopted and it has no wait callback"
            ),
            _ => format!(
                "a blocking free of {memory} is unsupported by {driver} in an adopted context \
                 whose work is unknown: adopt its queues, set a wait callback, or choose the \
                 immediate free policy"
            ),
        };
        Error::new(ErrorKind::Unsupported, message)
    }

    fn check_stream(&self, stream: &dyn Stream) -> Result<()> {
        let queue = (stream as &dyn Any).downcast_ref();
        queue.map_or(Ok(()), |queue| self.context.check_queue(queue))
    }

    fn interop(&self) -> Option<&dyn Interop> {
        Some(self)
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self)
    }

    fn host_memory(&self) -> Result<Box<dyn Provider>> {
        // Kernels are given SVM and USM pointers by different calls, so the family must stay the same.
        let memory = match self.memory.is_svm() {
            true => OpenClMemory::SvmFine,
            false => OpenClMemory::UsmHost,
        };
        Ok(Box::new(Self::new(&self.context, memory)?))
    }

    fn deferred_bytes(&self, wait: bool) -> u64 {
        // SAFETY: `free` was given each address, its events have completed, and it is collected once.
        self.deferred
            .collect(wait, |address| unsafe { self.release(address, false) })
    }
}

impl Drop for OpenClProvider {
    fn drop(&mut self) {
        self.deferred_bytes(true);
    }
}
