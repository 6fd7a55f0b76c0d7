//! Blocks that are on the host, in part or whole, because the device has no room.
//!
//! A chunk of host memory lies in the reserved range like any other, but is never *ready*: only a request that
//! may overflow can use it. Where the driver has no such chunks, whole blocks come from a heap of host regions.

#![forbid(unsafe_code)]

use usmpool_providers::{Address, Chunk, Result};

use super::heap::{ArenaHeap, Growth, HeapState, Request, Waiting};
use super::mapping::Turn;
use super::range::Planner;
use super::reservation::Reservation;
use super::{Arena, HOST, countdown};
use crate::base::{FreePoint, Home, HostUse, Idleness, Range, StreamId};
use crate::extent::Mapping;

impl Arena {
    /// Allocates a block that may be on the host. `large` is its request to the heap of large blocks.
    pub fn overflow(&self, large: &Request, host: HostUse) -> Result<Address> {
        let block = match self.large.moves_chunks() && self.backing.provider().has_host_chunks() {
            true => self.large.map_with_host(&Request {
                exact: true,
                host,
                ..*large
            }),
            false => self.host.allocate_whole(large, host),
        };
        Ok(self.backing.hand_out(block?))
    }

    /// Returns the idle host memory that `choose` picks, given its size.
    pub fn release_overflow(
        &self,
        mut choose: impl FnMut(u64, &mut Idleness) -> bool,
    ) -> Result<()> {
        (self.large.release_chunks(Home::Host, &mut choose)).and(self.host.shrink(choose))
    }

    /// Returns at least `bytes` of idle host memory, if there is that much.
    pub fn release_overflow_bytes(&self, bytes: u64) -> Result<()> {
        let mut wanted = countdown(bytes);
        self.release_overflow(|size, _| wanted(size))
    }

    /// Whether a block, or a graph's memory, is on a chunk of the host's. It looks at every slot and free extent.
    pub fn uses_host_chunks(&self) -> bool {
        let state = self.large.state.visit();
        let chunks = &state.table.chunks;
        let on_host = (0..chunks.slot_count()).filter(|&slot| chunks.is_ready_in(Home::Host, slot));
        on_host.count() > state.releasable_chunks(Home::Host).count()
    }
}

impl HeapState {
    /// How many chunks of a block may be the host's: those that the device can't supply, with `room` bytes left.
    pub fn most_on_host(&self, request: &Request, room: u64) -> usize {
        if request.host == HostUse::Never {
            return 0;
        }
        let chunks = &self.table.chunks;
        let idle = self.table.idle_chunks(chunks.size(), request.own);
        let on_device =
            idle.filter(|it| chunks.is_ready(it.1)).count() as u64 + room / chunks.size();
        // A block that starts within a chunk touches one more.
        request
            .size
            .div_ceil(chunks.size())
            .saturating_sub(on_device) as usize
            + 1
    }
}

impl Reservation {
    /// Has `create` make a chunk on the device or else, if that is allowed, on the host.
    pub fn device_or_host(
        &self,
        host: HostUse,
        create: impl Fn(Home) -> Result<Chunk>,
    ) -> Result<(Chunk, Home)> {
        match create(Home::Device) {
            Err(error) if error.is_shortage() && host == HostUse::Grow => {
                self.region
                    .get()
                    .inspect(|it| it.detail.home.store(Home::Host));
                Ok((create(Home::Host)?, Home::Host))
            }
            created => Ok((created?, Home::Device)),
        }
    }
}

impl ArenaHeap {
    /// Where the heap's regions are.
    pub(super) fn home(&self) -> Home {
        match self.number {
            HOST => Home::Host,
            _ => Home::Device,
        }
    }

    fn allocate_whole(&self, large: &Request, host: HostUse) -> Result<Range> {
        let request = |exact| Request {
            own: StreamId::NONE,
            exact,
            ..*large
        };
        if let Some(block) = self.reuse(&request(false)) {
            return Ok(block);
        }
        if host != HostUse::Grow {
            return Err(self.backing.overflow.refusal(large.size));
        }
        self.grow(&request(false), None)
            .or_else(|error| match error.is_shortage() {
                true => self.grow(&request(true), None),
                false => Err(error),
            })
    }

    fn map_with_host(&self, request: &Request) -> Result<Range> {
        let refusal = || self.backing.overflow.refusal(request.size);
        let _turn = Turn::take(&self.mapper).ok_or_else(refusal)?;
        match self.map_block(self.reservation()?, request, Waiting::Never)? {
            Some(Growth::Block(block)) => Ok(block),
            _ => Err(refusal()),
        }
    }

    /// The idle chunks of the host's that make up for `lacking` of the device's. The rest will be new ones.
    /// `None` if the request may not have that many.
    pub(super) fn host_sources(
        &self,
        planner: &Planner<'_>,
        range: &Reservation,
        request: &Request,
        start: u64,
        lacking: usize,
    ) -> Result<Option<Vec<(usize, FreePoint)>>> {
        let room = match request.host {
            HostUse::Never => return Ok(None),
            HostUse::Reuse => 0,
            HostUse::Grow => self.backing.overflow.room(),
        };
        let mut idle = planner.sources(Home::Host, start, request.size)?;
        idle.retain(|&(slot, point)| match range.aliases {
            true => planner.unmapping.allowed,
            false => point == FreePoint::NONE && planner.may_unmap(slot),
        });
        idle.truncate(lacking);
        Ok(((lacking - idle.len()) as u64 <= room / range.chunk).then_some(idle))
    }

    /// How much of `block`, which may be any range, is on chunks of the host's.
    pub fn bytes_on_host(&self, block: Range) -> u64 {
        if self
            .reservation
            .get()
            .and_then(|it| it.area_at(block.address))
            .is_none()
        {
            return 0;
        }
        let (state, start) = (self.state.visit(), block.address.get());
        let chunks = &state.table.chunks;
        let within = |slot| chunks.address(slot).clamp(start, start + block.size);
        let on_host = |&slot: &usize| {
            chunks.slot(slot).home == Home::Host && chunks.slot(slot).mapping == Mapping::Active
        };
        (chunks.touched(start, block.size).filter(on_host))
            .map(|slot| within(slot + 1) - within(slot))
            .sum()
    }
}
