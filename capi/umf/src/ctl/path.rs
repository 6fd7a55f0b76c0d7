//! A cursor over a ctl path, whose `{}` components take the call's variadic arguments.

use super::Query;
use super::query::number;
use crate::ffi::Text;
use crate::status::{Outcome, Required, Status};

pub(super) const WILDCARD: &str = "{}";

pub struct Path<'a> {
    rest: &'a str,
    query: &'a Query,
}

impl<'a> Path<'a> {
    pub fn new(path: &'a str, query: &'a Query) -> Self {
        Self {
            rest: path.trim_matches('.'),
            query,
        }
    }

    /// What has not been read, with its wildcards.
    pub fn rest(&self) -> &'a str {
        self.rest
    }

    fn take_if(&mut self, wanted: impl FnOnce(&str) -> bool) -> Option<&'a str> {
        let (first, rest) = self.rest.split_once('.').unwrap_or((self.rest, ""));
        (!first.is_empty() && wanted(first)).then(|| {
            self.rest = rest.trim_start_matches('.');
            first
        })
    }

    /// Reads `name` if it comes next.
    pub fn skip(&mut self, name: &str) -> bool {
        self.take_if(|first| first == name).is_some()
    }

    pub fn name(&mut self) -> Outcome<String> {
        match self.take_if(|_| true).ok_or(Status::INVALID_CTL_PATH)? {
            // SAFETY: a wildcard in the place of a name is a string.
            WILDCARD => Ok(unsafe { Text::from_pointer(self.query.next_pointer()?) }
                .utf8()?
                .to_owned()),
            name => Ok(name.to_owned()),
        }
    }

    /// Reads an index if one comes next.
    pub fn index(&mut self) -> Outcome<Option<usize>> {
        let index = match self.skip(WILDCARD) {
            true => Some(self.query.next_index()?),
            false => self
                .take_if(|first| number(first).is_some())
                .and_then(number),
        };
        Ok(index.map(|index| index as usize))
    }

    /// # Safety
    ///
    /// A wildcard at this place is null or the handle of a `T`.
    pub unsafe fn handle<T>(&mut self) -> Outcome<&'a T> {
        if !self.skip(WILDCARD) {
            return Err(Status::INVALID_CTL_PATH);
        }
        // SAFETY: the caller's promise.
        unsafe { self.query.next_pointer()?.cast::<T>().as_ref() }.required()
    }

    /// The remaining names, joined by dots.
    pub fn finish(mut self) -> Outcome<String> {
        let mut names = vec![self.name()?];
        while !self.rest.is_empty() {
            names.push(self.name()?);
        }
        Ok(names.join("."))
    }
}
