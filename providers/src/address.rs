//! Addresses as opaque bits.

use std::fmt;
use std::num::NonZeroU64;

/// The address of memory: 64 opaque bits, never zero. The host may not be able to touch it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Address(NonZeroU64);

impl Address {
    /// The lowest address.
    pub const LOWEST: Self = Self(NonZeroU64::MIN);

    /// The address with these bits, or `None` for zero.
    #[inline]
    pub const fn new(bits: u64) -> Option<Self> {
        match NonZeroU64::new(bits) {
            Some(bits) => Some(Self(bits)),
            None => None,
        }
    }

    /// The address of `pointer`, or `None` for null.
    #[inline]
    pub fn from_ptr<T>(pointer: *const T) -> Option<Self> {
        Self::new(pointer.expose_provenance() as u64)
    }

    /// The address as a number.
    #[inline]
    pub const fn get(self) -> u64 {
        self.0.get()
    }

    /// The address as a pointer, for a driver or for memory that the host can touch.
    #[inline]
    pub fn as_ptr<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.get() as usize)
    }

    /// The address `bytes` further on. It saturates, which no offset within an allocation does.
    #[inline]
    pub const fn offset(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }

    /// Whether the address is a multiple of `align`, a power of two. Zero asks nothing.
    #[inline]
    pub const fn is_aligned(self, align: u64) -> bool {
        self.get() & align.saturating_sub(1) == 0
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.get())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
