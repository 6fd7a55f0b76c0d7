//! A context, adopted from a runtime or made here.

use std::sync::Arc;

use level_zero_sys::*;

use super::call::{call, link, returned, warn_on_failure};
use super::{LevelZeroDevice, LevelZeroDriver, Loader};
use crate::weak_list::WeakList;
use crate::{Address, Error, ErrorKind, FreePolicy, Result, os};

/// A Level Zero context with its devices. Clones share it, and providers keep it alive.
#[derive(Clone, Debug)]
pub struct LevelZeroContext(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    loader: Loader,
    handle: ze_context_handle_t,
    owned: bool,
    driver: LevelZeroDriver,
    devices: Vec<LevelZeroDevice>,
}

impl LevelZeroContext {
    /// Finds the GPU numbered `index`, counting through all drivers, and a context that has it.
    /// The GPUs of one driver get the same context, so that each can use the others' host memory.
    pub fn discover(index: usize) -> Result<(Self, ze_device_handle_t)> {
        static MADE: WeakList<Shared> = WeakList::new();

        let loader = Loader::system()?;
        let drivers = loader.drivers()?;
        let gpus = || {
            drivers
                .iter()
                .flat_map(|driver| driver.devices.iter().map(move |gpu| (driver, gpu)))
        };
        let (driver, gpu) = gpus().nth(index).ok_or_else(|| {
            let message = format!(
                "there is no Level Zero device {index}: found {}",
                gpus().count()
            );
            Error::new(ErrorKind::Unavailable, message)
        })?;

        let create = || {
            let mut handle = ze_context_handle_t::default();
            // SAFETY: the loader gave the driver.
            unsafe {
                call!(
                    loader.api(),
                    zeContextCreate(driver.handle, &Default::default(), &mut handle)
                )
            }?;
            Ok::<_, Error>(Arc::new(Shared {
                loader,
                handle,
                owned: true,
                driver: driver.clone(),
                devices: driver.devices.clone(),
            }))
        };
        let context = MADE.find_or_add(|made| made.driver.handle == driver.handle, create)?;
        Ok((Self(context), gpu.handle))
    }

    /// Uses a runtime's context, and never destroys it. With no `devices`, it is taken to have all
    /// the GPUs of the first driver.
    ///
    /// # Safety
    ///
    /// The handles are valid ones of `loader`, the devices are the context's, and the context
    /// outlives everything made from the result.
    pub unsafe fn adopt(
        loader: Loader,
        handle: ze_context_handle_t,
        devices: &[ze_device_handle_t],
    ) -> Result<Self> {
        if handle.0.is_null() || devices.iter().any(|device| device.0.is_null()) {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "a Level Zero context or device handle is null",
            ));
        }
        let drivers = loader.drivers()?;
        let lists_ours = |driver: &&LevelZeroDriver| {
            devices
                .iter()
                .any(|&device| find(&driver.devices, device).is_some())
        };
        // A driver that shows tiles as devices does not list their parent.
        let driver = drivers.iter().find(lists_ours).or(drivers.first());
        let query = if driver.is_some() {
            LevelZeroDevice::query
        } else {
            LevelZeroDevice::query_basics
        };
        let driver = driver.cloned().unwrap_or_default();
        let devices = match devices {
            [] => driver.devices.clone(),
            _ => devices
                .iter()
                .map(|&device| match find(&driver.devices, device) {
                    // Only the driver's list knows a sub-device's parent.
                    Some(listed) => Ok(listed.clone()),
                    // SAFETY: the caller vouches for the devices.
                    None => unsafe { query(loader.api(), device) },
                })
                .collect::<Result<_>>()?,
        };
        Ok(Self(Arc::new(Shared {
            loader,
            handle,
            owned: false,
            driver,
            devices,
        })))
    }

    /// Its handle.
    pub fn handle(&self) -> ze_context_handle_t {
        self.0.handle
    }

    /// The raw functions of its loader.
    pub fn api(&self) -> &'static Api {
        self.0.loader.api()
    }

    /// Its driver.
    pub fn driver(&self) -> &LevelZeroDriver {
        &self.0.driver
    }

    /// Its devices, each with its sub-devices.
    pub fn devices(&self) -> &[LevelZeroDevice] {
        &self.0.devices
    }

    /// One of its devices or sub-devices.
    pub fn device(&self, handle: ze_device_handle_t) -> Result<&LevelZeroDevice> {
        find(self.devices(), handle).ok_or_else(|| {
            let message = format!("Level Zero device {:p} is not in this context", handle.0);
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }

    /// Whether `device` can use memory that is on `owner`.
    pub fn can_access(
        &self,
        device: ze_device_handle_t,
        owner: ze_device_handle_t,
    ) -> Result<bool> {
        self.device(device).and(self.device(owner))?;
        let mut can = 0;
        // SAFETY: both are devices of this context.
        unsafe { call!(self.api(), zeDeviceCanAccessPeer(device, owner, &mut can)) }?;
        Ok(can != 0)
    }

    /// The bytes in a cache line of one of its devices, if the driver says.
    pub fn cache_line_size(&self, device: ze_device_handle_t) -> Option<u64> {
        self.device(device).ok()?;
        let mut line = ze_device_cache_line_size_ext_t::default();
        let mut cache = ze_device_cache_properties_t {
            pNext: link(&mut line),
            ..Default::default()
        };
        // SAFETY: the device is this context's. A driver skips or refuses an unknown extension.
        unsafe {
            call!(
                self.api(),
                zeDeviceGetCacheProperties(device, &mut 1, &mut cache)
            )
        }
        .ok()?;
        Some(line.cacheLineSize as u64).filter(|&size| size > 0)
    }

    /// Whether the driver can free memory under `policy`.
    pub fn supports(&self, policy: FreePolicy) -> bool {
        let has_policies = self.driver().has_free_policies;
        match policy {
            FreePolicy::Immediate => true,
            FreePolicy::Blocking => has_policies,
            FreePolicy::Deferred => has_policies && self.defers_a_free(),
        }
    }

    /// Drivers, old and new, leave their list of policies unwritten, so only a trial tells.
    fn defers_a_free(&self) -> bool {
        let mut byte = std::ptr::null_mut();
        // SAFETY: the context is valid, and the byte is freed once, unused.
        unsafe {
            let allocated = call!(
                self.api(),
                zeMemAllocHost(self.handle(), &Default::default(), 1, 0, &mut byte)
            );
            let byte = allocated.and_then(|()| returned("zeMemAllocHost", byte));
            byte.and_then(|byte| {
                let deferred = self.free(byte, FreePolicy::Deferred);
                deferred.inspect_err(|_| warn_on_failure(self.free(byte, FreePolicy::Immediate)))
            })
            .is_ok()
        }
    }

    /// # Safety
    ///
    /// `address` is as the driver returned it, and not yet freed.
    pub(super) unsafe fn free(&self, address: Address, policy: FreePolicy) -> Result<()> {
        let (api, context, pointer) = (self.api(), self.handle(), address.as_ptr());
        let with = |flag| ze_memory_free_ext_desc_t {
            freePolicy: flag,
            ..Default::default()
        };
        let blocking = with(ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE);
        let deferred = with(ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_DEFER_FREE);
        // SAFETY: the caller's promise.
        let result = unsafe {
            match policy {
                FreePolicy::Immediate => call!(api, zeMemFree(context, pointer)),
                FreePolicy::Blocking => call!(api, zeMemFreeExt(context, &blocking, pointer)),
                FreePolicy::Deferred => call!(api, zeMemFreeExt(context, &deferred, pointer)),
            }
        };
        match result {
            // At exit the loader may go first, and takes the memory with it.
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(()),
            other => other,
        }
    }

    /// The driver's figure. On a discrete card Intel's counts every process, once its memory is
    /// backed. Under i915 it never changes for a user who lacks `CAP_PERFMON`.
    pub(super) fn free_memory(&self, device: &LevelZeroDevice) -> Option<u64> {
        if !self.driver().reports_free_memory {
            return None;
        }
        // SAFETY: the structure extends a device's properties.
        let usable: ze_device_usablemem_size_ext_properties_t = unsafe { self.extension(device) }?;
        Some(usable.currUsableMemSize)
    }

    /// The number by which Windows knows the device.
    pub(super) fn luid_of(&self, device: &LevelZeroDevice) -> Option<os::Luid> {
        // SAFETY: the structure extends a device's properties.
        let identity: ze_device_luid_ext_properties_t = unsafe { self.extension(device) }?;
        Some(identity.luid)
    }

    /// An extension of a device's properties. A driver that does not know it leaves it at its default.
    ///
    /// # Safety
    ///
    /// `T` is a structure that `ze_device_properties_t` may link to.
    unsafe fn extension<T: Default>(&self, device: &LevelZeroDevice) -> Option<T> {
        let mut extension = T::default();
        let mut properties = ze_device_properties_t {
            pNext: link(&mut extension),
            ..Default::default()
        };
        // SAFETY: the device is this context's, and the caller vouches for the structure.
        unsafe {
            call!(
                self.api(),
                zeDeviceGetProperties(device.handle, &mut properties)
            )
        }
        .ok()?;
        Some(extension)
    }

    /// Waits for all work on every device: any of them may be using a given allocation.
    pub(super) fn synchronize(&self) -> Result<()> {
        self.synchronize_all(self.devices())
    }

    fn synchronize_all(&self, devices: &[LevelZeroDevice]) -> Result<()> {
        devices.iter().try_for_each(|device| {
            // SAFETY: the devices are this context's.
            unsafe { call!(self.api(), zeDeviceSynchronize(device.handle)) }?;
            self.synchronize_all(&device.sub_devices)
        })
    }

    /// What the driver knows of the allocation around `address`, if there is one.
    pub(super) fn properties_at(
        &self,
        address: Address,
    ) -> Result<Option<ze_memory_allocation_properties_t>> {
        let mut properties = ze_memory_allocation_properties_t::default();
        let no_device = std::ptr::null_mut();
        // SAFETY: the call takes any address.
        unsafe {
            call!(
                self.api(),
                zeMemGetAllocProperties(
                    self.handle(),
                    address.as_ptr(),
                    &mut properties,
                    no_device
                )
            )
        }?;
        Ok((properties.r#type != ZE_MEMORY_TYPE_UNKNOWN).then_some(properties))
    }

    /// The driver's number for the allocation around `address`. A new one gets another.
    pub(super) fn id_at(&self, address: Address) -> Option<u64> {
        Some(self.properties_at(address).ok()??.id)
    }

    /// The bytes from `address` to the end of the allocation around it.
    pub(super) fn length_from(&self, address: Address) -> Result<u64> {
        let (mut base, mut size) = (std::ptr::null_mut(), 0);
        // SAFETY: the call takes any address.
        unsafe {
            call!(
                self.api(),
                zeMemGetAddressRange(self.handle(), address.as_ptr(), &mut base, &mut size)
            )
        }?;
        Ok((size as u64).saturating_sub(address.get().wrapping_sub(base.addr() as u64)))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: made here, and whatever was made from it held a reference.
            warn_on_failure(unsafe { call!(self.loader.api(), zeContextDestroy(self.handle)) });
        }
    }
}

fn find(devices: &[LevelZeroDevice], handle: ze_device_handle_t) -> Option<&LevelZeroDevice> {
    devices
        .iter()
        .flat_map(LevelZeroDevice::family)
        .find(|device| device.handle == handle)
}
