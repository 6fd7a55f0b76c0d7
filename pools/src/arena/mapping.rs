//! Growing and shrinking a heap in virtual memory: one reserved range, backed chunk by chunk.

use std::sync::atomic::Ordering::Relaxed;

use usmpool_providers::{Address, Chunk, Error, FreePolicy, Result};

use super::policy::T;
use super::store::{Contents, Request, Store};
use crate::Range;
use crate::heap::{Chunks, Id, Mark, Slot};
use crate::lock::Patience;
use crate::map::REGIONS;
use crate::pool::round_up;

/// How many times its memory a heap reserves in addresses, so that holes never use them up.
const ADDRESS_SLACK: u64 = 4;
const LARGEST_RESERVATION: u64 = 4 << 40;

/// A slot that this thread has claimed, and what backs it.
struct Claim {
    slot: usize,
    chunk: Option<Chunk>,
    unvouched: bool,
}

/// The reserved range, for work with no lock held.
#[derive(Clone, Copy)]
struct Reservation {
    area: u32,
    base: Address,
    chunk: u64,
}

impl Reservation {
    fn address(&self, claim: &Claim) -> Address {
        self.base.offset(claim.slot as u64 * self.chunk)
    }
}

impl Contents {
    fn chunks(&mut self) -> Option<(Reservation, &mut Chunks)> {
        let number = self.reservation?;
        let area = &mut self.heap.areas[number as usize];
        let chunks = area.chunks.as_deref_mut()?;
        Some((
            Reservation {
                area: number,
                base: Address::new(area.base)?,
                chunk: chunks.chunk_size(),
            },
            chunks,
        ))
    }

    fn claim(&mut self, slots: impl IntoIterator<Item = usize>) -> Vec<Claim> {
        let Some((_, chunks)) = self.chunks() else {
            return Vec::new();
        };
        slots
            .into_iter()
            .map(|slot| Claim {
                slot,
                unvouched: chunks.slots[slot].unvouched,
                chunk: chunks.claim(slot),
            })
            .collect()
    }

    /// The place for a block that needs the fewest new chunks, with their number.
    fn place(&mut self, area: u32, request: &Request, size: u64) -> Option<(Id, u64, u64)> {
        let heap = &self.heap;
        let (base, chunks) = (
            heap.areas[area as usize].base,
            heap.areas[area as usize].chunks.as_ref()?,
        );
        let usable = |mark: Mark| mark.label == request.own || heap.is_complete(mark);
        // When every chunk counts, a block that starts on one may need one fewer.
        let aligns = [
            Some(request.align),
            request
                .exact
                .then(|| request.align.max(chunks.chunk_size())),
        ];
        let inside = aligns
            .iter()
            .flatten()
            .flat_map(|&align| heap.places(size, align, usable));
        let inside = inside
            .filter(|&(id, ..)| heap.extent(id).area == area)
            .map(|(id, start, length)| (Some(id), start, length));
        let top = heap.top(area, usable);
        let at_top = aligns
            .iter()
            .flatten()
            .map(|&align| (None, round_up(top, align), u64::MAX));
        let missing = |start: u64| chunks.missing(start - base, size);
        let within = inside
            .chain(at_top)
            .filter(|&(_, start, _)| (start - base).saturating_add(size) <= chunks.reserved);
        let (id, start, _) = within.min_by_key(|&(_, start, length)| {
            (
                if T[15] & 1 == 1 { 0 } else { missing(start) },
                length,
                start,
            )
        })?;
        let missing = missing(start);
        Some((
            id.or_else(|| self.heap.extend(area, start, start + size))?,
            start,
            missing,
        ))
    }
}

impl Store {
    /// Allocates where chunks have to be mapped first. `None` leaves the request to plain allocations.
    pub(super) fn grow_mapped(&self, request: &Request) -> Result<Option<Range>> {
        match self
            .reservation()
            .and_then(|range| self.map_block(range, request))
        {
            // What is left may be less than a chunk.
            Err(error) if error.is_out_of_memory() => {
                if request.exact {
                    Ok(None)
                } else {
                    Err(error)
                }
            }
            Err(error) => {
                self.fall_back(&error);
                Ok(None)
            }
            mapped => mapped,
        }
    }

    fn fall_back(&self, error: &Error) {
        self.backing.fallbacks.fetch_add(1, Relaxed);
        log::warn!(
            "pool {:?} fell back to a plain allocation: {error}",
            self.backing.name()
        );
    }

    fn reservation(&self) -> Result<Reservation> {
        if let Some((range, _)) = self.contents.lock().chunks() {
            return Ok(range);
        }
        let (provider, chunk) = (self.backing.provider(), self.params.chunk_size.unwrap_or(1));
        let size = round_up(
            provider
                .info()
                .total_memory
                .saturating_mul(ADDRESS_SLACK)
                .min(LARGEST_RESERVATION),
            chunk,
        );
        let reserve = || {
            let address = provider.reserve_range(size)?;
            REGIONS
                .insert(
                    Range { address, size },
                    self.backing.identity,
                    1,
                    |region| region.group.store(self.number, Relaxed),
                )
                // SAFETY: the range is new and empty. If ending it fails, only addresses are lost.
                .inspect_err(|_| drop(unsafe { provider.release_range(address, size) }))
        };
        let region = reserve().map_err(|error| {
            self.maps.store(false, Relaxed);
            // Running out of addresses is no reason to reclaim memory.
            Error::new(usmpool_providers::ErrorKind::Driver, error)
        })?;
        let mut contents = self.contents.lock();
        if contents.reservation.is_none() {
            let area = contents
                .heap
                .add_reservation(region.base(), Chunks::new(chunk, size));
            contents.adopt(region, area);
            contents.reservation = Some(area);
            return Ok(Reservation {
                area,
                base: region.range().address,
                chunk,
            });
        }
        drop(contents);
        let address = region.range().address;
        REGIONS.remove(region);
        // SAFETY: another thread's range won, and this one is empty.
        unsafe { provider.release_range(address, size) }?;
        self.reservation()
    }

    fn map_block(&self, range: Reservation, request: &Request) -> Result<Option<Range>> {
        let mut contents = self.contents.lock();
        let size = self.shared_size(request);
        let Some((id, start, _)) = contents.place(range.area, request, size) else {
            return Ok(None);
        };
        let mut pending = Mark::CLEAN;
        let keep_own = |mark: Mark| {
            if mark.label == request.own && mark.sequence > pending.sequence {
                pending = mark
            }
        };
        let (id, block) = self.carve(&mut contents.heap, id, start, size, request.state, keep_own);
        let peak_before = contents.heap.used_peak;
        drop(contents);
        self.back(range, block, request)
            .map(|()| Some(block))
            .inspect_err(|_| {
                let heap = &mut self.contents.lock().heap;
                heap.free(id, pending, true);
                if heap.used_peak == peak_before {
                    heap.used_peak = heap.used.max(peak_before.saturating_sub(size));
                }
            })
    }

    /// Backs every chunk under a new block.
    fn back(&self, range: Reservation, block: Range, request: &Request) -> Result<()> {
        let provider = self.backing.provider();
        let may_wait = !request.ordered || provider.free_policy() == FreePolicy::Immediate;
        let mut patience = Patience::default();
        loop {
            let mut contents = self.contents.lock();
            let Some((_, chunks)) = contents.chunks() else {
                return Ok(());
            };
            let gaps = chunks
                .touched(block.address.get() - range.base.get(), block.size)
                .filter(|&slot| chunks.slots[slot].chunk.is_none());
            let (busy, empty): (Vec<usize>, Vec<usize>) =
                gaps.partition(|&slot| chunks.slots[slot].busy);
            if empty.is_empty() {
                drop(contents);
                if busy.is_empty() {
                    return Ok(());
                }
                patience.wait();
                continue;
            }
            let Contents { heap, policy, .. } = &mut *contents;
            let wanted = policy.chunks_to_move(heap, empty.len() as u64, range.chunk) as usize;
            let mut idle = if wanted == 0 || self.backing.is_frozen() {
                Vec::new()
            } else {
                heap.idle_slots(range.area)
            };
            if let Some((_, chunks)) = contents.chunks() {
                idle.retain(|&slot| may_wait || !chunks.slots[slot].unvouched);
                match T[15] >> 1 {
                    0 => idle.sort_by_key(|&slot| {
                        (chunks.slots[slot].last_free, std::cmp::Reverse(slot))
                    }),
                    1 => idle.reverse(),
                    2 => idle.sort_by_key(|&slot| {
                        std::cmp::Reverse((chunks.slots[slot].last_free, slot))
                    }),
                    _ => (),
                }
            }
            idle.truncate(wanted);
            contents.policy.moved(idle.len() as u64);
            let (mut sources, mut targets) = (contents.claim(idle), contents.claim(empty));
            drop(contents);
            let filled = self.fill(range, &mut sources, &mut targets);
            self.settle(range, sources.iter().chain(&targets));
            filled?;
        }
    }

    /// Backs `targets` with the chunks of `sources`, and then with new ones.
    fn fill(&self, range: Reservation, sources: &mut [Claim], targets: &mut [Claim]) -> Result<()> {
        let provider = self.backing.provider();
        self.wait_unless_vouched(sources)?;
        let mut sources = sources.iter_mut();
        for target in targets {
            let address = range.address(target);
            target.chunk = Some(
                match sources
                    .next()
                    .map(|source| self.unmap(range, source))
                    .transpose()?
                    .flatten()
                {
                    // SAFETY: the target is claimed and unmapped, and the chunk has just been unmapped.
                    Some(chunk) => match unsafe { provider.map(address, range.chunk, chunk) } {
                        Ok(()) => chunk,
                        Err(error) => return self.destroy(range, chunk).and(Err(error)),
                    },
                    None => {
                        // SAFETY: the target is claimed and unmapped.
                        let chunk = self.backing.charge(range.chunk, || unsafe {
                            provider.map_new(address, range.chunk)
                        })?;
                        self.contents.lock().policy.grew(range.chunk);
                        chunk
                    }
                },
            );
        }
        Ok(())
    }

    fn wait_unless_vouched(&self, claims: &[Claim]) -> Result<()> {
        match claims.iter().any(|claim| claim.unvouched) {
            true => self.backing.provider().wait_before_unmap(),
            false => Ok(()),
        }
    }

    /// Takes the chunk out of an idle slot.
    fn unmap(&self, range: Reservation, claim: &mut Claim) -> Result<Option<Chunk>> {
        // SAFETY: the slot is claimed and backed, and no block or pending work touches it.
        unsafe {
            self.backing
                .provider()
                .unmap(range.address(claim), range.chunk)
        }?;
        Ok(claim.chunk.take())
    }

    fn destroy(&self, range: Reservation, chunk: Chunk) -> Result<()> {
        self.contents.lock().policy.held -= range.chunk;
        self.backing.discharge(range.chunk);
        // SAFETY: the chunk is ours and unmapped.
        unsafe { self.backing.provider().destroy_chunk(chunk, range.chunk) }
    }

    fn settle<'a>(&self, _: Reservation, claims: impl Iterator<Item = &'a Claim>) {
        if let Some((_, chunks)) = self.contents.lock().chunks() {
            claims.for_each(|claim| chunks.settle(claim.slot, claim.chunk));
        }
    }

    /// Returns the idle chunks that `choose` picks, given their size, from the top down.
    pub(super) fn unmap_idle(&self, mut choose: impl FnMut(u64, &mut Slot) -> bool) -> Result<()> {
        let mut contents = self.contents.visit();
        let mut idle = contents
            .reservation
            .map_or_else(Vec::new, |area| contents.heap.idle_slots(area));
        let Some((range, chunks)) = contents.chunks() else {
            return Ok(());
        };
        idle.reverse();
        idle.retain(|&slot| choose(range.chunk, &mut chunks.slots[slot]));
        let claims = contents.claim(idle);
        drop(contents);
        self.release_chunks(range, claims)
    }

    fn release_chunks(&self, range: Reservation, mut claims: Vec<Claim>) -> Result<()> {
        let mut outcome = self.wait_unless_vouched(&claims);
        if outcome.is_ok() {
            for claim in &mut claims {
                let released = self
                    .unmap(range, claim)
                    .and_then(|chunk| chunk.map_or(Ok(()), |chunk| self.destroy(range, chunk)));
                outcome =
                    outcome
                        .and(released.inspect_err(|_| {
                            drop(self.backing.failed_frees.fetch_add(1, Relaxed))
                        }));
            }
        }
        self.settle(range, claims.iter());
        outcome
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let contents = self.contents.get_mut();
        let Some((range, chunks)) = contents.chunks() else {
            return;
        };
        let backed: Vec<usize> = (0..chunks.slots.len())
            .filter(|&slot| chunks.slots[slot].chunk.is_some())
            .collect();
        let (size, live) = (
            chunks.reserved,
            contents.heap.areas[range.area as usize].used != 0,
        );
        if let Some(region) = contents.regions[range.area as usize].take() {
            REGIONS.remove(region);
        }
        if self.backing.is_leaking() {
            return;
        }
        let mut released = Ok(());
        // A second round gets past a passing failure; there will be no later chance.
        for _ in 0..2 {
            let contents = self.contents.get_mut();
            let left: Vec<usize> = contents.chunks().map_or_else(Vec::new, |(_, chunks)| {
                backed
                    .iter()
                    .copied()
                    .filter(|&slot| chunks.slots[slot].chunk.is_some())
                    .collect()
            });
            let mut claims = contents.claim(left);
            claims.iter_mut().for_each(|claim| claim.unvouched |= live);
            // SAFETY: the pool is gone, and nothing is mapped in the range any more.
            released = self
                .release_chunks(range, claims)
                .and_then(|()| unsafe { self.backing.provider().release_range(range.base, size) });
            if released.is_ok() {
                return;
            }
        }
        if let Err(error) = released {
            log::warn!(
                "pool {:?} could not return its virtual memory: {error}",
                self.backing.name()
            );
        }
    }
}
