//! What a thread keeps: its lane, and a slot once it is busy enough to earn a lock's bias.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::lock::RANKS;
use super::primitives::{AtomicBool, AtomicUsize, Mutex, thread_locals, try_new_box};
use super::{ForkGuards, locked};

/// Where a thread shows which biased locks it is inside. Slots are reused and never freed, so a lock
/// may name one whose thread has ended.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct BiasSlot {
    /// For each rank, the address of the lock held through its bias, or zero.
    pub inside: [AtomicUsize; RANKS],
    pub vacant: AtomicBool,
}

impl BiasSlot {
    #[inline]
    pub fn word(&'static self) -> usize {
        std::ptr::from_ref(self).expose_provenance()
    }

    /// # Safety
    ///
    /// `word` came from [`BiasSlot::word`].
    #[inline]
    pub unsafe fn from_word(word: usize) -> &'static Self {
        // SAFETY: slots are never freed.
        unsafe { &*std::ptr::with_exposed_provenance(word) }
    }
}

/// Equals no lock word.
pub(super) const NO_SLOT: usize = usize::MAX;

/// It has no destructor, so it works from `atexit` and from other thread-local destructors.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Thread {
    pub(super) slot: usize,
    /// The lane that this thread uses in every pool.
    pub lane: u8,
}

cfg_select! {
    all(
        target_arch = "x86_64",
        any(all(target_os = "linux", not(target_feature = "avx512f")), all(windows, target_env = "gnu")),
        not(miri),
        not(loom)
    ) => {
        use super::local::THREAD;
    }
    _ => {
        thread_locals! {
            static THREAD: Cell<Thread> = const { Cell::new(Thread { slot: NO_SLOT, lane: 0 }) };
        }
    }
}

thread_locals! {
    static LEASE: Lease = const { Lease(Cell::new(None)) };
}

impl Thread {
    #[inline]
    pub fn current() -> Self {
        THREAD.get()
    }

    pub fn move_to(lane: usize) {
        THREAD.set(Self {
            lane: lane as u8,
            ..THREAD.get()
        });
    }

    /// Differs between live threads.
    pub fn id() -> usize {
        THREAD.with(|thread| std::ptr::from_ref(thread).addr())
    }

    /// Lets this thread earn biases from now on, unless it is ending or the host has no memory. No lock may be
    /// held: registering the slot's destructor takes the dynamic loader's lock, under which a library's
    /// constructor may allocate.
    #[inline]
    pub fn take_bias_slot() {
        if THREAD.get().slot == NO_SLOT {
            Lease::take();
        }
    }
}

/// The slots that no thread has.
struct VacantSlots {
    /// It has room for every slot, so that a thread's end needs no memory.
    slots: Vec<&'static BiasSlot>,
    ever_made: usize,
}

impl VacantSlots {
    const NONE: Self = Self {
        slots: Vec::new(),
        ever_made: 0,
    };

    fn take_or_make(&mut self) -> Option<&'static BiasSlot> {
        self.slots.pop().or_else(|| {
            self.slots.try_reserve(self.ever_made + 1).ok()?;
            let slot = Box::write(try_new_box()?, BiasSlot::default());
            self.ever_made += 1;
            Some(Box::leak(slot))
        })
    }
}

#[cfg(loom)]
loom::lazy_static!(static ref VACANT: Mutex<VacantSlots> = Mutex::new(VacantSlots::NONE););
#[cfg(not(loom))]
static VACANT: Mutex<VacantSlots> = Mutex::new(VacantSlots::NONE);

pub(crate) fn lock_bias_slots(guards: &mut ForkGuards) {
    guards.keep(locked(&VACANT));
}

/// A thread's hold on its slot, which it gives up as it ends.
struct Lease(Cell<Option<&'static BiasSlot>>);

impl Lease {
    #[cold]
    fn take() {
        let Some(slot) = locked(&VACANT).take_or_make() else {
            return;
        };
        slot.vacant.store(false, Relaxed);
        THREAD.set(Thread {
            slot: slot.word(),
            ..THREAD.get()
        });
        if LEASE.try_with(|lease| lease.0.set(Some(slot))).is_err() {
            Self::give_up(slot);
        }
    }

    fn give_up(slot: &'static BiasSlot) {
        THREAD.set(Thread {
            slot: NO_SLOT,
            ..THREAD.get()
        });
        slot.vacant.store(true, Relaxed);
        locked(&VACANT).slots.push(slot);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Self::give_up);
    }
}
