//! Events, and the calls that order blocks by them.

use std::any::Any;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use usmpool::cuda::{CudaEvent, CudaProvider};
use usmpool::level_zero::sys::ze_event_handle_t;
use usmpool::level_zero::{LevelZeroEvent, LevelZeroProvider};
use usmpool::opencl::OpenClEvent;
use usmpool::{Error, EventHandle};

use crate::arguments::{address, required};
use crate::callbacks::{Owned, RuntimeEvent, UserData};
use crate::pool::{Pool, backend, handle};
use crate::status::{Status, produce, run};

/// A point in a device's work. Pools keep their own references, so it may be released at any time.
pub struct Event(pub EventHandle);

impl Event {
    /// As C holds it.
    pub fn boxed(event: EventHandle) -> Option<Box<Self>> {
        Some(Box::new(Self(event)))
    }
}

/// Takes over a recorded `CUevent`. usmpool destroys it when it has done with it.
///
/// # Safety
///
/// `native` belongs to the context of `pool`, and nothing else will use it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_event_take_cuda(
    pool: Option<&Pool>,
    native: *mut c_void,
    event: Option<&mut MaybeUninit<Option<Box<Event>>>>,
) -> Status {
    produce(event, || {
        let context = backend::<CudaProvider>(pool, "a CUDA event")?.context();
        // SAFETY: the caller's promise.
        Ok(Event::boxed(unsafe { CudaEvent::take(context, native) }?))
    })
}

/// Retains a `cl_event`. The caller keeps its own reference.
///
/// # Safety
///
/// `native` is an event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_event_retain_opencl(
    native: *mut c_void,
    event: Option<&mut MaybeUninit<Option<Box<Event>>>>,
) -> Status {
    produce(event, || {
        // SAFETY: the caller's promise.
        Ok(Event::boxed(unsafe { OpenClEvent::adopt(native) }?))
    })
}

/// Borrows a `ze_event_handle_t`. `release`, which may be null, is called with `data` on any thread
/// when usmpool has done with it.
///
/// # Safety
///
/// `native` is a host-visible event of the context of `pool`, and will be signalled. It is neither
/// reset nor destroyed before `release` is called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_event_borrow_level_zero(
    pool: Option<&Pool>,
    native: *mut c_void,
    release: Option<extern "C" fn(data: *mut c_void)>,
    data: *mut c_void,
    event: Option<&mut MaybeUninit<Option<Box<Event>>>>,
) -> Status {
    produce(event, || {
        let context = backend::<LevelZeroProvider>(pool, "a Level Zero event")?.context();
        let native = required(NonNull::new(native), "the Level Zero event")?.as_ptr();
        let loan = Owned(UserData::new(data), release);
        // SAFETY: the caller's promise.
        let event = unsafe {
            LevelZeroEvent::adopt(context, ze_event_handle_t(native), move || drop(loan))
        };
        Ok(Event::boxed(Arc::new(event)))
    })
}

/// The `CUevent`, `cl_event` or `ze_event_handle_t` behind an event, or the `data` that it was made
/// with. It is valid until `event` is released, so keep a Level Zero event while a command waits for it.
#[unsafe(no_mangle)]
pub extern "C" fn usmpool_event_native(
    event: Option<&Event>,
    native: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    produce(native, || {
        let event: &dyn Any = &*required(event, "the event")?.0;
        (event.downcast_ref().map(RuntimeEvent::data))
            .or_else(|| event.downcast_ref().map(CudaEvent::as_raw))
            .or_else(|| event.downcast_ref().map(OpenClEvent::as_raw))
            .or_else(|| {
                event
                    .downcast_ref()
                    .map(|it: &LevelZeroEvent| it.handle().0)
            })
            .ok_or_else(|| Error::unsupported("a native handle", "this type of event"))
    })
}

/// Gives up the caller's reference to an event.
#[unsafe(no_mangle)]
pub extern "C" fn usmpool_event_release(event: Option<Box<Event>>) -> Status {
    run(|| required(event, "the event").map(drop))
}

/// Frees a block that the device uses until `event`.
///
/// # Safety
///
/// Nothing uses the block after the event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_free_after(
    pool: Option<&Pool>,
    block: *mut c_void,
    event: Option<&Event>,
) -> Status {
    run(|| {
        let event = required(event, "the event")?.0.clone();
        // SAFETY: the caller's promise.
        unsafe { handle(pool)?.free_after(address(block)?, event) }
    })
}

/// Allocates for a runtime that orders its own work. Before it returns, it hands `take` each event
/// that the block's first use must wait for. The caller releases those events.
#[unsafe(no_mangle)]
pub extern "C" fn usmpool_allocate_with_events(
    pool: Option<&Pool>,
    size: usize,
    alignment: usize,
    take: Option<extern "C" fn(data: *mut c_void, event: Box<Event>)>,
    data: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    produce(block, || {
        let take = required(take, "the callback")?;
        let (address, events) =
            handle(pool)?.allocate_with_events(size as u64, alignment as u64)?;
        for event in events {
            take(data, Box::new(Event(event)));
        }
        Ok(address.as_ptr())
    })
}
