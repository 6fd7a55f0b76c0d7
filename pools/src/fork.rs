//! A `fork` copies locks but not the threads that hold them. So the forking thread first takes every
//! lock that a child needs for pools on plain host memory, and both sides then let go.

use std::any::Any;
use std::cell::Cell;
use std::sync::Once;

use usmpool_providers::os;

use crate::arena::Arena;
use crate::disjoint::Disjoint;
use crate::front::Front;
use crate::map::{REGIONS, SLABS};
use crate::slab::Engine;
use crate::{lanes, lock, owner};

trait Guard {}
impl<T> Guard for T {}

/// The guards of locks. They are dropped last first.
#[derive(Default)]
pub(crate) struct Pause(Vec<Box<dyn Guard>>);

impl Pause {
    pub fn keep(&mut self, guard: impl Sized + 'static) {
        self.0.push(Box::new(guard));
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

thread_local! {
    // No destructor, so that a thread may fork while it ends.
    static PAUSE: Cell<Option<std::mem::ManuallyDrop<Pause>>> = const { Cell::new(None) };
}

/// Called before any pool exists.
pub(crate) fn prepare_for_forks() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| os::around_fork(pause, resume));
}

/// In the order in which other threads take them.
extern "C" fn pause() {
    let mut pause = Pause::default();
    // SAFETY: the references are used only for guards that are dropped before those kept here.
    let pools = unsafe { owner::pause(&mut pause) };
    pools.iter().for_each(|pool| pool.book.pause(&mut pause));
    pause.keep(owner::locked(&lanes::ADDING));
    pools.iter().for_each(|pool| pause_pool(pool, &mut pause));
    SLABS.pause(&mut pause);
    REGIONS.pause(&mut pause);
    lock::pause_seats(&mut pause);

    let mut providers = Vec::from_iter(pools.iter().map(|pool| pool.backing.provider()));
    providers.sort_by_key(|provider| provider.id());
    providers.dedup_by_key(|provider| provider.id());
    providers.iter().for_each(|it| pause.keep(it.pause()));
    pause.keep(usmpool_ctl::pause());
    PAUSE.set(Some(std::mem::ManuallyDrop::new(pause)));
}

fn pause_pool(front: &'static Front, pause: &mut Pause) {
    let lanes = || front.backing.lanes.iter();
    lanes().for_each(|lane| lane.cache.pause(pause));
    lanes().for_each(|lane| lane.mail.inbox.pause(pause));
    front.backing.pause(pause);
    let pool: &dyn Any = &*front.pool;
    if let Some(arena) = pool.downcast_ref::<Engine<Arena>>() {
        arena.source.pause(pause);
    } else if let Some(disjoint) = pool.downcast_ref::<Engine<Disjoint>>() {
        disjoint.source.pause(pause);
    }
}

extern "C" fn resume() {
    drop(PAUSE.take().map(std::mem::ManuallyDrop::into_inner));
}
