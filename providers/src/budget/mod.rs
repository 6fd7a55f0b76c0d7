//! One budget for each device, shared by all its providers.

mod ledger;
mod reclaim;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

pub(crate) use ledger::{Bounds, Ledger, Reservation};
pub(crate) use reclaim::{Activity, PoolList};
pub use reclaim::{Effort, Reclaim, Registration};

use crate::Device;
use crate::handle::Shared;
use crate::unwind::lock;

static BUDGETS: Mutex<Vec<Weak<Budget>>> = Mutex::new(Vec::new());

/// A device's memory, less headroom for its driver.
pub(crate) struct Budget {
    pub device: Device,
    pub ledger: Ledger,
    pub headroom: AtomicU64,
    providers: Mutex<Vec<Weak<Shared>>>,
}

impl Budget {
    /// The budget of `device`, which lives as long as one of its providers does.
    pub fn of(device: &Device) -> Arc<Self> {
        let mut budgets = lock(&BUDGETS);
        budgets.retain(|budget| budget.strong_count() > 0);
        let mut live = budgets.iter().filter_map(Weak::upgrade);
        live.find(|budget| budget.device.key == device.key)
            .unwrap_or_else(|| {
                let budget = Arc::new(Self {
                    device: device.clone(),
                    ledger: Ledger::default(),
                    headroom: AtomicU64::new((device.capacity / 32).min(384 << 20)),
                    providers: Mutex::default(),
                });
                budgets.push(Arc::downgrade(&budget));
                budget
            })
    }

    pub fn bounds(&self, page: u64) -> Bounds {
        let headroom = self.headroom.load(Relaxed);
        Bounds {
            ceiling: self.device.capacity.saturating_sub(headroom),
            headroom,
            page,
        }
    }

    pub fn join(&self, provider: &Arc<Shared>) {
        let mut providers = lock(&self.providers);
        providers.retain(|provider| provider.strong_count() > 0);
        providers.push(Arc::downgrade(provider));
    }

    /// The device's providers, each kept alive only while it is visited, and with no lock held.
    pub fn providers(&self) -> impl Iterator<Item = Arc<Shared>> + use<> {
        let providers = lock(&self.providers).clone();
        providers.into_iter().filter_map(|weak| weak.upgrade())
    }
}
