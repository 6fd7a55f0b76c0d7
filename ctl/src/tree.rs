//! Calls by whole path, over every live object and mounted section.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::error::nearest;
use crate::node::set_together;
use crate::schema::{ObjectPath, Target, mounts, object_sections, unknown};
use crate::{
    ANY, Entry, Error, Node, Object, Result, Value, load_environment, normal_name, objects,
};

/// Reads a path. Its selector must match exactly one object that has the tail.
pub fn get(path: &str) -> Result<Value> {
    let mut values = get_all(path)?;
    match values.pop() {
        Some((_, value)) if values.is_empty() => Ok(value),
        last => Err(Error::Ambiguous {
            path: path.to_owned(),
            count: values.len() + 1,
            example: last.map(|(path, _)| path).unwrap_or_default(),
        }),
    }
}

/// Reads a path of every object that matches. Each value comes with a path to that object alone.
pub fn get_all(path: &str) -> Result<Vec<(String, Value)>> {
    let found = Found::at(path)?;
    let read = |(prefix, node): &(String, Arc<dyn Node>)| {
        let value = node
            .get(found.tail)
            .map_err(|error| error.under(&found.prefix))?;
        Ok((format!("{prefix}.{}", found.tail), value))
    };
    found.nodes.iter().map(read).collect()
}

/// Sets a path of every live object that matches: of all of them or, on an error, of none.
pub fn set(path: &str, value: &str) -> Result<()> {
    let found = Found::at(path)?;
    let changes: Vec<_> = found
        .nodes
        .iter()
        .map(|(_, node)| (&**node, found.tail, value))
        .collect();
    set_together(&changes).map_err(|(_, error)| error.under(&found.prefix))
}

/// Runs an action of every live object that matches, up to the first error. Sizes and counts in the
/// results are added up.
pub fn run(path: &str, argument: Option<&str>) -> Result<Value> {
    let found = Found::at(path)?;
    found
        .nodes
        .iter()
        .try_fold(Value::None, |total, (_, node)| {
            let result = node
                .run(found.tail, argument)
                .map_err(|error| error.under(&found.prefix))?;
            Ok(match (total, result) {
                (Value::Size(total), Value::Size(more)) => Value::Size(total.saturating_add(more)),
                (Value::Count(total), Value::Count(more)) => {
                    Value::Count(total.saturating_add(more))
                }
                (_, result) => result,
            })
        })
}

/// Describes every path of every live object and mounted section.
pub fn list() -> Vec<Entry> {
    let mut entries = Vec::new();
    visit(|prefix, node, _| {
        entries.extend(node.list().into_iter().map(|entry| entry.under(prefix)))
    });
    entries
}

/// The nodes that a path leads to, each with a prefix that picks it alone.
struct Found<'a> {
    prefix: String,
    tail: &'a str,
    nodes: Vec<(String, Arc<dyn Node>)>,
}

impl<'a> Found<'a> {
    fn at(path: &'a str) -> Result<Self> {
        load_environment()?;
        match Target::of(path.trim())? {
            Target::Objects(path) => Self::among_objects(path),
            Target::Mounted {
                section,
                knobs,
                tail,
            } => Ok(Self {
                prefix: section.to_owned(),
                tail,
                nodes: vec![(section.to_owned(), Arc::new(knobs))],
            }),
            Target::Elsewhere => Err(unknown(path)),
        }
    }

    fn among_objects(path: ObjectPath<'a>) -> Result<Self> {
        let matching = objects(path.section, path.selector).into_iter();
        let (having, lacking): (Vec<_>, Vec<_>) =
            matching.partition(|object| object.node.has(path.tail));
        if having.is_empty() {
            return Err(nothing_at(path, &lacking));
        }
        let by_id = |object: Object| (format!("{}.#{}", path.section, object.id), object.node);
        Ok(Self {
            prefix: path.prefix(),
            tail: path.tail,
            nodes: having.into_iter().map(by_id).collect(),
        })
    }
}

fn nothing_at(path: ObjectPath<'_>, selected: &[Object]) -> Error {
    let one_of_each_kind: BTreeMap<_, _> = selected
        .iter()
        .map(|object| (&object.kind, &object.node))
        .collect();
    if !selected.is_empty() {
        return path.unknown_tail(
            one_of_each_kind
                .values()
                .flat_map(|node| node.list())
                .collect(),
        );
    }
    let declared = path.declared();
    if !declared.is_empty() && declared.iter().all(|entry| entry.path != path.tail) {
        return path.unknown_tail(declared);
    }
    let ObjectPath {
        section,
        selector,
        tail,
    } = path;
    let live = labelled(section)
        .into_iter()
        .flat_map(|(label, object)| [label, object.kind.to_string()]);
    Error::NoObject {
        section: section.to_owned(),
        path: format!("{section}.{selector}.{tail}"),
        nearest: nearest(selector, live).map(|selector| format!("{section}.{selector}.{tail}")),
    }
}

/// Each live object of a section with a selector that picks it alone: its name if that does, or its id.
fn labelled(section: &str) -> Vec<(String, Object)> {
    let objects = objects(section, ANY);
    let mut matches = HashMap::<String, usize>::new();
    for object in &objects {
        let (kind, name) = (normal_name(&object.kind), normal_name(&object.name));
        *matches.entry(kind.clone()).or_default() += usize::from(kind != name);
        *matches.entry(name).or_default() += 1;
    }
    let label = |object: &Object| {
        let name = &*object.name;
        let plain = !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_alphanumeric() || "-_:".contains(c));
        if plain && matches.get(&normal_name(name)) == Some(&1) {
            name.to_owned()
        } else {
            format!("#{}", object.id)
        }
    };
    objects
        .into_iter()
        .map(|object| (label(&object), object))
        .collect()
}

fn visit(mut each: impl FnMut(&str, &dyn Node, Option<&Object>)) {
    // Listing cannot fail; a mistake in the variable is reported by creations and by calls by path.
    let _ = load_environment();
    for section in object_sections() {
        for (label, object) in labelled(section) {
            each(&format!("{section}.{label}"), &*object.node, Some(&object));
        }
    }
    for (section, knobs) in mounts() {
        each(section, &knobs, None);
    }
}

/// Readable values at one moment, nested by path component. It serialises as nested maps, in which a
/// value that also has paths below it stands under the key `value`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tree {
    value: Option<Value>,
    children: BTreeMap<String, Tree>,
}

impl Tree {
    /// The values of every live object, with its `id`, `kind` and `name`, and of every mounted section.
    pub fn snapshot() -> Self {
        let mut tree = Self::default();
        visit(|prefix, node, object| {
            let branch = tree.branch(prefix);
            *branch = Self::of(node);
            if let Some(Object { kind, name, id, .. }) = object {
                branch.branch("id").value = Some(Value::Count(*id));
                branch.branch("kind").value = Some(Value::Text(kind.to_string()));
                branch.branch("name").value = Some(Value::Text(name.to_string()));
            }
        });
        tree
    }

    /// The values of one node.
    pub fn of(node: &dyn Node) -> Self {
        let mut tree = Self::default();
        for entry in node.list() {
            if let Ok(value) = node.get(&entry.path) {
                tree.branch(&entry.path).value = Some(value);
            }
        }
        tree
    }

    /// The value at a path below this tree.
    pub fn get(&self, path: &str) -> Option<&Value> {
        path.split('.')
            .try_fold(self, |tree, name| tree.children.get(name))?
            .value
            .as_ref()
    }

    fn branch(&mut self, path: &str) -> &mut Self {
        path.split('.').fold(self, |tree, name| {
            tree.children.entry(name.to_owned()).or_default()
        })
    }
}

impl serde::Serialize for Tree {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        if let Some(value) = self.value.as_ref().filter(|_| self.children.is_empty()) {
            return value.serialize(serializer);
        }
        let mut map = serializer.serialize_map(Some(
            self.children.len() + usize::from(self.value.is_some()),
        ))?;
        if let Some(value) = &self.value {
            map.serialize_entry("value", value)?;
        }
        for (name, child) in &self.children {
            map.serialize_entry(name, child)?;
        }
        map.end()
    }
}
