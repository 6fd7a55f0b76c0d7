//! A lock for short sections that costs no atomic instruction while one thread alone uses it.
//!
//! It starts as a spin lock. A thread that takes it many times in a row earns its *bias*: from then on
//! that thread enters by writing to its own slot and reading the lock's word again. Any other thread
//! first replaces the word, then forces a barrier on the whole process, then waits for the slot to
//! clear. Either the owner sees the new word or the other thread sees the slot, so they never both enter.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::backoff::Backoff;
use super::bias::{BiasSlot, NO_SLOT, Thread};
use super::fork::ForkGuards;
use super::primitives::{
    AtomicUsize, HeldRank, compiler_fence, has_process_barrier, process_barrier,
};

/// Locks are taken in rising rank, and never two of one rank. None is held in a call to a provider,
/// stream, event, clock or hook. Debug builds check both.
pub(crate) const STREAMS: usize = 0;
pub(crate) const LANE: usize = 1;
pub(crate) const HEAP: usize = 2;
pub(crate) const MAP: usize = 3;
pub(super) const RANKS: usize = 4;

/// Any other word is the address of the slot that has the bias.
const FREE: usize = 0;
const USED: usize = 1;
const VISITED: usize = 2;

/// Taking a bias away costs microseconds, so each time it takes twice as many turns to earn again.
/// Models and fuzzers make few calls, and must reach the biased paths all the same.
const FIRST_STREAK: u32 = if cfg!(any(loom, fuzzing)) { 1 } else { 1 << 10 };
const LONGEST_STREAK: u32 = 1 << 16;

struct Streak {
    thread: usize,
    turns: u32,
    needed: u32,
}

#[repr(C)]
pub(crate) struct Lock<T, const RANK: usize> {
    word: AtomicUsize,
    streak: UnsafeCell<Streak>,
    value: UnsafeCell<T>,
}

// SAFETY: the cells are reached only by the one thread that holds the lock.
unsafe impl<T: Send, const RANK: usize> Sync for Lock<T, RANK> {}

pub(crate) struct Guard<'a, T> {
    value: &'a UnsafeCell<T>,
    /// Unlocking stores `leave` here: in the slot if entered through the bias, else in the word.
    exit: &'a AtomicUsize,
    leave: usize,
    rank: HeldRank,
    stays_on_thread: PhantomData<*mut T>,
}

impl<T, const RANK: usize> Lock<T, RANK> {
    #[cfg(not(loom))]
    pub const fn new(value: T) -> Self {
        Self::with_word(AtomicUsize::new(FREE), value)
    }

    /// Loom's atomics can't be made in a constant.
    #[cfg(loom)]
    pub fn new(value: T) -> Self {
        Self::with_word(AtomicUsize::new(FREE), value)
    }

    const fn with_word(word: AtomicUsize, value: T) -> Self {
        Self {
            word,
            value: UnsafeCell::new(value),
            streak: UnsafeCell::new(Streak {
                thread: 0,
                turns: 0,
                needed: FIRST_STREAK,
            }),
        }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        self.lock_biased(Thread::current())
            .unwrap_or_else(|| self.wait(USED))
    }

    /// Locks for a rare errand, which [`Self::try_use`] waits for rather than giving up.
    pub fn visit(&self) -> Guard<'_, T> {
        self.lock_biased(Thread::current())
            .unwrap_or_else(|| self.wait(VISITED))
    }

    /// Locks if `thread`, the current one, has the bias.
    #[inline(always)]
    pub fn lock_biased(&self, thread: Thread) -> Option<Guard<'_, T>> {
        if self.word.load(Relaxed) != thread.slot {
            return None;
        }
        // SAFETY: a thread's slot equals a word only if it is a real one.
        let inside = &unsafe { BiasSlot::from_word(thread.slot) }.inside[RANK];
        let guard = self.guard(inside, 0);
        inside.store(self.address(), Relaxed);
        compiler_fence(SeqCst);
        (self.word.load(Acquire) == thread.slot).then_some(guard)
    }

    /// Locks if nobody has the lock or its bias.
    #[inline(always)]
    pub fn lock_unbiased(&self) -> Option<Guard<'_, T>> {
        (self.word.load(Relaxed) == FREE).then(|| self.take(FREE, USED))?
    }

    /// Locks unless another live thread is using the lock or has its bias.
    pub fn try_use(&self) -> Option<Guard<'_, T>> {
        let mut backoff = Backoff::default();
        loop {
            match self.word.load(Relaxed) {
                USED => return None,
                VISITED => backoff.wait(),
                word if word != FREE && !Self::may_take_bias(word) => return None,
                word => {
                    if let Some(guard) = self.take(word, USED) {
                        return Some(guard);
                    }
                }
            }
        }
    }

    /// Locks until `pause` ends. Not through the bias: a slot has room for one lock of each rank.
    pub fn lock_for_fork(&'static self, guards: &mut ForkGuards) {
        guards.keep(self.wait(VISITED).without_rank_check());
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    fn may_take_bias(word: usize) -> bool {
        // SAFETY: the caller has ruled out the words that are not slots.
        word == Thread::current().slot || unsafe { BiasSlot::from_word(word) }.vacant.load(Relaxed)
    }

    #[inline(never)]
    fn wait(&self, role: usize) -> Guard<'_, T> {
        // Checked before waiting, since a wrong order may never get the lock.
        let _ = HeldRank::new(RANK);
        let mut backoff = Backoff::default();
        loop {
            let word = self.word.load(Relaxed);
            if word != USED
                && word != VISITED
                && let Some(guard) = self.take(word, role)
            {
                return guard;
            }
            backoff.wait();
        }
    }

    /// Replaces `word`, which is `FREE` or a slot, with `role`.
    #[inline]
    fn take(&self, word: usize, role: usize) -> Option<Guard<'_, T>> {
        self.word
            .compare_exchange(word, role, Acquire, Relaxed)
            .ok()?;
        // SAFETY: the word is ours, and a thread that enters through the bias leaves the streak alone.
        let streak = unsafe { &mut *self.streak.get() };
        if word != FREE {
            self.evict(word);
            streak.needed = (streak.needed * 2).min(LONGEST_STREAK);
        }
        let thread = Thread::id();
        streak.turns = if streak.thread == thread {
            streak.turns + 1
        } else {
            0
        };
        streak.thread = thread;
        let mut leave = FREE;
        if streak.turns >= streak.needed {
            streak.turns = 0;
            let slot = Thread::current().slot;
            if slot != NO_SLOT && has_process_barrier() {
                leave = slot;
            }
        }
        Some(self.guard(&self.word, leave))
    }

    #[cold]
    fn evict(&self, word: usize) {
        process_barrier();
        // SAFETY: `take` passes only slots.
        let inside = &unsafe { BiasSlot::from_word(word) }.inside[RANK];
        let mut backoff = Backoff::default();
        while inside.load(Acquire) == self.address() {
            backoff.wait();
        }
    }

    #[inline(always)]
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline(always)]
    fn guard<'a>(&'a self, exit: &'a AtomicUsize, leave: usize) -> Guard<'a, T> {
        Guard {
            value: &self.value,
            exit,
            leave,
            rank: HeldRank::new(RANK),
            stays_on_thread: PhantomData,
        }
    }
}

impl<T: Default, const RANK: usize> Default for Lock<T, RANK> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Guard<'_, T> {
    /// Lets the thread take more locks of this rank. Sound only if it did not enter through a bias.
    pub fn without_rank_check(mut self) -> Self {
        self.rank = HeldRank::UNCHECKED;
        self
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: a guard is handed out only while it holds the lock.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.exit.store(self.leave, Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    #[cfg(debug_assertions)]
    fn a_debug_build_catches_a_wrong_order_and_a_call_out_under_a_lock() {
        use std::panic::{AssertUnwindSafe, catch_unwind};
        Thread::take_bias_slot();
        let (held, same, lower, higher) = (
            Lock::<(), HEAP>::new(()),
            Lock::<(), HEAP>::new(()),
            Lock::<(), LANE>::new(()),
            Lock::<(), MAP>::new(()),
        );
        let is_caught = |misuse: &dyn Fn()| {
            let _held = held.lock();
            catch_unwind(AssertUnwindSafe(misuse)).is_err()
        };
        // The second round enters through the biases.
        for _ in 0..2 {
            assert!(is_caught(&|| drop(same.lock())) && is_caught(&|| drop(lower.lock())));
            assert!(is_caught(&|| drop(usmpool_providers::catch_panic(
                "a hook",
                || Ok(())
            ))));
            assert!(!is_caught(&|| drop(higher.lock())));
            for _ in 0..=FIRST_STREAK {
                drop((lower.lock(), same.lock()));
                drop(held.lock());
            }
        }
    }

    #[test]
    fn a_bias_taken_away_mid_use_loses_no_update() {
        const TURNS: u64 = if cfg!(miri) { 200 } else { 2_000_000 };
        let lock = Lock::<u64, LANE>::new(0);
        let visits = std::thread::scope(|scope| {
            let owner = scope.spawn(|| {
                Thread::take_bias_slot();
                (0..TURNS).for_each(|_| *lock.lock() += 1);
            });
            let mut visits = 0;
            while !owner.is_finished() {
                *lock.visit() += 1;
                visits += 1;
                std::thread::sleep(Duration::from_micros(200));
            }
            visits
        });
        assert_eq!(*lock.lock(), TURNS + visits);
    }

    #[test]
    fn a_visitor_waits_for_a_thread_that_is_inside_through_its_bias() {
        Thread::take_bias_slot();
        let lock = Lock::<bool, LANE>::new(false);
        (0..=FIRST_STREAK).for_each(|_| drop(lock.lock()));
        let is_biased = || lock.lock_biased(Thread::current()).is_some();
        assert_eq!(is_biased(), has_process_barrier());
        std::thread::scope(|scope| {
            let mut written = lock.lock();
            let visitor = scope.spawn(|| (*lock.visit(), Thread::id()));
            std::thread::sleep(Duration::from_millis(20));
            *written = true;
            drop(written);
            let (seen, id) = visitor.join().unwrap();
            assert!(seen && id != Thread::id());
        });
        for earned in [false, has_process_barrier()] {
            (0..=FIRST_STREAK).for_each(|_| drop(lock.lock()));
            assert_eq!(is_biased(), earned, "it takes twice as long to earn again");
        }
    }

    #[test]
    fn a_live_thread_keeps_its_bias_and_an_ended_one_does_not() {
        let lock = Lock::<(), LANE>::new(());
        let usable_elsewhere =
            || std::thread::scope(|s| s.spawn(|| lock.try_use().is_some()).join().unwrap());
        std::thread::scope(|scope| {
            let owner = scope.spawn(|| {
                Thread::take_bias_slot();
                (0..=FIRST_STREAK).for_each(|_| drop(lock.lock()));
                assert_eq!(usable_elsewhere(), !has_process_barrier());
            });
            owner.join().unwrap();
        });
        drop(lock.lock());
        assert!(usable_elsewhere());
    }
}
