//! Free extents that a stream may still be using.

use super::{Bins, Extent, Heap, Id, NONE};
use crate::map::FREE;

/// A stream, in its pool's numbering.
pub(crate) type Label = u16;
pub(crate) const CLEAN: Label = 0;

/// Memory is pending until its stream has passed the free with this sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub label: Label,
    pub sequence: u64,
}

impl Mark {
    pub const CLEAN: Self = Self {
        label: CLEAN,
        sequence: 0,
    };
}

impl Extent {
    #[inline(always)]
    pub fn mark(&self) -> Mark {
        Mark {
            label: self.label,
            sequence: self.sequence,
        }
    }

    #[inline(always)]
    pub(super) fn set_mark(&mut self, mark: Mark) {
        (self.label, self.sequence) = (mark.label, mark.sequence);
    }
}

impl Heap {
    #[cold]
    pub fn add_label(&mut self, label: Label) {
        let count = self.bins.len().max(usize::from(label) + 1);
        self.bins.resize(count, Bins::EMPTY);
        self.completed.resize(count, 0);
    }

    pub fn labels(&self) -> std::ops::Range<Label> {
        0..self.bins.len() as Label
    }

    #[inline(always)]
    pub(super) fn may_merge(&self, id: Id, neighbour: Id) -> bool {
        let (label, other) = (self.extent(id).label, self.extent(neighbour));
        other.state == FREE
            && (other.label == label || (!self.keeps_clean && other.label.min(label) == CLEAN))
    }

    pub fn is_complete(&self, mark: Mark) -> bool {
        mark.label == CLEAN || mark.sequence <= self.completed[usize::from(mark.label)]
    }

    /// Notes that a stream has passed `mark`. Its extents keep their label, and so stay with the stream,
    /// until [`Self::clean`].
    pub fn complete(&mut self, mark: Mark) {
        if let Some(completed) = self.completed.get_mut(usize::from(mark.label)) {
            *completed = mark.sequence.max(*completed);
        }
    }

    /// Takes the label off every complete extent but those of `except`.
    pub fn clean(&mut self, except: Label) {
        for label in self
            .labels()
            .filter(|&label| label != CLEAN && label != except)
        {
            let labelled = self.bins[usize::from(label)].from(&self.extents, 0);
            let complete: Vec<Id> = labelled
                .filter(|&id| self.is_complete(self.extent(id).mark()))
                .collect();
            // Merging with a pending neighbour would undo the cleaning.
            let keeps_clean = std::mem::replace(&mut self.keeps_clean, true);
            for id in complete {
                self.unbin(id);
                self.extents[id as usize].set_mark(Mark::CLEAN);
                self.coalesce(id);
            }
            self.keeps_clean = keeps_clean;
        }
    }

    /// Bytes in the extents of `label` that are not known to be complete.
    pub fn pending_bytes(&self, label: Label) -> u64 {
        let labelled = self
            .bins
            .get(usize::from(label))
            .into_iter()
            .flat_map(|bins| bins.from(&self.extents, 0));
        labelled
            .map(|id| self.extent(id))
            .filter(|it| !self.is_complete(it.mark()))
            .map(|it| it.size)
            .sum()
    }

    /// The length of the run of free extents from `id` that `usable` takes, as far as `enough`.
    pub fn run_length(&self, mut id: Id, enough: u64, usable: impl Fn(Mark) -> bool) -> u64 {
        let mut length = 0;
        while length < enough
            && id != NONE
            && self.extent(id).state == FREE
            && usable(self.extent(id).mark())
        {
            length += self.extent(id).size;
            id = self.extent(id).after;
        }
        length
    }

    /// Each place, as extent and address, where a block would fit in a run of free extents that `usable`
    /// takes, with the length of the extents that it would touch.
    pub fn places(
        &self,
        size: u64,
        align: u64,
        usable: impl Fn(Mark) -> bool,
    ) -> impl Iterator<Item = (Id, u64, u64)> {
        // With one label, a run is one extent.
        let shortest = if self.bins.len() > 1 { 0 } else { size };
        self.free_extents(shortest).filter_map(move |id| {
            let extent = self.extent(id);
            let start = extent.aligned_start(align);
            let padding = start
                .checked_sub(extent.start)
                .filter(|&padding| padding < extent.size)?;
            let length = self.run_length(id, padding + size, &usable);
            (length >= padding + size).then_some((id, start, length))
        })
    }
}
