//! Deferred frees that the driver may not have carried out yet.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::LevelZeroContext;
use super::call::{call, warn_on_failure};
use crate::unwind::lock;
use crate::{Address, Result};

/// The driver says nothing when a deferred free is done, but it then forgets the allocation.
#[derive(Debug, Default)]
pub(super) struct Deferred(Mutex<BTreeMap<Address, Allocation>>);

#[derive(Clone, Copy, Debug, PartialEq)]
struct Allocation {
    /// The driver's number for it, which differs for the next allocation at the same address.
    id: u64,
    size: u64,
}

impl Deferred {
    /// Runs `free`, and remembers the allocation until the driver has let it go.
    pub fn track(
        &self,
        context: &LevelZeroContext,
        address: Address,
        size: u64,
        free: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let id = id_at(context, address);
        free()?;
        if let Some(id) = id.filter(|&id| id_at(context, address) == Some(id)) {
            lock(&self.0).insert(address, Allocation { id, size });
        }
        Ok(())
    }

    /// The bytes that the device may still use.
    pub fn bytes(&self, context: &LevelZeroContext, wait: bool) -> u64 {
        let known = lock(&self.0).clone();
        if known.is_empty() {
            return 0;
        }
        let all_finished = wait && context.synchronize().is_ok();
        prompt_driver(context);
        for (address, allocation) in known {
            if all_finished || id_at(context, address) != Some(allocation.id) {
                let mut current = lock(&self.0);
                if current.get(&address) == Some(&allocation) {
                    current.remove(&address);
                }
            }
        }
        lock(&self.0)
            .values()
            .map(|allocation| allocation.size)
            .sum()
    }
}

/// Small allocations share the id of the driver's own pool, but only live ones have a range.
fn id_at(context: &LevelZeroContext, address: Address) -> Option<u64> {
    let properties = context.properties_at(address).ok()??;
    context.length_from(address).ok().map(|_| properties.id)
}

/// Intel's driver looks at its deferred frees only when it frees memory that it does not pool,
/// and it never pools shared memory.
fn prompt_driver(context: &LevelZeroContext) {
    let Some(device) = context.devices().first() else {
        return;
    };
    let (api, handle, mut byte) = (context.api(), context.handle(), std::ptr::null_mut());
    let (on_device, on_host) = (Default::default(), Default::default());
    // SAFETY: the device is the context's, and the byte is freed unused.
    unsafe {
        if call!(
            api,
            zeMemAllocShared(handle, &on_device, &on_host, 1, 0, device.handle, &mut byte)
        )
        .is_ok()
        {
            warn_on_failure(call!(api, zeMemFree(handle, byte)));
        }
    }
}
