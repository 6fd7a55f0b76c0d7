//! Lists that keep nothing alive.

use std::sync::{Arc, Mutex, Weak};

use crate::unwind::lock;

/// Objects that others own. Each is on the list for as long as it lives.
pub(crate) struct WeakList<T>(Mutex<Vec<Weak<T>>>);

impl<T> WeakList<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn add(&self, member: &Arc<T>) {
        push(&mut lock(&self.0), member);
    }

    /// The first that is `wanted`, or else a new one. Both closures run under the list's lock.
    pub fn find_or_add<E>(
        &self,
        wanted: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<Arc<T>, E>,
    ) -> Result<Arc<T>, E> {
        let mut members = lock(&self.0);
        let found = (members.iter().filter_map(Weak::upgrade)).find(|member| wanted(member));
        found.map_or_else(|| make().inspect(|new| push(&mut members, new)), Ok)
    }

    /// The members, each kept alive only while it is visited, and with no lock held.
    pub fn iter(&self) -> impl Iterator<Item = Arc<T>> + use<T> {
        let members = lock(&self.0).clone();
        members.into_iter().filter_map(|weak| weak.upgrade())
    }
}

fn push<T>(members: &mut Vec<Weak<T>>, member: &Arc<T>) {
    members.retain(|member| member.strong_count() > 0);
    members.push(Arc::downgrade(member));
}
