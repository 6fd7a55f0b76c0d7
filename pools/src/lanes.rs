//! Lanes: the thread caches of a pool.
//!
//! Every thread starts in lane 0, and moves on only when it meets another there. So busy threads end up
//! alone, quiet ones share, their number never decides how much is cached, and a thread's exit needs
//! nothing done.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{LazyLock, Mutex, OnceLock};

use crate::ledger::{Ledger, Totals, Usage};
use crate::lock::{Guard, LANE, Lock, STORE, Thread};
use crate::slab::{Cache, Parcel};

const LANE_BITS: u32 = 6;
const MOST_LANES: usize = 1 << LANE_BITS;

/// Held while a lane is made, so that a fork can find them all.
pub(crate) static ADDING: Mutex<()> = Mutex::new(());

/// The most lanes that a pool has on this machine: twice its cores, from 8 to 64.
pub fn lane_count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        (2 * cores).clamp(8, MOST_LANES)
    });
    *COUNT
}

#[repr(C, align(128))]
pub(crate) struct Lane {
    /// The pool's id above the lane's number.
    pub home: u64,
    pub ledger: Ledger,
    pub cache: Lock<Cache, LANE>,
    pub mail: Mail,
}

/// The part of a lane that other lanes touch, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Mail {
    /// Whether the lane knows that others change the states of its blocks.
    pub announced: AtomicBool,
    pub inbox: crossbeam_utils::CachePadded<Lock<Parcel, STORE>>,
}

pub(crate) struct Lanes {
    pub totals: Totals,
    pool: u64,
    /// A bit for each lane that exists.
    present: AtomicU64,
    lanes: [OnceLock<Box<Lane>>; MOST_LANES],
}

impl Lanes {
    pub fn new(pool: u64) -> Self {
        Self {
            totals: Totals::new(),
            pool,
            present: 0.into(),
            lanes: [const { OnceLock::new() }; _],
        }
    }

    /// The calling thread's lane, if it can be locked through its bias.
    #[inline(always)]
    pub fn enter_biased(&self) -> Option<(&Lane, Guard<'_, Cache>)> {
        let thread = Thread::current();
        let lane = self.lanes[usize::from(thread.lane) % MOST_LANES].get()?;
        Some((lane, lane.cache.lock_biased(thread)?))
    }

    /// Locks the calling thread's lane.
    #[inline(always)]
    pub fn enter(&self) -> (&Lane, Guard<'_, Cache>) {
        self.enter_biased().unwrap_or_else(|| self.find_lane())
    }

    #[inline(never)]
    fn find_lane(&self) -> (&Lane, Guard<'_, Cache>) {
        let start = usize::from(Thread::current().lane);
        let mut number = start;
        loop {
            let lane = self.lane(number);
            if let Some(cache) = lane.cache.try_use() {
                return (lane, cache);
            }
            number = (number + 1) % lane_count();
            Thread::move_to(number);
            if number == start {
                let lane = self.lane(number);
                return (lane, lane.cache.lock());
            }
        }
    }

    #[inline]
    fn lane(&self, number: usize) -> &Lane {
        self.lanes[number]
            .get()
            .map_or_else(|| self.add_lane(number), Box::as_ref)
    }

    #[cold]
    fn add_lane(&self, number: usize) -> &Lane {
        if self.present.fetch_or(1 << number, Release) & !(1 << number) != 0 {
            self.totals.share();
            self.settle();
        }
        let _adding = crate::owner::locked(&ADDING);
        self.lanes[number].get_or_init(|| {
            Box::new(Lane {
                home: self.pool << LANE_BITS | number as u64,
                ledger: Ledger::default(),
                cache: Lock::default(),
                mail: Mail::default(),
            })
        })
    }

    /// The lane that `home` names, if it is one of this pool's.
    #[inline]
    pub fn named(&self, home: u64) -> Option<&Lane> {
        let lane: &Lane = self.lanes[home as usize % MOST_LANES].get()?;
        (home >> LANE_BITS == self.pool).then_some(lane)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Lane> {
        let bound = u64::BITS - self.present.load(Acquire).leading_zeros();
        self.lanes[..bound as usize]
            .iter()
            .filter_map(|lane| lane.get().map(Box::as_ref))
    }

    fn settle(&self) {
        for lane in self.iter() {
            let _locked = lane.cache.visit();
            lane.ledger.settle(&self.totals);
        }
    }

    pub fn usage(&self) -> Usage {
        self.totals.read(self.iter().map(|lane| &lane.ledger))
    }

    pub fn reset_peaks(&self) {
        self.settle();
        self.totals.reset_peaks();
    }
}
