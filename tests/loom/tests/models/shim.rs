//! Stands in for `pools/src/sync/primitives.rs`.

use std::any::Any;
use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::time::Duration;

// A compiler fence on one side and a process-wide barrier on the other act as two full fences.
pub use loom::sync::atomic::fence as compiler_fence;
pub use loom::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize};
pub use loom::sync::{Mutex, MutexGuard};

pub fn has_process_barrier() -> bool {
    true
}

pub fn process_barrier() {
    loom::sync::atomic::fence(loom::sync::atomic::Ordering::SeqCst);
}

pub fn try_new_box<T>() -> Option<Box<MaybeUninit<T>>> {
    Some(Box::new_uninit())
}

pub fn sleep(_: Duration) {
    loom::thread::yield_now();
}

pub struct HeldRank;

impl HeldRank {
    pub const UNCHECKED: Self = Self;

    pub fn new(_: usize) -> Self {
        Self
    }
}

#[derive(Default)]
pub struct Spinner;

impl Spinner {
    pub fn snooze(&self) {
        loom::thread::yield_now();
    }
}

/// A thread-local whose destructor, unlike those of loom's own, can use older ones.
pub struct Local<T>(pub fn() -> T);

loom::thread_local!(static LOCALS: RefCell<Vec<Rc<dyn Any>>> = RefCell::default());

impl<T: 'static> Local<T> {
    pub fn with<R>(&self, call: impl FnOnce(&T) -> R) -> R {
        let find = |all: &[Rc<dyn Any>]| all.iter().find_map(|it| it.clone().downcast().ok());
        let value = LOCALS.with(|all| find(&all.borrow())).unwrap_or_else(|| {
            let value = Rc::new(self.0());
            LOCALS.with(|all| all.borrow_mut().push(value.clone()));
            value
        });
        call(&value)
    }

    pub fn try_with<R>(&self, call: impl FnOnce(&T) -> R) -> Result<R, ()> {
        Ok(self.with(call))
    }
}

impl<T: Copy + 'static> Local<std::cell::Cell<T>> {
    pub fn get(&self) -> T {
        self.with(std::cell::Cell::get)
    }

    pub fn set(&self, value: T) {
        self.with(|cell| cell.set(value));
    }
}

/// Runs the calling thread's destructors.
pub fn end_thread() {
    while LOCALS.with(|all| all.borrow_mut().pop()).is_some() {}
}

macro_rules! thread_locals {
    ($(static $name:ident: $type:ty = $first:expr;)+) => {
        $(static $name: crate::shim::Local<$type> = crate::shim::Local(|| $first);)+
    };
}
pub(crate) use thread_locals;
