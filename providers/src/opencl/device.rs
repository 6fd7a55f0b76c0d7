//! The devices of every platform, and the kinds of memory that each offers.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, Mutex};

use cl3::ext as cl;
use opencl3::device::Device;

use super::object::{DEVICE, Object, failed, load_loader};
use crate::unwind::lock;
use crate::{DeviceKey, Error, ErrorKind, Result, os};

const VENDOR_INTEL: u32 = 0x8086;
const PLATFORM_NVIDIA: &str = "NVIDIA CUDA";

/// A kind of OpenCL memory that has addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OpenClMemory {
    /// Coarse-grained SVM. The host must map it first, so pools treat it as device memory.
    ///
    /// OpenCL lets no kernel use an allocation while a part of it is mapped. So each block gets an
    /// allocation of its own, except on drivers that are tested to allow it. A program that never
    /// maps can set a pool's `params.whole_allocations` to false, which saves memory and driver calls.
    SvmCoarse,
    /// Fine-grained buffer SVM, which the host can touch at any time.
    SvmFine,
    /// Intel USM on the device.
    UsmDevice,
    /// Intel USM on the host.
    UsmHost,
    /// Intel USM that the driver migrates.
    UsmShared,
}

impl OpenClMemory {
    /// Every kind.
    pub const ALL: [Self; 5] = [
        Self::SvmCoarse,
        Self::SvmFine,
        Self::UsmDevice,
        Self::UsmHost,
        Self::UsmShared,
    ];

    /// Whether it comes from `clSVMAlloc`.
    pub fn is_svm(self) -> bool {
        matches!(self, Self::SvmCoarse | Self::SvmFine)
    }
}

impl fmt::Display for OpenClMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SvmCoarse => "coarse-grained SVM",
            Self::SvmFine => "fine-grained SVM",
            Self::UsmDevice => "USM device memory",
            Self::UsmHost => "USM host memory",
            Self::UsmShared => "USM shared memory",
        })
    }
}

/// An OpenCL device.
#[derive(Clone)]
#[non_exhaustive]
pub struct OpenClDevice {
    /// Its name.
    pub name: String,
    /// Its platform's name and its driver's version.
    pub driver: String,
    /// Whether it is a GPU.
    pub is_gpu: bool,
    /// Whether its memory is the host's.
    pub integrated: bool,
    /// Its memory in bytes.
    pub memory: u64,
    /// Its largest allocation in bytes.
    pub max_allocation: u64,
    /// The kinds of memory that it offers.
    pub offers: Vec<OpenClMemory>,
    pub(super) key: DeviceKey,
    /// Whether the host and the device can use one shared USM allocation at once.
    pub(super) concurrent_shared_access: bool,
    /// Whether kernels may use the rest of a coarse-grained SVM allocation while a part is mapped.
    pub(super) maps_parts_independently: bool,
    /// Whether the driver is Intel's for GPUs, the only one that can lift its largest allocation.
    pub(super) is_intel_gpu: bool,
    /// Whether `clSVMAlloc` may fail merely because another thread is in `clSVMFree`.
    pub(super) svm_races_with_frees: bool,
    object: Arc<Object>,
}

/// Lists the devices of every platform, GPUs first. The error says why the driver did not load.
pub fn devices() -> Result<Vec<OpenClDevice>> {
    // While one thread initialises PoCL, it tells the others that it has no device.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _listing = lock(&ONE_AT_A_TIME);
    let unavailable = |why: &dyn fmt::Display| Error::new(ErrorKind::Unavailable, why);
    load_loader()?;
    let platforms = cl3::platform::get_platform_ids().map_err(|code| match code {
        cl::CL_PLATFORM_NOT_FOUND_KHR => unavailable(&"the OpenCL loader found no driver")
            .with_native("clGetPlatformIDs", code.into()),
        _ => failed("clGetPlatformIDs")(code),
    })?;
    let (mut found, mut failure) = (Vec::new(), None);
    for platform in platforms {
        // One broken driver must not hide the others.
        match devices_of(platform) {
            Ok(devices) => found.extend(devices),
            Err(error) => failure = Some(error),
        }
    }
    found.sort_by_key(|device| (!device.is_gpu, device.integrated));
    match failure {
        Some(error) if found.is_empty() => Err(error),
        _ => Ok(found),
    }
}

fn devices_of(platform: *mut c_void) -> Result<Vec<OpenClDevice>> {
    let ids = cl3::device::get_device_ids(platform, cl::CL_DEVICE_TYPE_ALL)
        .map_err(failed("clGetDeviceIDs"))?;
    // SAFETY: the driver has just listed it.
    let adopt = |id| unsafe { OpenClDevice::adopt(id) };
    ids.into_iter().map(adopt).collect()
}

impl OpenClDevice {
    /// # Safety
    ///
    /// `id` is null, which is an error, or a device.
    pub(super) unsafe fn adopt(id: *mut c_void) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        let object = Arc::new(unsafe { Object::retain(&DEVICE, id) }?);
        Self::query(Device::new(id), object).map_err(|error| failed("clGetDeviceInfo")(error.0))
    }

    fn query(device: Device, object: Arc<Object>) -> opencl3::Result<Self> {
        let extensions = device.extensions()?;
        let has = |extension| extensions.split_whitespace().any(|name| name == extension);
        let usm = |query| {
            let bytes = has("cl_intel_unified_shared_memory").then(|| device.get_data(query).ok());
            let bits = bytes.flatten().and_then(|bytes| bytes.try_into().ok());
            bits.map_or(0, u64::from_ne_bytes)
        };
        let svm = device.svm_mem_capability();
        let shared = usm(cl::CL_DEVICE_SINGLE_DEVICE_SHARED_MEM_CAPABILITIES_INTEL);
        let offered = |memory: &OpenClMemory| match memory {
            OpenClMemory::SvmCoarse => svm & cl::CL_DEVICE_SVM_COARSE_GRAIN_BUFFER != 0,
            OpenClMemory::SvmFine => svm & cl::CL_DEVICE_SVM_FINE_GRAIN_BUFFER != 0,
            OpenClMemory::UsmDevice => usm(cl::CL_DEVICE_DEVICE_MEM_CAPABILITIES_INTEL) != 0,
            OpenClMemory::UsmHost => usm(cl::CL_DEVICE_HOST_MEM_CAPABILITIES_INTEL) != 0,
            OpenClMemory::UsmShared => shared != 0,
        };
        let device_type = device.dev_type()?;
        let is_gpu = device_type & cl::CL_DEVICE_TYPE_GPU != 0;
        let is_cpu = device_type & cl::CL_DEVICE_TYPE_CPU != 0;
        let uuid = has("cl_khr_device_uuid").then(|| device.uuid_khr().ok());
        let platform = opencl3::platform::Platform::new(device.platform()?).name()?;
        Ok(Self {
            name: device.name()?,
            driver: format!("{platform} {}", device.driver_version()?),
            is_gpu,
            integrated: is_cpu || device.host_unified_memory().unwrap_or(false),
            memory: device.global_mem_size()?,
            max_allocation: device.max_mem_alloc_size()?,
            offers: OpenClMemory::ALL.into_iter().filter(offered).collect(),
            key: DeviceKey(uuid.flatten().unwrap_or_else(|| key_of_root(device))),
            concurrent_shared_access: shared & cl::CL_UNIFIED_SHARED_MEMORY_CONCURRENT_ACCESS_INTEL
                != 0,
            maps_parts_independently: maps_parts_independently(&platform, is_cpu),
            is_intel_gpu: is_gpu && device.vendor_id()? == VENDOR_INTEL,
            svm_races_with_frees: platform == PLATFORM_NVIDIA,
            object,
        })
    }

    /// The `cl_device_id`.
    pub fn as_raw(&self) -> *mut c_void {
        self.object.raw()
    }

    /// The number by which Windows knows it.
    pub(super) fn luid(&self) -> Option<os::Luid> {
        let device = Device::new(self.as_raw());
        let luid = device.luid_valid_khr().ok()?.then(|| device.luid_khr());
        luid?.ok()
    }

    pub(super) fn lacks(&self, feature: impl fmt::Display) -> Error {
        Error::unsupported(feature, format_args!("{} on {}", self.driver, self.name))
    }
}

/// The specification leaves it undefined, so only drivers that pass `tests/kernels/opencl/mapping.rs`
/// are listed.
fn maps_parts_independently(platform: &str, is_cpu: bool) -> bool {
    match platform {
        PLATFORM_NVIDIA => true,
        "Portable Computing Language" | "Intel(R) OpenCL" => is_cpu,
        _ => false,
    }
}

/// Without a UUID, the root device's handle names the memory for the life of the process.
fn key_of_root(mut device: Device) -> [u8; 16] {
    while let Some(parent) = device.parent_device().ok().filter(|id| !id.is_null()) {
        device = Device::new(parent);
    }
    (device.id().addr() as u128).to_le_bytes()
}

impl fmt::Debug for OpenClDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.driver)
    }
}
