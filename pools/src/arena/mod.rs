//! The `arena` pool: the slab engine over extent heaps.
//!
//! Slabs have a heap of their own, so that a few small blocks never pin a large idle region.

mod fit;
mod mapping;
mod params;
mod policy;
mod regions;
mod reservation;
mod store;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use usmpool_ctl::Knobs;
use usmpool_providers::{Address, Result};

use crate::classes::Classes;
use crate::heap::GRANULE;
use crate::map::{LENT, LIVE, PARKED};
use crate::pool::{not_a_block, round_up};
use crate::slab::{Engine, SlabSource};
use crate::{Backing, Pool, Range, Sweep};
pub use params::ArenaParams;
pub(crate) use params::PARAMS;
pub(crate) use store::{Request, Store};

const CLASSES_PER_DOUBLING: u64 = 4;
/// Slabs are a multiple of this, and start at one.
const SLAB_UNIT: u64 = 64 << 10;
/// With this many blocks, a slab's metadata stays under 16 B for each.
const SLAB_BLOCKS: u64 = 16;
const SLAB_RESERVE: u64 = 16 << 20;
const LARGE_UNIT: u64 = 512;

pub(crate) struct Arena {
    backing: Arc<Backing>,
    pub large: Arc<Store>,
    slabs: Store,
    /// Whether the user has reserved memory, which slabs then draw on too.
    has_reserve: AtomicBool,
}

impl Arena {
    pub fn pause(&'static self, pause: &mut crate::fork::Pause) {
        self.large.contents.pause(pause);
        self.slabs.contents.pause(pause);
    }

    pub fn create(backing: Arc<Backing>, mut params: ArenaParams) -> Result<Engine<Self>> {
        params.resolve(backing.provider())?;
        let smallest = params.min_block.unwrap_or(1);
        let plain = ArenaParams {
            virtual_memory: Some(false),
            keep_regions: true,
            ..params.clone()
        };
        let slabs = Store::new(backing.clone(), plain, 1, LARGE_UNIT);
        let large = Arc::new(Store::new(
            backing.clone(),
            params,
            0,
            smallest.max(LARGE_UNIT),
        ));
        let largest_small = if large.whole { 0 } else { GRANULE };
        let source = Self {
            backing: backing.clone(),
            large,
            slabs,
            has_reserve: false.into(),
        };
        Ok(Engine::new(
            backing,
            Classes::new(smallest, CLASSES_PER_DOUBLING),
            largest_small,
            GRANULE,
            source,
        ))
    }

    #[inline(always)]
    fn hand_out(&self, request: &Request) -> Result<Address> {
        let block = match self.large.reuse(request) {
            Some(block) => block,
            None => self.large.grow(request)?,
        };
        self.backing.note_allocated(block.size);
        Ok(block.address)
    }
}

impl SlabSource for Arena {
    fn take_slab(&self, _class: usize, block: u64, _align: u64) -> Result<Range> {
        // A slab on a granule of the address map is found without a guess, and is aligned for any class.
        let request = Request {
            state: LENT,
            ..self
                .slabs
                .request(round_up(block * SLAB_BLOCKS, SLAB_UNIT), SLAB_UNIT)
        };
        let reserved = || {
            self.has_reserve
                .load(Relaxed)
                .then(|| self.large.reuse(&request))
                .flatten()
        };
        match self.slabs.reuse(&request).or_else(reserved) {
            Some(slab) => Ok(slab),
            None if request.size > self.backing.provider().largest_request() => {
                Err(crate::recovery::no_room_for_slab())
            }
            None => self.slabs.grow(&request),
        }
    }

    fn return_slab(&self, _class: usize, slab: Range) {
        let _ = self
            .slabs
            .free(slab.address, LENT, false)
            .or_else(|| self.large.free(slab.address, LENT, false));
    }
}

// SAFETY: the heap's extents tile its regions, and it changes them under its lock.
unsafe impl Pool for Arena {
    #[inline(never)]
    fn allocate(&self, size: u64, align: u64) -> Result<Address> {
        self.hand_out(&self.large.request(size, align))
    }

    #[inline]
    unsafe fn free(&self, address: Address) -> Result<()> {
        let size = self
            .large
            .free(address, LIVE, false)
            .or_else(|| self.slabs.free(address, LIVE, false));
        self.backing
            .note_freed(size.ok_or_else(|| not_a_block(address))?);
        Ok(())
    }

    fn block_at(&self, address: Address) -> Option<Range> {
        self.large
            .block_at(address)
            .or_else(|| self.slabs.block_at(address))
    }

    fn trim(&self, keep: u64) -> Result<()> {
        self.large.trim(keep).and(self.slabs.trim(keep))
    }

    fn allocate_exact(&self, size: u64, align: u64) -> Result<Address> {
        let request = Request {
            exact: true,
            ..self.large.request(size, align)
        };
        self.hand_out(&request).or_else(|error| {
            let block = self.slabs.reuse(&request).ok_or(error)?;
            self.backing.note_allocated(block.size);
            Ok(block.address)
        })
    }

    fn block_size(&self, size: u64, align: u64) -> u64 {
        self.large.shared_size(&self.large.request(size, align))
    }

    fn resize(&self, address: Address, size: u64) -> bool {
        let size = self.block_size(size, 0);
        let old_size = self.large.resize(address, size);
        old_size
            .inspect(|&old_size| self.backing.note_resized(old_size, size))
            .is_some()
    }

    fn park(&self, address: Address) -> Result<u64> {
        let size = self.change(address, LIVE, PARKED)?;
        self.backing.note_freed(size);
        Ok(size)
    }

    fn unpark(&self, address: Address) -> Result<()> {
        self.backing
            .note_allocated(self.change(address, PARKED, LIVE)?);
        Ok(())
    }

    unsafe fn free_parked(&self, address: Address) -> Result<()> {
        let size = self
            .large
            .free(address, PARKED, true)
            .or_else(|| self.slabs.free(address, PARKED, true));
        size.map(drop).ok_or_else(|| not_a_block(address))
    }

    fn decay(&self, sweep: &Sweep) {
        self.large.decay(sweep);
        self.slabs.decay(sweep);
    }

    fn reserve(&self, bytes: u64) -> Result<()> {
        self.has_reserve.store(!self.large.whole, Relaxed);
        self.large.reserve(bytes)?;
        // Slabs get some room of their own, or a single small block could pin all of the reserve.
        let share = (bytes / 64).min(SLAB_RESERVE);
        if share >= SLAB_UNIT && !self.large.whole {
            // It is an extra: the reserve serves slabs without it.
            let _ = self.slabs.reserve(share);
        }
        Ok(())
    }

    fn largest_free(&self) -> u64 {
        self.large.largest_free().max(self.slabs.largest_free())
    }

    fn idle_bytes(&self) -> u64 {
        self.large.idle_bytes() + self.slabs.idle_bytes()
    }

    fn knobs(&self) -> Knobs<'_> {
        PARAMS.on(&self.large.params)
    }

    fn check(&self) -> Result<()> {
        self.large.check().and(self.slabs.check())
    }
}

impl Arena {
    fn change(&self, address: Address, from: u8, to: u8) -> Result<u64> {
        let size = self
            .large
            .change(address, from, to)
            .or_else(|| self.slabs.change(address, from, to));
        size.ok_or_else(|| not_a_block(address))
    }
}
