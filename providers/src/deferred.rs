//! Deferred frees, for drivers that have none: allocations wait here behind events.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::unwind::lock;
use crate::{Address, EventHandle, Result};

struct Waiting {
    address: Address,
    size: u64,
    events: Vec<EventHandle>,
}

impl Waiting {
    fn has_finished(&self, wait: bool) -> Result<bool> {
        for event in &self.events {
            if wait {
                event.wait()?;
            } else if !event.is_complete()? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Allocations that go back to the driver once their events have completed.
#[derive(Default)]
pub(crate) struct DeferredFrees {
    /// Oldest first. Held by one `collect` at a time, so that one that waits misses nothing.
    collecting: Mutex<Vec<Waiting>>,
    /// Newer than those, and never locked across a driver call.
    arrivals: Mutex<Vec<Waiting>>,
    bytes: AtomicU64,
}

impl DeferredFrees {
    pub fn push(&self, address: Address, size: u64, events: Vec<EventHandle>) {
        self.bytes.fetch_add(size, Ordering::Relaxed);
        lock(&self.arrivals).push(Waiting {
            address,
            size,
            events,
        });
    }

    /// Frees what has finished, or with `wait` everything, and returns the bytes still held.
    /// An allocation whose wait or free fails stays for the next call.
    pub fn collect(&self, wait: bool, free: impl Fn(Address) -> Result<()>) -> u64 {
        if self.bytes.load(Ordering::Relaxed) == 0 {
            return 0;
        }
        let collecting = if wait {
            Some(lock(&self.collecting))
        } else {
            self.collecting.try_lock().ok()
        };
        if let Some(mut waiting) = collecting {
            waiting.append(&mut lock(&self.arrivals));
            // Events cover all earlier work, so nothing behind an unfinished entry has finished.
            let mut reached_unfinished = false;
            waiting.retain(|entry| {
                if reached_unfinished {
                    return true;
                }
                let freed = entry.has_finished(wait).and_then(|finished| {
                    reached_unfinished = !finished;
                    finished.then(|| free(entry.address)).transpose()
                });
                match &freed {
                    Ok(Some(())) => _ = self.bytes.fetch_sub(entry.size, Ordering::Relaxed),
                    Ok(None) => {}
                    Err(error) => {
                        log::warn!("a deferred free at {} failed: {error}", entry.address)
                    }
                }
                !matches!(freed, Ok(Some(())))
            });
        }
        self.bytes.load(Ordering::Relaxed)
    }
}
