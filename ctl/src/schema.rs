//! What paths exist in this program, whether or not any object does.

use crate::node::unknown_among;
use crate::value::same_word;
use crate::{Access, Entry, Error, Knobs, Node, Result, normal_name};

/// The section of pools.
pub const POOL: &str = "pool";
/// The section of providers.
pub const PROVIDER: &str = "provider";
/// The selector that matches every object, and the [`Kind`] whose paths every object has.
pub const ANY: &str = "*";

/// One `USMPOOL_CONF` serves every library and command in a process tree, so a program that does not
/// link one of these sections leaves its settings to those that do.
const SHARED_SECTIONS: [&str; 5] = [POOL, PROVIDER, "pool_set", "trace", "umf"];

/// A kind's name must be this long before a selector one letter away is taken for a typo.
const MIN_MISSPELT_KIND: usize = 5;

/// The paths that objects of one kind have, besides those of the kind [`ANY`].
///
/// ```
/// # use usmpool_ctl::*;
/// # static KNOBS: std::sync::LazyLock<Table<u64>> = std::sync::LazyLock::new(Table::new);
/// declare!(Kind::new(POOL, "ring", || KNOBS.list()));
/// ```
#[derive(Debug)]
pub struct Kind {
    section: &'static str,
    name: &'static str,
    entries: fn() -> Vec<Entry>,
}

impl Kind {
    /// A declaration for [`declare!`](crate::declare). Several may add to the same kind.
    pub const fn new(
        section: &'static str,
        name: &'static str,
        entries: fn() -> Vec<Entry>,
    ) -> Self {
        Self {
            section,
            name,
            entries,
        }
    }
}

/// A section that is a single node, with paths `SECTION.TAIL`. Config strings set it at once.
///
/// ```
/// # use usmpool_ctl::*;
/// # static KNOBS: std::sync::LazyLock<Table<()>> = std::sync::LazyLock::new(Table::new);
/// declare!(Mount::new("log", || KNOBS.on(&())));
/// ```
#[derive(Debug)]
pub struct Mount {
    section: &'static str,
    knobs: fn() -> Knobs<'static>,
}

impl Mount {
    /// A declaration for [`declare!`](crate::declare). The node's setters must create no registered
    /// object, since they may run while the first one waits for `USMPOOL_CONF`.
    pub const fn new(section: &'static str, knobs: fn() -> Knobs<'static>) -> Self {
        Self { section, knobs }
    }
}

inventory::collect!(Kind);
inventory::collect!(Mount);

/// The declared kinds of a section, sorted.
pub fn kinds(section: &str) -> Vec<&'static str> {
    sorted(
        declarations(section)
            .map(|kind| kind.name)
            .filter(|name| *name != ANY),
    )
}

/// Every path of every kind and mount: `pool.*.limit`, `pool.arena.decay`, `trace.file`.
pub fn schema() -> Vec<Entry> {
    let mut entries = Vec::new();
    for section in object_sections() {
        for name in std::iter::once(ANY).chain(kinds(section)) {
            let mut own: Vec<_> = declarations(section)
                .filter(|kind| kind.name == name)
                .map(|kind| (kind.entries)())
                .collect();
            // Link order is arbitrary.
            own.sort_by_key(|table| table.first().map(|entry| entry.path.clone()));
            entries.extend(
                own.into_iter()
                    .flatten()
                    .map(|entry| entry.under(&format!("{section}.{name}"))),
            );
        }
    }
    for (section, knobs) in mounts() {
        entries.extend(knobs.list().into_iter().map(|entry| entry.under(section)));
    }
    entries
}

pub(crate) fn object_sections() -> Vec<&'static str> {
    sorted(
        inventory::iter::<Kind>()
            .map(|kind| kind.section)
            .chain([POOL, PROVIDER]),
    )
}

pub(crate) fn mounts() -> Vec<(&'static str, Knobs<'static>)> {
    let sections = sorted(inventory::iter::<Mount>().map(|mount| mount.section));
    sections
        .into_iter()
        .filter_map(|section| Some((section, mounted(section)?)))
        .collect()
}

fn mounted(section: &str) -> Option<Knobs<'static>> {
    let parts = inventory::iter::<Mount>().filter(|mount| mount.section == section);
    parts.map(|mount| (mount.knobs)()).reduce(Knobs::and)
}

fn declarations(section: &str) -> impl Iterator<Item = &'static Kind> {
    inventory::iter::<Kind>().filter(move |kind| kind.section == section)
}

fn sorted(names: impl Iterator<Item = &'static str>) -> Vec<&'static str> {
    names
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect()
}

/// A path into the objects of a section.
#[derive(Clone, Copy)]
pub(crate) struct ObjectPath<'a> {
    pub(crate) section: &'a str,
    pub(crate) selector: &'a str,
    pub(crate) tail: &'a str,
}

/// Where a whole path leads.
pub(crate) enum Target<'a> {
    Objects(ObjectPath<'a>),
    Mounted {
        section: &'a str,
        knobs: Knobs<'static>,
        tail: &'a str,
    },
    /// A shared section that this program does not link.
    Elsewhere,
}

impl<'a> Target<'a> {
    pub(crate) fn of(path: &'a str) -> Result<Self> {
        let (section, rest) = path.split_once('.').ok_or_else(|| unknown(path))?;
        if let Some(knobs) = mounted(section) {
            return Ok(Self::Mounted {
                section,
                knobs,
                tail: rest,
            });
        }
        if [POOL, PROVIDER].contains(&section) || declarations(section).next().is_some() {
            let parts = rest
                .split_once('.')
                .filter(|(selector, _)| !selector.is_empty());
            let (selector, tail) = parts.ok_or_else(|| unknown(path))?;
            return Ok(Self::Objects(ObjectPath {
                section,
                selector,
                tail,
            }));
        }
        if SHARED_SECTIONS.contains(&section) {
            Ok(Self::Elsewhere)
        } else {
            Err(unknown(path))
        }
    }
}

/// The error for a path that leads nowhere.
pub(crate) fn unknown(path: &str) -> Error {
    // A path for every object is offered for the kind that the user seems to have meant, too.
    let selector = path
        .split('.')
        .nth(1)
        .filter(|_| path.split('.').count() > 2)
        .unwrap_or(ANY);
    let declared = schema().into_iter().map(|entry| entry.path);
    let candidates = declared.flat_map(|known| [known.replacen(ANY, selector, 1), known]);
    Error::unknown_path(path, candidates.filter(|candidate| candidate != path))
}

impl ObjectPath<'_> {
    pub(crate) fn prefix(&self) -> String {
        format!("{}.{}", self.section, self.selector)
    }

    /// The declared paths of all kinds that the selector could match.
    pub(crate) fn declared(&self) -> Vec<Entry> {
        let is_selected = |kind: &Kind| same_word(kind.name, self.selector);
        let one_kind = self.selector != ANY && declarations(self.section).any(is_selected);
        declarations(self.section)
            .filter(|kind| !one_kind || kind.name == ANY || is_selected(kind))
            .flat_map(|kind| (kind.entries)())
            .collect()
    }

    /// Checks that some object could take this setting when it is created.
    pub(crate) fn check_default(&self, value: &str) -> Result<()> {
        let entries = self.declared();
        if entries.is_empty() {
            return Ok(());
        }
        let verdicts: Vec<_> = (entries.iter().filter(|entry| entry.path == self.tail))
            .map(|entry| match entry.access {
                Access::Write | Access::Create => entry.parse(value).map(drop),
                Access::Read | Access::Run => Err(entry.wrong_verb()),
            })
            .collect();
        match verdicts.into_iter().reduce(Result::or) {
            Some(verdict) => verdict.map_err(|error| error.under(&self.prefix()))?,
            None => return Err(self.unknown_tail(entries)),
        }
        match self.misspelt_kind() {
            Some(kind) => Err(Error::UnknownPath {
                path: format!("{}.{}", self.prefix(), self.tail),
                nearest: Some(format!("{}.{kind}.{}", self.section, self.tail)),
            }),
            None => Ok(()),
        }
    }

    /// The error for a tail that is not among `entries`. It may be that the selector was left out.
    pub(crate) fn unknown_tail(&self, entries: Vec<Entry>) -> Error {
        let long_tail = format!("{}.{}", self.selector, self.tail);
        if entries.iter().any(|entry| entry.path == long_tail) {
            let nearest = Some(format!("{}.{ANY}.{long_tail}", self.section));
            return Error::UnknownPath {
                path: format!("{}.{long_tail}", self.section),
                nearest,
            };
        }
        unknown_among(self.tail, entries).under(&self.prefix())
    }

    /// Any word could be the name of a later object, but `arnea` is not. `arena2` may well be.
    fn misspelt_kind(&self) -> Option<&'static str> {
        let selector = normal_name(self.selector);
        let kinds = kinds(self.section);
        let is_variant = |kind: &&str| {
            let rest = selector.strip_prefix(&normal_name(kind));
            rest.is_some_and(|rest| !rest.starts_with(|c: char| c.is_alphabetic()))
        };
        if kinds.iter().any(is_variant) {
            return None;
        }
        kinds.into_iter().find(|kind| {
            kind.len() >= MIN_MISSPELT_KIND
                && selector.len().abs_diff(kind.len()) <= 1
                && strsim::osa_distance(&selector, &normal_name(kind)) == 1
        })
    }
}
