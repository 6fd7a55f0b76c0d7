//! Which chunk of memory is mapped at each *slot*, a chunk's length of the reserved range.
//!
//! A chunk is *active* at one slot, and only there may blocks lie on it. Where the driver lets a chunk have
//! many addresses, one that moves stays mapped at its old slot. That mapping is *stale*: earlier work on the
//! device can go on using it, and the chunk can become active there again with no driver call.

use std::ops::Range;

use usmpool_providers::{Chunk, Result};

use super::GRANULE;
use crate::base::{Evidence, FreePoint, Home, Idleness, ensure};

/// Chunks are a multiple of twice this, so that a slot's number takes one multiplication and no division.
const UNIT: u64 = GRANULE / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mapping {
    Empty,
    Active,
    /// A stream may still be using it, up to this point.
    Stale(FreePoint),
    /// The chunk has been unmapped, and has yet to move or be destroyed.
    Unmapped,
}

#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub mapping: Mapping,
    pub chunk: Chunk,
    pub home: Home,
    /// The driver has no mapping here, whatever `mapping` says, until the pool is resumed.
    pub detached: bool,
    /// A thread is changing the mapping, with no lock held.
    pub claimed: bool,
    /// The sequence number of the last stream-ordered free here, while a chunk is active.
    pub sequence: u64,
    /// The slots of one chunk form a ring.
    next_alias: usize,
    idleness: Idleness,
}

impl Slot {
    const EMPTY: Self = Self {
        mapping: Mapping::Empty,
        chunk: Chunk(0),
        home: Home::Device,
        detached: false,
        claimed: false,
        sequence: 0,
        next_alias: 0,
        idleness: Idleness::USED,
    };
}

/// A bit for each of 64 slots, so that a block costs about the same however many it touches.
#[derive(Clone, Copy, Default)]
struct Bits {
    /// See [`Chunks::is_ready`].
    ready: u64,
    /// Used since the last look at the slot's idleness.
    used: u64,
    /// A block was freed here with only the user's word as evidence.
    unproven: u64,
}

#[derive(Default)]
pub(crate) struct Chunks {
    base: u64,
    size: u64,
    /// 2^64 over the units in a chunk, rounded up.
    reciprocal: u64,
    /// How many chunks there are, by [`Home`].
    counts: [u64; 3],
    slots: Vec<Slot>,
    bits: Vec<Bits>,
}

/// Gives `visit` each word that holds some of `slots`, with the mask of those, for as long as it says yes.
#[inline(always)]
fn all_words(slots: Range<usize>, mut visit: impl FnMut(usize, u64) -> bool) -> bool {
    let (mut word, last) = (slots.start / 64, slots.end - 1);
    let mut mask = u64::MAX << (slots.start % 64);
    while word < last / 64 {
        if !visit(word, mask) {
            return false;
        }
        (word, mask) = (word + 1, u64::MAX);
    }
    visit(word, mask & u64::MAX >> (63 - last % 64))
}

impl Chunks {
    /// For a range of at most 64 TiB at `base`, with chunks of `size`, a multiple of the granule.
    pub fn new(base: u64, size: u64) -> Self {
        Self {
            base,
            size,
            reciprocal: u64::MAX / (size / UNIT) + 1,
            ..Self::default()
        }
    }

    /// The size of a chunk, or zero if there is no reserved range.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The bytes of the device's chunks.
    pub fn bytes(&self) -> u64 {
        self.counts[Home::Device as usize] * self.size
    }

    pub fn address(&self, slot: usize) -> u64 {
        self.base + slot as u64 * self.size
    }

    #[inline(always)]
    fn slot_at(&self, address: u64) -> usize {
        let units = (address - self.base) / UNIT;
        ((u128::from(units) * u128::from(self.reciprocal)) >> 64) as usize
    }

    /// The slots that the `size` bytes at `start` touch.
    #[inline(always)]
    pub fn touched(&self, start: u64, size: u64) -> Range<usize> {
        self.slot_at(start)..self.slot_at(start + size - 1) + 1
    }

    /// The slots whose first address is in `range`.
    pub fn starting_in(&self, range: Range<u64>) -> Range<usize> {
        let first_from = |address| self.slot_at(address + self.size - 1);
        first_from(range.start)..first_from(range.end)
    }

    pub fn slot(&self, slot: usize) -> &Slot {
        self.slots.get(slot).unwrap_or(&Slot::EMPTY)
    }

    /// No slot from this one on has ever been used.
    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// The slots in one state. It looks at every slot.
    pub fn with_mapping(&self, mapping: Mapping) -> impl Iterator<Item = usize> {
        (0..self.slots.len()).filter(move |&slot| self.slots[slot].mapping == mapping)
    }

    /// The other slots at which a slot's chunk is mapped.
    pub fn aliases(&self, slot: usize) -> impl Iterator<Item = usize> {
        let next = |&slot: &usize| Some(self.slots[slot].next_alias);
        std::iter::successors(next(&slot), next).take_while(move |&alias| alias != slot)
    }

    /// What must complete before a stale mapping may be unmapped.
    pub fn last_use(&self, slot: usize) -> FreePoint {
        match self.slot(slot).mapping {
            Mapping::Stale(point) => point,
            _ => FreePoint::NONE,
        }
    }

    pub fn evidence(&self, slot: usize) -> Evidence {
        match self.bits[slot / 64].unproven >> (slot % 64) & 1 {
            0 => Evidence::Events,
            _ => Evidence::UsersWord,
        }
    }

    pub fn idleness(&mut self, slot: usize) -> &mut Idleness {
        let (used, bit) = (&mut self.bits[slot / 64].used, 1 << (slot % 64));
        if *used & bit != 0 {
            *used &= !bit;
            self.slots[slot].idleness = Idleness::USED;
        }
        &mut self.slots[slot].idleness
    }

    /// Whether a chunk is active at a slot, and no thread is changing that.
    pub fn is_settled(&self, slot: usize) -> bool {
        let slot = self.slot(slot);
        slot.mapping == Mapping::Active && !slot.claimed
    }

    /// Whether a slot is backed by memory of `home`, as it is.
    pub fn is_ready_in(&self, home: Home, slot: usize) -> bool {
        self.is_settled(slot) && self.slots[slot].home == home && !self.slots[slot].detached
    }

    /// Whether any block may lie on a slot as it is.
    pub fn is_ready(&self, slot: usize) -> bool {
        self.is_ready_in(Home::Device, slot)
    }

    /// Whether that is so for all of the `size` bytes at `start`.
    #[inline(always)]
    pub fn covers(&self, start: u64, size: u64) -> bool {
        let ready = |word| self.bits.get(word).map_or(0, |bits: &Bits| bits.ready);
        all_words(self.touched(start, size), |word, mask| {
            ready(word) & mask == mask
        })
    }

    /// The longest part of `range` that is ready.
    pub fn longest_ready(&self, range: Range<u64>) -> u64 {
        let (mut start, mut longest) = (range.start, 0);
        let slots = self.touched(range.start, range.end - range.start);
        for slot in slots.start..slots.end.min(self.slots.len()) {
            let end = self.address(slot + 1).min(range.end);
            match self.is_ready(slot) {
                true => longest = longest.max(end - start),
                false => start = end,
            }
        }
        longest
    }

    #[inline(always)]
    pub(super) fn note_free(&mut self, start: u64, size: u64, sequence: u64, evidence: Evidence) {
        let touched = self.touched(start, size);
        all_words(touched.clone(), |word, mask| {
            let bits = &mut self.bits[word];
            bits.used |= mask;
            if evidence == Evidence::UsersWord {
                bits.unproven |= mask;
            }
            true
        });
        if sequence != 0 {
            for slot in &mut self.slots[touched] {
                slot.sequence = slot.sequence.max(sequence);
            }
        }
    }

    pub(super) fn extend_to(&mut self, slots: usize) -> Result<()> {
        if let Some(more) = slots.checked_sub(self.slots.len()) {
            self.slots.try_reserve(more)?;
            self.bits.try_reserve(more.div_ceil(64))?;
            self.slots.resize(slots, Slot::EMPTY);
            self.bits.resize(slots.div_ceil(64), Bits::default());
        }
        Ok(())
    }

    /// Every change to a slot's state goes through here, which keeps its `ready` bit true.
    fn change(&mut self, slot: usize, change: impl FnOnce(&mut Slot)) {
        change(&mut self.slots[slot]);
        let (ready, bit) = (u64::from(self.is_ready(slot)), slot % 64);
        let bits = &mut self.bits[slot / 64];
        bits.ready = bits.ready & !(1 << bit) | ready << bit;
    }

    pub fn claim(&mut self, slot: usize) {
        self.change(slot, |it| it.claimed = true);
    }

    pub fn unclaim(&mut self, slot: usize) {
        self.change(slot, |it| it.claimed = false);
    }

    /// Notes that a new chunk has been mapped at an empty slot.
    pub fn created(&mut self, slot: usize, chunk: Chunk, home: Home) {
        self.counts[home as usize] += 1;
        self.slots[slot].home = home;
        (self.slots[slot].chunk, self.slots[slot].next_alias) = (chunk, slot);
        self.activate(slot, 0);
    }

    /// Puts another chunk behind an active slot and its aliases, which are all detached.
    pub fn replace(&mut self, slot: usize, chunk: Chunk, home: Home) {
        self.counts[self.slots[slot].home as usize] -= 1;
        self.counts[home as usize] += 1;
        let mut alias = slot;
        loop {
            self.change(alias, |it| (it.chunk, it.home) = (chunk, home));
            alias = self.slots[alias].next_alias;
            if alias == slot {
                return;
            }
        }
    }

    pub fn set_detached(&mut self, slot: usize, detached: bool) {
        self.change(slot, |it| it.detached = detached);
    }

    fn activate(&mut self, slot: usize, sequence: u64) {
        self.change(slot, |it| {
            (it.mapping, it.sequence, it.idleness) = (Mapping::Active, sequence, Idleness::USED)
        });
    }

    /// Makes the chunk of `source`, which waits for `point`, active at `target`, where it is mapped by now.
    pub fn moved(&mut self, source: usize, target: usize, point: FreePoint) {
        let old = self.slots[source];
        if old.mapping == Mapping::Unmapped {
            self.destroyed(source);
            return self.created(target, old.chunk, old.home);
        }
        if self.slots[target].mapping == Mapping::Empty {
            (self.slots[target].chunk, self.slots[target].next_alias) = (old.chunk, old.next_alias);
            self.slots[target].home = old.home;
            self.slots[source].next_alias = target;
        }
        self.change(source, |it| it.mapping = Mapping::Stale(point));
        self.activate(target, point.sequence);
    }

    /// Notes that a slot has been unmapped: a stale one, or an active one with no aliases.
    pub fn unmapped(&mut self, slot: usize) {
        self.bits[slot / 64].unproven &= !(1 << (slot % 64));
        let mapping = match self.aliases(slot).last() {
            Some(previous) => {
                self.slots[previous].next_alias = self.slots[slot].next_alias;
                Mapping::Empty
            }
            None => Mapping::Unmapped,
        };
        self.change(slot, |it| (it.mapping, it.detached) = (mapping, false));
    }

    /// Notes that a slot's unmapped chunk is gone.
    pub fn destroyed(&mut self, slot: usize) {
        self.counts[self.slots[slot].home as usize] -= 1;
        self.change(slot, |it| it.mapping = Mapping::Empty);
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_stale = |&slot: &usize| matches!(self.slots[slot].mapping, Mapping::Stale(_));
        let active = || self.with_mapping(Mapping::Active);
        let mut aliases = 0;
        for slot in active() {
            for alias in self.aliases(slot).take(self.slots.len()) {
                let same = self.slots[alias].chunk == self.slots[slot].chunk;
                ensure(same && is_stale(&alias), "a chunk is active at one slot")?;
                aliases += 1;
            }
        }
        let unmapped = self.with_mapping(Mapping::Unmapped).count();
        ensure(
            aliases == (0..self.slots.len()).filter(is_stale).count()
                && (active().count() + unmapped) as u64 == self.count(),
            "every chunk and mapping is counted",
        )
    }
}
