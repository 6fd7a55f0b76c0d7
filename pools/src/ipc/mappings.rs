//! The books of what this process has opened. They call no provider.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use slab::Slab;
use usmpool_providers::Address;

use super::handle::{Origin, Parsed, Template};
use crate::Range;

/// A mapping's number, for as long as it is in the books.
pub(super) type Slot = usize;

/// How a use of a mapping ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    /// Its user keeps the slot, so no other may end it: the slot could pass to another mapping.
    BySlot,
    ByAddress,
}

/// It leaves out the serial number, so that allocations which followed one another at one address
/// of their producer are found together.
#[inline]
fn hash(hasher: &DefaultHashBuilder, importer: u64, origin: &Origin) -> u64 {
    hasher.hash_one(importer ^ origin.process ^ origin.base)
}

struct Mapping<O> {
    importer: u64,
    owner: O,
    origin: Origin,
    address: Address,
    template: Template,
    users: u64,
    /// Those of the users who keep the slot.
    slot_keepers: u64,
    last_used: u64,
    /// Its time in `queue`, if it is there.
    queued_at: Option<u64>,
}

/// Every importer's mappings, each with its owner `O`.
pub(super) struct Mappings<O> {
    all: Slab<Mapping<O>>,
    by_origin: HashTable<Slot>,
    hasher: DefaultHashBuilder,
    /// Sorted downwards, which is how the kernel hands addresses out. It is searched much faster than a
    /// tree. A driver may give two importers the same address.
    by_address: Vec<(Reverse<Address>, Slot)>,
    /// The one that was opened last, which is the likeliest to be closed next.
    latest: Slot,
    /// Every mapping without users, by importer and a time no later than its last use. Entries are
    /// brought up to date only when they reach the front, which keeps opening and closing quick.
    queue: BTreeMap<(u64, u64), Slot>,
    clock: u64,
}

impl<O> Mappings<O> {
    pub fn new() -> Self {
        Self {
            all: Slab::new(),
            by_origin: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            by_address: Vec::new(),
            latest: 0,
            queue: BTreeMap::new(),
            clock: 0,
        }
    }

    /// Adds a mapping with one user.
    pub fn insert(
        &mut self,
        importer: u64,
        owner: O,
        origin: Origin,
        template: Template,
        address: Address,
        end: End,
    ) -> Slot {
        let slot = self.all.insert(Mapping {
            importer,
            owner,
            origin,
            address,
            template,
            users: 1,
            slot_keepers: u64::from(end == End::BySlot),
            last_used: 0,
            queued_at: None,
        });
        let hash_of = |&slot: &Slot| self.all[slot].hash(&self.hasher);
        self.by_origin.insert_unique(hash_of(&slot), slot, hash_of);
        let entry = (Reverse(address), slot);
        let index = self.by_address.partition_point(|&other| other < entry);
        self.by_address.insert(index, entry);
        slot
    }

    /// Adds a user to the mapping that `handle` names, if there is one and the handle is undamaged.
    #[inline(always)]
    pub fn acquire(
        &mut self,
        importer: u64,
        handle: &Parsed<'_>,
        end: End,
    ) -> Option<(Slot, Address)> {
        let hash = hash(&self.hasher, importer, &handle.origin);
        for &slot in self.by_origin.iter_hash(hash) {
            let mapping = self.all.get_mut(slot)?;
            if mapping.importer == importer && handle.matches(&mapping.template) {
                mapping.users += 1;
                mapping.slot_keepers += u64::from(end == End::BySlot);
                self.latest = slot;
                return Some((slot, mapping.address));
            }
        }
        None
    }

    /// Takes a user from a mapping, if it has one.
    #[inline]
    pub fn release(&mut self, slot: Slot, end: End) -> Option<&O> {
        let mapping = self.all.get_mut(slot)?;
        mapping.users = mapping.users.checked_sub(1)?;
        mapping.slot_keepers -= u64::from(end == End::BySlot);
        self.clock += 1;
        mapping.last_used = self.clock;
        if mapping.queued_at.is_none() {
            mapping.queued_at = Some(self.clock);
            self.queue.insert((mapping.importer, self.clock), slot);
        }
        Some(&mapping.owner)
    }

    /// The mapping in use that holds `address`.
    pub fn in_use_at(&self, address: Address) -> Option<(Slot, Range, &O)> {
        self.at(address, |it| it.users > 0)
    }

    /// The mapping that holds `address` and has a use that ends by address.
    #[inline(always)]
    pub fn closable_at(&self, address: Address) -> Option<Slot> {
        Some(self.at(address, |it| it.users > it.slot_keepers)?.0)
    }

    #[inline(always)]
    fn at(
        &self,
        address: Address,
        wanted: impl Fn(&Mapping<O>) -> bool,
    ) -> Option<(Slot, Range, &O)> {
        let holding = |slot| {
            let mapping = self.all.get(slot)?;
            let range = mapping.range();
            (range.contains(address) && wanted(mapping)).then_some((slot, range, &mapping.owner))
        };
        holding(self.latest).or_else(|| {
            let below = &self.by_address[self.by_address.partition_point(|it| it.0.0 > address)..];
            let nearest = below.chunk_by(|one, other| one.0 == other.0).next()?;
            nearest.iter().find_map(|&(_, slot)| holding(slot))
        })
    }

    /// Removes the mapping that `importer` has left unused for longest.
    pub fn take_oldest_idle(&mut self, importer: u64) -> Option<Range> {
        loop {
            let (&entry, &slot) = self
                .queue
                .range((importer, 0)..=(importer, u64::MAX))
                .next()?;
            let mapping = self.all.get_mut(slot)?;
            if mapping.users == 0 && mapping.queued_at == Some(mapping.last_used) {
                return self.take(slot);
            }
            self.queue.remove(&entry);
            mapping.queued_at = (mapping.users == 0).then_some(mapping.last_used);
            self.queue
                .extend(mapping.queued_at.map(|time| ((importer, time), slot)));
        }
    }

    /// Removes an unused mapping of an allocation that the producer has since replaced with `origin`.
    pub fn take_replaced_by(&mut self, importer: u64, origin: &Origin) -> Option<Range> {
        let is_stale = |it: &Mapping<O>| {
            (it.importer, it.origin.process, it.origin.base)
                == (importer, origin.process, origin.base)
                && it.origin.serial < origin.serial
                && it.users == 0
        };
        let &stale = self
            .by_origin
            .find(hash(&self.hasher, importer, origin), |&slot| {
                self.all.get(slot).is_some_and(is_stale)
            })?;
        self.take(stale)
    }

    /// Removes every mapping of `importer`, in use or not.
    pub fn take_all(&mut self, importer: u64) -> Vec<Range> {
        let own = self.all.iter().filter(|(_, it)| it.importer == importer);
        let slots: Vec<Slot> = own.map(|(slot, _)| slot).collect();
        slots.into_iter().filter_map(|it| self.take(it)).collect()
    }

    fn take(&mut self, slot: Slot) -> Option<Range> {
        let mapping = self.all.try_remove(slot)?;
        if let Some(time) = mapping.queued_at {
            self.queue.remove(&(mapping.importer, time));
        }
        if let Ok(index) = self
            .by_address
            .binary_search(&(Reverse(mapping.address), slot))
        {
            self.by_address.remove(index);
        }
        let entry = self
            .by_origin
            .find_entry(mapping.hash(&self.hasher), |&other| other == slot);
        entry.ok()?.remove();
        Some(mapping.range())
    }
}

impl<O> Mapping<O> {
    fn hash(&self, hasher: &DefaultHashBuilder) -> u64 {
        hash(hasher, self.importer, &self.origin)
    }

    #[inline]
    fn range(&self) -> Range {
        Range {
            address: self.address,
            size: self.origin.size,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::End::{ByAddress, BySlot};
    use super::*;

    #[test]
    fn an_address_that_two_importers_have_belongs_to_one_that_uses_it() {
        let mut books = Mappings::new();
        let at = |address| Address::new(address).unwrap();
        let mut insert = |importer, address, end| {
            let origin = Origin {
                size: 100,
                ..Origin::default()
            };
            let template = Template::new(origin, &[]).unwrap();
            books.insert(importer, importer, origin, template, at(address), end)
        };
        let [_, second, third, _] = [
            (1, 300, ByAddress),
            (2, 200, BySlot),
            (3, 200, ByAddress),
            (4, 100, ByAddress),
        ]
        .map(|it| insert(it.0, it.1, it.2));
        let owner = |books: &Mappings<u64>, address| books.in_use_at(at(address)).map(|it| *it.2);
        let owners = [99, 199, 299, 300, 400].map(|address| owner(&books, address));
        assert_eq!(owners, [None, Some(4), Some(2), Some(1), None]);
        assert_eq!(books.closable_at(at(200)), Some(third));
        books.release(second, BySlot);
        assert_eq!(owner(&books, 200), Some(3));
        books.release(third, ByAddress);
        assert_eq!(owner(&books, 200), None);
        assert_eq!((books.take_all(2).len(), books.by_address.len()), (1, 3));
    }
}
