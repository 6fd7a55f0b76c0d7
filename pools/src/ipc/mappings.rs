//! The books of what this process has opened. They call no provider.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use usmpool_providers::{Address, Result};

use super::handle::{Origin, Parsed, Template};
use crate::Range;

/// An allocation as one importer has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub importer: u64,
    pub origin: Origin,
}

impl Key {
    fn range(&self, address: Address) -> Range {
        Range {
            address,
            size: self.origin.size,
        }
    }

    /// Every key of `importer`.
    fn all_of(importer: u64) -> RangeInclusive<Self> {
        let with = |word| Self {
            importer,
            origin: Origin {
                process: word,
                base: word,
                serial: word,
                size: word,
            },
        };
        with(0)..=with(u64::MAX)
    }
}

#[derive(Debug)]
struct Mapping<O> {
    owner: O,
    address: Address,
    users: u64,
    template: Template,
    last_used: u64,
    /// Its time in `queue`, if it is there.
    queued_at: Option<u64>,
}

/// Every importer's mappings, each with its owner `O`. `by_address` has one entry a mapping.
#[derive(Debug)]
pub(super) struct Mappings<O> {
    by_key: BTreeMap<Key, Mapping<O>>,
    /// A driver may give two importers the same address.
    by_address: BTreeMap<Address, Vec<Key>>,
    /// Every mapping without users, by importer and a time no later than its last use. Entries are
    /// brought up to date only when they reach the front, which keeps opening and closing quick.
    queue: BTreeMap<(u64, u64), Key>,
    clock: u64,
}

impl<O> Mappings<O> {
    pub const fn new() -> Self {
        Self {
            by_key: BTreeMap::new(),
            by_address: BTreeMap::new(),
            queue: BTreeMap::new(),
            clock: 0,
        }
    }

    /// Adds a mapping with one user.
    pub fn insert(&mut self, key: Key, address: Address, template: Template, owner: O) {
        self.by_key.insert(
            key,
            Mapping {
                owner,
                address,
                users: 1,
                template,
                last_used: 0,
                queued_at: None,
            },
        );
        self.by_address.entry(address).or_default().push(key);
    }

    /// Adds a user to the mapping that `handle` names, if there is one.
    pub fn acquire(&mut self, key: Key, handle: &Parsed<'_>) -> Result<Option<Address>> {
        let Some(mapping) = self.by_key.get_mut(&key) else {
            return Ok(None);
        };
        handle.verify_against(&mapping.template)?;
        mapping.users += 1;
        Ok(Some(mapping.address))
    }

    /// Takes a user from a mapping, if it has one.
    pub fn release(&mut self, key: Key) -> Option<&O> {
        let mapping = self
            .by_key
            .get_mut(&key)
            .filter(|mapping| mapping.users > 0)?;
        self.clock += 1;
        mapping.users -= 1;
        mapping.last_used = self.clock;
        if mapping.queued_at.is_none() {
            mapping.queued_at = Some(self.clock);
            self.queue.insert((key.importer, self.clock), key);
        }
        Some(&mapping.owner)
    }

    /// The mapping in use that holds `address`.
    pub fn in_use_at(&self, address: Address) -> Option<(Key, Range, &O)> {
        let (&start, keys) = self.by_address.range(..=address).next_back()?;
        keys.iter()
            .filter(|key| address.get() - start.get() < key.origin.size)
            .find_map(|key| {
                let mapping = self.by_key.get(key).filter(|mapping| mapping.users > 0)?;
                Some((*key, key.range(start), &mapping.owner))
            })
    }

    /// Removes the mapping that `importer` has left unused for longest.
    pub fn take_oldest_idle(&mut self, importer: u64) -> Option<Range> {
        loop {
            let (&place, &key) = self
                .queue
                .range((importer, 0)..=(importer, u64::MAX))
                .next()?;
            let mapping = self.by_key.get_mut(&key)?;
            if mapping.users == 0 && mapping.queued_at == Some(mapping.last_used) {
                return self.take(key);
            }
            self.queue.remove(&place);
            mapping.queued_at = (mapping.users == 0).then_some(mapping.last_used);
            self.queue
                .extend(mapping.queued_at.map(|time| ((importer, time), key)));
        }
    }

    /// Removes an unused mapping of an allocation that the producer has since replaced with `key`'s.
    pub fn take_replaced_by(&mut self, key: Key) -> Option<Range> {
        let first = Key {
            origin: Origin {
                serial: 0,
                size: 0,
                ..key.origin
            },
            ..key
        };
        let (&stale, _) = self
            .by_key
            .range(first..key)
            .find(|(_, mapping)| mapping.users == 0)?;
        self.take(stale)
    }

    /// Removes any mapping of `importer`, in use or not.
    pub fn take_any(&mut self, importer: u64) -> Option<Range> {
        let (&key, _) = self.by_key.range(Key::all_of(importer)).next()?;
        self.take(key)
    }

    fn take(&mut self, key: Key) -> Option<Range> {
        let Mapping {
            address, queued_at, ..
        } = self.by_key.remove(&key)?;
        if let Some(time) = queued_at {
            self.queue.remove(&(key.importer, time));
        }
        let keys = self.by_address.get_mut(&address)?;
        keys.retain(|other| *other != key);
        if keys.is_empty() {
            self.by_address.remove(&address);
        }
        Some(key.range(address))
    }
}
