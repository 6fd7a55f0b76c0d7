//! Errors: a kind to match on, who is at fault, a message with the numbers, and the driver's own word.

use std::fmt;

use usmpool_ctl::Bytes;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The device has no room now.
    OutOfDeviceMemory,
    /// The host has no room now.
    OutOfHostMemory,
    /// The request can never succeed, whatever is freed.
    TooLarge,
    /// The request would pass a hard limit set on the pool or provider.
    OverLimit,
    /// The driver has lost the device.
    DeviceLost,
    /// The driver or the memory lacks a feature.
    Unsupported,
    /// The address is not a live block of this pool, or an allocation of this provider.
    InvalidPointer,
    /// The alignment is not a power of two.
    InvalidAlignment,
    /// Another argument or a setting is wrong.
    InvalidArgument,
    /// The driver or the device is not there.
    Unavailable,
    /// The driver failed in another way.
    Driver,
    /// The allocator failed in another way.
    Internal,
}

/// Who has to change something for the call to succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub enum Fault {
    /// The program asked for too much, or for something wrong.
    Caller,
    /// The memory exists, but usmpool could not hand it out.
    Allocator,
    /// The driver, or a user's provider, refused or failed.
    Driver,
}

/// A failed call into a driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct NativeError {
    /// The function, such as `cuMemAlloc`.
    pub call: &'static str,
    /// Its result code.
    pub code: i64,
}

/// Why memory ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub enum Shortage {
    /// A hard limit on the pool or provider.
    Limit,
    /// The device's budget: its memory, less headroom and what others hold.
    Budget,
    /// Enough bytes are free in the pool, but not in one piece.
    Fragmentation,
    /// The driver refused although the budget had room.
    Driver,
}

/// The state of memory when a request was refused. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct OutOfMemory {
    /// The size asked for.
    pub requested: u64,
    /// The limit or budget that applied, if there was one.
    pub limit: Option<u64>,
    /// In live blocks.
    pub live: u64,
    /// Held, and free.
    pub cached: u64,
    /// Freed, but the device may still use it.
    pub pending: u64,
    /// The largest free block.
    pub largest_free: u64,
    /// The cause.
    pub cause: Shortage,
}

/// An error. It is one pointer wide, so that a result fits in registers.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, thiserror::Error)]
struct Details {
    kind: ErrorKind,
    fault: Fault,
    message: String,
    native: Option<NativeError>,
    shortage: Option<OutOfMemory>,
}

impl Error {
    /// An error of `kind`, with the fault that the kind implies.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let fault = match kind {
            ErrorKind::DeviceLost | ErrorKind::Unavailable | ErrorKind::Driver => Fault::Driver,
            ErrorKind::Internal => Fault::Allocator,
            _ => Fault::Caller,
        };
        let message = message.to_string();
        Self(Box::new(Details {
            kind,
            fault,
            message,
            native: None,
            shortage: None,
        }))
    }

    /// Says that `driver` lacks `feature`.
    #[cold]
    pub fn unsupported(feature: impl fmt::Display, driver: impl fmt::Display) -> Self {
        Self::new(
            ErrorKind::Unsupported,
            format_args!("{feature} is unsupported by {driver}"),
        )
    }

    /// Adds the driver call that failed, and puts the fault with the driver.
    #[must_use]
    pub fn with_native(mut self, call: &'static str, code: i64) -> Self {
        self.0.native = Some(NativeError { call, code });
        self.0.fault = Fault::Driver;
        self
    }

    /// Adds the state of memory at a refusal, and puts the fault with its cause.
    #[must_use]
    pub fn with_shortage(mut self, shortage: OutOfMemory) -> Self {
        self.0.fault = match shortage.cause {
            Shortage::Limit | Shortage::Budget => Fault::Caller,
            Shortage::Fragmentation => Fault::Allocator,
            Shortage::Driver => Fault::Driver,
        };
        self.0.shortage = Some(shortage);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Who is at fault.
    pub fn fault(&self) -> Fault {
        self.0.fault
    }

    /// The driver call that failed, if one did.
    pub fn native(&self) -> Option<NativeError> {
        self.0.native
    }

    /// The state of memory, if the error is a refusal for want of it.
    pub fn shortage(&self) -> Option<&OutOfMemory> {
        self.0.shortage.as_ref()
    }

    /// Whether the same request may succeed once memory has been freed.
    pub fn is_out_of_memory(&self) -> bool {
        use ErrorKind::{OutOfDeviceMemory, OutOfHostMemory, OverLimit};
        matches!(self.kind(), OutOfDeviceMemory | OutOfHostMemory | OverLimit)
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(NativeError { call, code }) = self.native {
            write!(f, " ({call} returned {code})")?;
        }
        if let Some(shortage) = &self.shortage {
            write!(f, ": {shortage}")?;
        }
        Ok(())
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "asked for {}", Bytes(self.requested))?;
        if let Some(limit) = self.limit {
            write!(f, " under a limit of {}", Bytes(limit))?;
        }
        let [live, cached, pending, largest] =
            [self.live, self.cached, self.pending, self.largest_free].map(Bytes);
        write!(
            f,
            ", with {live} live, {cached} cached (largest free block {largest}) \
             and {pending} pending. Cause: {}",
            self.cause
        )
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Limit => "the hard limit",
            Self::Budget => "the device's budget is used up",
            Self::Fragmentation => "fragmentation; enough is free, but not in one piece",
            Self::Driver => "the driver refused",
        })
    }
}
