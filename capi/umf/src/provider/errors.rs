//! Each thread's last failed provider and last native error.

use std::cell::{Cell, RefCell};
use std::ffi::CString;

use usmpool::Error;

use super::Provider;
use super::family::{Family, Verdict};
use crate::ffi::{Out, Text, put};
use crate::status::{Outcome, Status};

thread_local! {
    static FAILED: Cell<*const Provider> = const { Cell::new(std::ptr::null()) };
    static CODE: Cell<i32> = const { Cell::new(0) };
    /// It alone has a destructor, and so is gone while a thread exits.
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// What a provider was asked to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Allocate,
    Free,
    PurgeLazy,
    PurgeForce,
    Open,
    Other,
}

pub(super) fn blame(provider: &Provider) {
    FAILED.set(provider);
}

pub(super) fn forget(provider: *const Provider) {
    if FAILED.get() == provider {
        FAILED.set(std::ptr::null());
    }
}

/// The code that UMF's provider of this family gives, with the native error stored if there is one.
pub(super) fn report(family: Family, action: Action, error: &Error) -> Status {
    log::error!("{error}");
    let (code, heading) = match family.verdict(action, error) {
        Verdict::Plain(status) => return status,
        Verdict::Native(code, heading) => (code, heading),
    };
    CODE.set(code);
    let text = CString::new(format!("{heading}: {error}")).unwrap_or_default();
    let _ = MESSAGE.try_with(|message| message.replace(text));
    Status::PROVIDER_SPECIFIC
}

/// The message lasts until the thread's next error.
pub(super) fn last_native() -> (i32, Text) {
    let message = MESSAGE.try_with(|message| Text::lend(&message.borrow()));
    (CODE.get(), message.unwrap_or(Text::lend(c"")))
}

export!(
    fn umfGetLastFailedMemoryProvider(out: Out<'_, *const Provider>) -> Outcome {
        put(out, || Ok(FAILED.get()))
    }
);
