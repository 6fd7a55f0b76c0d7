//! From an address alone to its pool, block and driver allocation.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crossbeam_utils::atomic::AtomicCell;
use usmpool_providers::{Address, Error, ErrorKind, MemoryKind, ProviderInfo, Result};

use crate::front::Front;
use crate::keeper::WeakHandle;
use crate::map::{REGIONS, Region, Span};
use crate::{PoolHandle, Range};

/// What the address map knows of a pool. Identities are reused and never freed, so a lookup that races
/// with the pool's end reads nothing freed.
pub(crate) struct Identity {
    pub tag: AtomicU64,
    id: AtomicU64,
    kind: AtomicCell<MemoryKind>,
    space: AtomicU64,
    front: AtomicPtr<Front>,
    handle: Mutex<WeakHandle>,
}

static SPARE: Mutex<Vec<&'static Identity>> = Mutex::new(Vec::new());

static ALL: Mutex<Vec<&'static Identity>> = Mutex::new(Vec::new());

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Identity {
    pub fn take(id: u64, info: &ProviderInfo) -> &'static Self {
        let kind = info.kind;
        let identity = locked(&SPARE).pop().unwrap_or_else(|| {
            let identity = &*Box::leak(Box::new(Self {
                tag: 0.into(),
                id: 0.into(),
                kind: kind.into(),
                space: 0.into(),
                front: AtomicPtr::default(),
                handle: Mutex::default(),
            }));
            locked(&ALL).push(identity);
            identity
        });
        identity.tag.store(0, Relaxed);
        identity.id.store(id, Relaxed);
        identity.kind.store(kind);
        let own_space = info.device.is_some() && !info.host_accessible;
        let space = own_space.then(|| u64::from(crc32fast::hash(info.backend.as_bytes())) + 1);
        identity.space.store(space.unwrap_or(0), Relaxed);
        identity
    }

    pub fn id(&self) -> u64 {
        self.id.load(Relaxed)
    }

    /// Names the driver whose device addresses the pool has. Zero for the host's, and for a nested pool.
    pub fn space(&self) -> u64 {
        self.space.load(Relaxed)
    }

    pub fn open(&self, pool: &PoolHandle) {
        *locked(&self.handle) = pool.downgrade();
        self.front
            .store(std::ptr::from_ref(pool.front()).cast_mut(), Release);
    }

    pub fn close(&self) {
        self.front.store(std::ptr::null_mut(), Release);
        *locked(&self.handle) = WeakHandle::default();
    }

    /// Once no span names it.
    pub fn give_back(&'static self) {
        locked(&SPARE).push(self);
    }
}

/// Keeps pools from opening and closing until `pause` ends, and returns the open ones.
///
/// # Safety
///
/// The references are not used after that.
pub(crate) unsafe fn pause(pause: &mut crate::fork::Pause) -> Vec<&'static Front> {
    pause.keep(locked(&SPARE));
    let all = locked(&ALL);
    let open = Vec::from_iter(all.iter().filter_map(|&identity| {
        pause.keep(locked(&identity.handle));
        // SAFETY: a pool is dropped only after `close`, which clears this and then takes that lock.
        unsafe { identity.front.load(Acquire).as_ref() }
    }));
    pause.keep(all);
    open
}

pub(crate) fn open_pools() -> Vec<PoolHandle> {
    locked(&ALL)
        .iter()
        .filter_map(|identity| locked(&identity.handle).upgrade())
        .collect()
}

/// The pool whose memory holds an address. What it says is true for as long as the pool keeps that
/// memory, which it does while a block in it is live.
#[derive(Clone, Copy)]
pub struct Owner {
    region: &'static Span<Region>,
    identity: &'static Identity,
}

impl Owner {
    /// The pool's tag.
    #[inline]
    pub fn tag(self) -> u64 {
        self.identity.tag.load(Acquire)
    }

    /// The pool's id.
    #[inline]
    pub fn pool_id(self) -> u64 {
        self.identity.id()
    }

    /// Where the memory lives.
    #[inline]
    pub fn memory_kind(self) -> MemoryKind {
        self.identity.kind.load()
    }

    /// The driver allocation, or with virtual memory the reserved range.
    #[inline]
    pub fn allocation(self) -> Range {
        self.region.range()
    }

    /// A number that no other driver allocation has had or will have.
    pub fn allocation_id(self) -> u64 {
        self.region.serial()
    }

    /// A handle of the pool, unless it is being destroyed.
    pub fn pool(self) -> Option<PoolHandle> {
        locked(&self.identity.handle).upgrade()
    }
}

/// The innermost pool whose memory holds `address`, which may be inside a block, or in no live block.
///
/// Two drivers in one process, such as Level Zero and OpenCL, can hand out the same device address. This
/// then finds either pool, so a program that uses both must free through the pool.
#[inline(always)]
pub fn owner_of(address: Address) -> Option<Owner> {
    let region = REGIONS.innermost(address)?;
    Some(Owner {
        region,
        identity: region.owner()?,
    })
}

/// All that is known of an address.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lookup {
    /// The innermost pool whose memory holds it.
    pub pool: PoolHandle,
    /// The live block that holds it, if one does.
    pub block: Option<Range>,
    /// The driver allocation, or with virtual memory the reserved range.
    pub allocation: Range,
    /// Where the memory lives.
    pub kind: MemoryKind,
}

/// Finds the pool, block and driver allocation of any address, interior ones too.
pub fn lookup(address: Address) -> Option<Lookup> {
    let owner = owner_of(address)?;
    let pool = owner.pool()?;
    let allocation = REGIONS.owned(address, pool.backing().identity)?.range();
    Some(Lookup {
        block: pool.block_at(address),
        allocation,
        kind: pool.provider().info().kind,
        pool,
    })
}

/// Frees a block of whichever pool it came from. An address that is not a live block is refused.
///
/// # Safety
///
/// Nothing uses the block any more, and its pool is not destroyed during the call.
#[inline]
pub unsafe fn free(address: Address) -> Result<()> {
    let front = owner_of(address).map(|owner| owner.identity.front.load(Acquire));
    // SAFETY: the pointer is null or that of an open pool, which the caller keeps alive.
    match front.and_then(|front| unsafe { front.as_ref() }) {
        // SAFETY: the caller's promise.
        Some(front) => unsafe { front.free(address) },
        None => Err(Error::new(
            ErrorKind::InvalidPointer,
            format_args!("{address} belongs to no pool"),
        )),
    }
}
