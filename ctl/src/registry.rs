//! The live objects of the process.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::value::same_word;
use crate::{ANY, Node};

pub(crate) struct Record {
    kind: Arc<str>,
    name: Arc<str>,
    node: Weak<dyn Node>,
}

type Records = BTreeMap<(&'static str, u64), Record>;

/// No node runs, and none is dropped, while this is locked.
static RECORDS: Mutex<Records> = Mutex::new(BTreeMap::new());

pub(crate) fn records() -> MutexGuard<'static, Records> {
    RECORDS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An id that no other object of this process has had. Ids rise from 1.
pub fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Makes `node` reachable at `SECTION.NAME`, `SECTION.KIND` and `SECTION.#ID` until the result is
/// dropped. The id must be unique within its section. `node` may come from `Arc::new_cyclic`.
pub fn register(
    section: &'static str,
    kind: &str,
    name: &str,
    id: u64,
    node: Weak<dyn Node>,
) -> Registration {
    let record = Record {
        kind: kind.into(),
        name: name.into(),
        node,
    };
    records().insert((section, id), record);
    Registration { section, id }
}

/// An object's place in the tree, given up on drop.
#[derive(Debug)]
#[must_use = "dropping it unregisters the object"]
pub struct Registration {
    section: &'static str,
    id: u64,
}

impl Drop for Registration {
    fn drop(&mut self) {
        records().remove(&(self.section, self.id));
    }
}

/// A live object, kept alive by this value.
#[derive(Clone)]
pub struct Object {
    /// Its kind, such as `arena`.
    pub kind: Arc<str>,
    /// The name that its creator gave it. Several objects may share one.
    pub name: Arc<str>,
    /// Its id.
    pub id: u64,
    /// Its paths.
    pub node: Arc<dyn Node>,
}

impl std::fmt::Debug for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?} #{}", self.kind, self.name, self.id)
    }
}

/// The live objects of a section that `selector` (a name, a kind, `*` or `#ID`) matches, by id.
pub fn objects(section: &str, selector: &str) -> Vec<Object> {
    let Some(section) = crate::schema::object_sections()
        .into_iter()
        .find(|known| *known == section)
    else {
        return Vec::new();
    };
    let id = selected_id(selector);
    let ids = (section, id.unwrap_or(0))..=(section, id.unwrap_or(u64::MAX));
    records()
        .range(ids)
        .filter(|(_, record)| id.is_some() || selects(selector, &record.kind, &record.name))
        .filter_map(|(&(_, id), record)| {
            let node = record.node.upgrade()?;
            Some(Object {
                kind: record.kind.clone(),
                name: record.name.clone(),
                id,
                node,
            })
        })
        .collect()
}

pub(crate) fn selected_id(selector: &str) -> Option<u64> {
    selector.strip_prefix('#')?.parse().ok()
}

pub(crate) fn selects(selector: &str, kind: &str, name: &str) -> bool {
    selector == ANY || same_word(selector, kind) || same_word(selector, name)
}
