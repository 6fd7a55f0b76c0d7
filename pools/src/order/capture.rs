//! Capture scopes: a graph's blocks stay at their addresses for as long as the graph may run.

use usmpool_providers::{Address, Result, StreamHandle};

use super::book::{Book, Held};
use crate::PoolHandle;
use crate::detours::{CAPTURING, ORDERED, WATCHED};
use crate::front::Front;
use crate::heap::{CLEAN, Label};
use crate::recovery::Need;

/// Who may take a block that the capture has freed.
#[derive(Clone, Copy, PartialEq)]
enum Reuse {
    /// Only the stream that freed it, whose order the graph keeps.
    Stream(Label),
    /// Nobody until the capture is opened again: graphs that share memory run one after another.
    Later,
    Anyone,
    /// It was allocated outside the capture, and the graph may only read it.
    Never,
}

pub(super) struct Spare {
    pub block: Held,
    reuse: Reuse,
}

#[derive(Default)]
pub(super) struct CaptureState {
    /// The streams being captured, each of them pinned. Empty while the capture is closed.
    streams: Vec<Label>,
    pub spare: Vec<Spare>,
}

impl Book {
    /// The open capture that a stream is part of.
    pub(super) fn capture_of(&self, label: Label) -> Option<u64> {
        self.captures
            .iter()
            .find(|(_, capture)| capture.streams.contains(&label))
            .map(|(&id, _)| id)
    }

    /// Keeps a freed block if a graph may use it, or gives it back. `alone` says that it waits for
    /// nothing but its home stream.
    pub(super) fn keep_for_capture(
        &mut self,
        block: Held,
        owner: Option<u64>,
        alone: bool,
    ) -> Option<Held> {
        let in_order = block.home != CLEAN && self.timeline(block.home).immediate;
        let Some(capture) = owner
            .or(self.capture_of(block.home))
            .and_then(|id| self.captures.get_mut(&id))
        else {
            return Some(block);
        };
        let reuse = match owner {
            None => Reuse::Never,
            _ if capture.streams.is_empty() => Reuse::Anyone,
            _ if alone && in_order && capture.streams.contains(&block.home) => {
                Reuse::Stream(block.home)
            }
            _ => Reuse::Later,
        };
        capture.spare.push(Spare { block, reuse });
        None
    }

    fn take_spare(&mut self, id: u64, label: Label, size: u64, align: u64) -> Option<Held> {
        let spare = &mut self.captures.get_mut(&id)?.spare;
        let fits = |spare: &Spare| {
            [Reuse::Anyone, Reuse::Stream(label)].contains(&spare.reuse)
                && (size..=size.saturating_mul(2)).contains(&spare.block.size)
                && spare.block.address.is_aligned(align)
        };
        let (place, _) = spare
            .iter()
            .enumerate()
            .filter(|(_, spare)| fits(spare))
            .min_by_key(|(_, spare)| spare.block.size)?;
        Some(spare.swap_remove(place).block)
    }
}

impl Front {
    pub(super) fn allocate_captured(
        &self,
        size: u64,
        align: u64,
        id: u64,
        label: Label,
    ) -> Result<Address> {
        let block_size = self.pool.block_size(size, align);
        let spare = self.book.lock().take_spare(id, label, block_size, align);
        let address = match spare {
            Some(block) => self.pool.unpark(block.address).map(|()| block.address)?,
            None => self.attempt(size, align, Need::Usual).or_else(|error| {
                self.recover(size, error, |need| self.attempt(size, align, need))
            })?,
        };
        let mut book = self.book.lock();
        book.watched.entry(address).or_default().capture = Some(id);
        self.backing.detours.set(WATCHED, true);
        Ok(address)
    }
}

/// The memory of one graph, or of several that never run at the same time.
///
/// A block allocated on a captured stream is given to nothing outside the capture, freed or not, until
/// this is dropped. Drop it once the graph has finished running for the last time. While any capture of
/// a pool is open, the pool asks the driver for nothing but new memory.
#[derive(Debug)]
pub struct Capture {
    pool: PoolHandle,
    id: u64,
}

impl Capture {
    pub(crate) fn new(pool: PoolHandle) -> Self {
        let (front, id) = (pool.front(), usmpool_ctl::next_id());
        // It is the last chance to learn what is free.
        front.poll(true);
        front.backing.detours.set(ORDERED, true);
        front
            .book
            .lock()
            .captures
            .insert(id, CaptureState::default());
        Self { pool, id }
    }

    /// Opens the capture for `stream`. Call it before the driver's capture begins, and for each stream
    /// that joins before its first use with the pool. It calls no driver.
    pub fn begin(&self, stream: &StreamHandle) -> Result<()> {
        let front = self.pool.front();
        front.backing.detours.set(CAPTURING, true);
        let (mut book, label) = front
            .open_book(stream)
            .inspect_err(|_| self.update(&front.book.lock()))?;
        if book.capture_of(label).is_none()
            && let Some(capture) = book.captures.get_mut(&self.id)
        {
            capture.streams.push(label);
            book.timeline(label).pins += 1;
        }
        self.update(&book);
        Ok(())
    }

    /// Closes the capture, after the driver's has ended and on the thread that owns its streams. It can be
    /// opened again for another graph.
    pub fn end(&self) {
        let front = self.pool.front();
        let mut book = front.book.lock();
        let Some(capture) = book.captures.get_mut(&self.id) else {
            return;
        };
        for spare in capture
            .spare
            .iter_mut()
            .filter(|spare| spare.reuse != Reuse::Never)
        {
            spare.reuse = Reuse::Anyone;
        }
        let mut last_chance = Vec::new();
        for label in std::mem::take(&mut capture.streams) {
            let timeline = book.timeline(label);
            timeline.pins -= 1;
            if !timeline.records_anywhere {
                last_chance.push((label, timeline.stream.clone()));
            }
        }
        self.update(&book);
        drop(book);
        for (label, stream) in last_chance {
            front.record_or_warn(label, stream.as_ref());
        }
    }

    fn update(&self, book: &Book) {
        let open = book
            .captures
            .values()
            .any(|capture| !capture.streams.is_empty());
        self.pool.front().backing.detours.set(CAPTURING, open);
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.end();
        let front = self.pool.front();
        let mut book = front.book.lock();
        let Some(capture) = book.captures.remove(&self.id) else {
            return;
        };
        book.limbo
            .extend(capture.spare.into_iter().map(|spare| spare.block));
        book.watched.retain(|_, watch| {
            watch.capture = watch.capture.filter(|&id| id != self.id);
            watch.capture.is_some() || !watch.users.is_empty()
        });
        front.backing.detours.set(WATCHED, !book.watched.is_empty());
        drop(book);
        front.poll(true);
    }
}
