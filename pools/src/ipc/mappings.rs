//! The books of what this process has opened. They call no provider.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use usmpool_providers::Address;

use super::handle::Origin;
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
    /// When it last lost its last user.
    idle_since: u64,
}

/// Every importer's mappings, each with its owner `O`. `by_address` has one entry a mapping.
#[derive(Debug)]
pub(super) struct Mappings<O> {
    by_key: BTreeMap<Key, Mapping<O>>,
    /// A driver may give two importers the same address.
    by_address: BTreeMap<Address, Vec<Key>>,
    /// Exactly the mappings without users, by importer and `idle_since`.
    idle: BTreeMap<(u64, u64), Key>,
    clock: u64,
}

impl<O> Mappings<O> {
    pub const fn new() -> Self {
        Self {
            by_key: BTreeMap::new(),
            by_address: BTreeMap::new(),
            idle: BTreeMap::new(),
            clock: 0,
        }
    }

    /// Adds a mapping with one user.
    pub fn insert(&mut self, key: Key, address: Address, owner: O) {
        self.by_key.insert(
            key,
            Mapping {
                owner,
                address,
                users: 1,
                idle_since: 0,
            },
        );
        self.by_address.entry(address).or_default().push(key);
    }

    /// Adds a user to a mapping, if there is one.
    pub fn acquire(&mut self, key: Key) -> Option<Address> {
        let mapping = self.by_key.get_mut(&key)?;
        if mapping.users == 0 {
            self.idle.remove(&(key.importer, mapping.idle_since));
        }
        mapping.users += 1;
        Some(mapping.address)
    }

    /// Takes a user from a mapping, if it has one.
    pub fn release(&mut self, key: Key) -> Option<&O> {
        let mapping = self
            .by_key
            .get_mut(&key)
            .filter(|mapping| mapping.users > 0)?;
        mapping.users -= 1;
        if mapping.users == 0 {
            self.clock += 1;
            mapping.idle_since = self.clock;
            self.idle.insert((key.importer, self.clock), key);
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
        let (_, &key) = self
            .idle
            .range((importer, 0)..=(importer, u64::MAX))
            .next()?;
        self.take(key)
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
            address,
            idle_since,
            ..
        } = self.by_key.remove(&key)?;
        self.idle.remove(&(key.importer, idle_since));
        let keys = self.by_address.get_mut(&address)?;
        keys.retain(|other| *other != key);
        if keys.is_empty() {
            self.by_address.remove(&address);
        }
        Some(key.range(address))
    }
}
