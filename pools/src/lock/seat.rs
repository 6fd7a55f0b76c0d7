//! What a thread keeps: its lane, and a seat once it is busy enough to earn a lock's bias.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::RANKS;
use crate::owner::locked;

/// Where a thread shows which biased locks it is inside. Seats are reused and never freed, so a lock
/// may name one whose thread has ended.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Seat {
    /// For each rank, the address of the lock held through its bias, or zero.
    pub inside: [AtomicUsize; RANKS],
    pub vacant: AtomicBool,
}

impl Seat {
    #[inline]
    pub fn word(&'static self) -> usize {
        std::ptr::from_ref(self).expose_provenance()
    }

    /// # Safety
    ///
    /// `word` came from [`Seat::word`].
    #[inline]
    pub unsafe fn from_word(word: usize) -> &'static Self {
        // SAFETY: seats are never freed.
        unsafe { &*std::ptr::with_exposed_provenance(word) }
    }
}

/// Equals no lock word.
pub(super) const NO_SEAT: usize = usize::MAX;

/// It has no destructor, so it works from `atexit` and from other thread-local destructors.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Thread {
    pub(super) seat: usize,
    /// The lane that this thread uses in every pool.
    pub lane: u8,
}

cfg_select! {
    all(target_arch = "x86_64", target_os = "linux", not(target_feature = "avx512f"), not(miri)) => {
        use super::local::THREAD;
    }
    _ => {
        use std::cell::Cell;
        thread_local! {
            static THREAD: Cell<Thread> = const { Cell::new(Thread { seat: NO_SEAT, lane: 0 }) };
        }
    }
}

thread_local! {
    static LEASE: Lease = Lease::take();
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

    /// Lets this thread earn biases from now on, unless it is ending. No lock may be held: registering the
    /// seat's destructor takes the dynamic loader's lock, under which a library's constructor may allocate.
    #[inline]
    pub fn take_seat() {
        if THREAD.get().seat == NO_SEAT {
            let _ = LEASE.try_with(|_| ());
        }
    }
}

static VACANT: Mutex<Vec<&'static Seat>> = Mutex::new(Vec::new());

pub(crate) fn pause_seats(pause: &mut crate::fork::Pause) {
    pause.keep(locked(&VACANT));
}

struct Lease(&'static Seat);

impl Lease {
    fn take() -> Self {
        let vacant = locked(&VACANT).pop();
        let seat = vacant.unwrap_or_else(|| Box::leak(Box::default()));
        seat.vacant.store(false, Relaxed);
        THREAD.set(Thread {
            seat: seat.word(),
            ..THREAD.get()
        });
        Self(seat)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        THREAD.set(Thread {
            seat: NO_SEAT,
            ..THREAD.get()
        });
        self.0.vacant.store(true, Relaxed);
        locked(&VACANT).push(self.0);
    }
}
