//! Each thread's last failed provider and last native error.

use std::cell::Cell;
use std::io::Write;

use usmpool::Error;

use super::Provider;
use super::family::{Family, Verdict};
use crate::ffi::{Out, Text, put};
use crate::status::{Outcome, Status};

const MESSAGE_BYTES: usize = 512;

// None has a destructor, so all still work while a thread exits.
thread_local! {
    static FAILED: Cell<*const Provider> = const { Cell::new(std::ptr::null()) };
    static CODE: Cell<i32> = const { Cell::new(0) };
    static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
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
    let mut message = [0; MESSAGE_BYTES];
    // A long message is cut short of the terminator.
    let _ = write!(&mut message[..MESSAGE_BYTES - 1], "{heading}: {error}");
    CODE.set(code);
    MESSAGE.set(message);
    Status::PROVIDER_SPECIFIC
}

/// The message lasts until the thread's next error.
pub(super) fn last_native() -> (i32, Text) {
    // SAFETY: the buffer is terminated, and lives as long as the thread.
    (
        CODE.get(),
        MESSAGE.with(|message| unsafe { Text::from_pointer(message.as_ptr().cast()) }),
    )
}

export!(
    fn umfGetLastFailedMemoryProvider(out: Out<'_, *const Provider>) -> Outcome {
        put(out, || Ok(FAILED.get()))
    }
);
