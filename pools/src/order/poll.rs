//! Learning how far the device has come, and freeing what it has finished with.

use std::sync::Arc;

use usmpool_providers::{
    Address, Error, ErrorKind, EventHandle, Result, StreamHandle, catch_panic,
};

use super::book::{Held, Wait, stream_key};
use super::stash::Stashed;
use super::timeline::Checkpoint;
use crate::arena::Store;
use crate::detours::{CAPTURING, ORDERED};
use crate::front::Front;
use crate::heap::{CLEAN, Label, Mark};
use crate::lock::Patience;
use crate::map::PARKED;

/// A quick look at limbo covers this many of the oldest blocks.
const GLANCE: usize = 8;
/// The sequence number of every block that is kept back.
const KEPT: u64 = 1;
/// A stream whose events nobody has needed is asked about them once it has this many.
pub(super) const CHECKPOINTS: usize = 64;

/// An event that can't be asked has not completed, as far as we know.
fn has_completed(event: &EventHandle) -> bool {
    catch_panic("an event", || event.is_complete()).unwrap_or(false)
}

impl Front {
    /// Whether there is anything to ask the driver about, and whether it may be asked.
    pub(super) fn may_poll(&self) -> bool {
        self.backing.detours.any(ORDERED) && !self.backing.detours.any(CAPTURING)
    }

    /// Records an event behind a stream's frees so far, if they lack one and the stream allows it.
    /// `passed` is the stream that the current call was given.
    pub(super) fn record(&self, label: Label, passed: Option<&StreamHandle>) -> Result<()> {
        let mut book = self.book.lock();
        // The capture may have begun since the caller looked.
        if self.backing.detours.any(CAPTURING) && book.capture_of(label).is_some() {
            return Ok(());
        }
        let timeline = book.timeline(label);
        let allowed = |stream: &&StreamHandle| {
            timeline.records_anywhere || passed.map(stream_key) == Some(stream_key(stream))
        };
        let Some(stream) = timeline
            .stream
            .as_ref()
            .filter(allowed)
            .filter(|_| timeline.recorded < timeline.last_free)
            .cloned()
        else {
            return Ok(());
        };
        let (sequence, freed) = (timeline.last_free, timeline.freed);

        timeline.pins += 1;
        timeline.recorders += 1;
        drop(book);
        let event = catch_panic("a stream", || stream.record());
        let mut book = self.book.lock();
        let timeline = book.timeline(label);
        timeline.pins -= 1;
        timeline.recorders -= 1;
        timeline.record_failed = event.is_err();
        timeline.add_checkpoint(Checkpoint {
            sequence,
            event: event?,
            freed,
        });
        let crowded = timeline.checkpoints.len().is_multiple_of(CHECKPOINTS);
        drop(book);
        if crowded && self.may_poll() {
            self.query(label);
        }
        Ok(())
    }

    /// After a failure the memory stays pending, and the next need for it tries again.
    pub(super) fn record_or_warn(&self, label: Label, passed: Option<&StreamHandle>) {
        if let Err(error) = self.record(label, passed) {
            log::warn!(
                "pool {:?} could not record an event: {error}",
                self.backing.name()
            );
        }
    }

    /// Another thread may be recording on a stream that its owner is about to destroy or capture.
    pub(super) fn wait_for_recorders(&self, label: Label) {
        let mut patience = Patience::default();
        while self.book.visit().timeline(label).recorders != 0 {
            patience.wait();
        }
    }

    /// Asks a stream's events, the oldest first, how far it has come.
    pub(super) fn query(&self, label: Label) {
        loop {
            let oldest = self
                .book
                .lock()
                .timeline(label)
                .checkpoints
                .front()
                .cloned();
            let Some(passed) = oldest.filter(|checkpoint| has_completed(&checkpoint.event)) else {
                return;
            };
            self.pass(label, &passed);
        }
    }

    fn pass(&self, label: Label, passed: &Checkpoint) {
        let mut book = self.book.lock();
        let spent = book.timeline(label).pass(passed);
        if let Some(heap) = &self.heap {
            heap.complete(Mark {
                label,
                sequence: passed.sequence,
            });
        }
        drop(book);
        drop(spent);
    }

    /// Learns how far every stream has come.
    pub(super) fn refresh(&self, passed: Option<&StreamHandle>) {
        if !self.may_poll() {
            return;
        }
        let labels = self.book.lock().labels();
        for label in labels {
            self.record_or_warn(label, passed);
            self.query(label);
        }
    }

    /// Frees all that the device has finished with, and lets any stream use it.
    pub fn poll(&self, ordered: bool) {
        self.refresh(None);
        self.collect(ordered);
        self.clean(CLEAN);
    }

    /// The same, but finished memory stays with its stream unless nobody else has the stream any more.
    pub fn poll_in_passing(&self, ordered: bool) {
        self.refresh(None);
        self.collect(ordered);
        let abandoned = |stream: &StreamHandle| Arc::strong_count(stream) == 1;
        if self.may_poll()
            && self
                .book
                .lock()
                .timelines
                .iter()
                .any(|it| it.stream.as_ref().is_some_and(abandoned))
        {
            self.clean(CLEAN);
        }
    }

    /// Whether giving a parked block back may wait for the device. A pool with no heap may pass it to the driver.
    pub(super) fn returning_waits(&self) -> bool {
        self.heap.is_none() && self.backing.provider().info().free_synchronizes
    }

    /// Frees the parked blocks that are known to be finished with.
    pub(super) fn collect(&self, ordered: bool) {
        self.collect_among(usize::MAX, ordered);
    }

    /// The same, but of limbo only the oldest `count`.
    pub(super) fn collect_among(&self, count: usize, ordered: bool) {
        if !self.may_poll() {
            return;
        }
        let (mut finished, mut book) = (Vec::new(), self.book.lock());
        for timeline in &mut book.timelines {
            timeline
                .stash
                .take_complete(timeline.completed, &mut finished);
        }
        let through = if ordered { KEPT - 1 } else { KEPT };
        book.kept.take_complete(through, &mut finished);
        drop(book);
        finished
            .into_iter()
            .for_each(|(address, size)| self.return_block(address, size, CLEAN, ordered));
        self.sift_limbo(count, ordered);
    }

    /// Takes a quick look at the oldest blocks in limbo.
    pub fn poll_limbo(&self, ordered: bool) {
        self.sift_limbo(GLANCE, ordered);
    }

    pub(super) fn sift_limbo(&self, count: usize, ordered: bool) {
        if !self.may_poll() {
            return;
        }
        let book = self.book.lock();
        if book.limbo.is_empty() {
            return;
        }
        let oldest: Vec<Wait> = book
            .limbo
            .iter()
            .take(count)
            .flat_map(|block| block.waits.clone())
            .collect();
        drop(book);
        let (mut asked, mut done) = (Vec::new(), hashbrown::HashSet::new());
        for wait in &oldest {
            match wait {
                Wait::Mark(mark) if !asked.contains(&mark.label) => {
                    asked.push(mark.label);
                    self.query(mark.label);
                }
                Wait::Event(event) if has_completed(event) => {
                    done.insert(Arc::as_ptr(event).addr());
                }
                _ => {}
            }
        }
        let mut book = self.book.lock();
        let (thorough, count) = (count >= book.limbo.len(), count.min(book.limbo.len()));
        let examined: Vec<Held> = book.limbo.drain(..count).collect();
        let is_over = |wait: &Wait| match wait {
            Wait::Mark(mark) => book.is_complete(*mark),
            Wait::Event(event) => done.contains(&Arc::as_ptr(event).addr()),
        };
        let (finished, waiting): (Vec<Held>, Vec<Held>) = examined
            .into_iter()
            .partition(|block| block.waits.iter().all(is_over));
        waiting
            .into_iter()
            .rev()
            .for_each(|block| book.limbo.push_front(block));
        if thorough || 2 * book.limbo.len() < book.limbo_tolerated {
            book.limbo_tolerated = 2 * book.limbo.len();
        }
        drop(book);
        finished
            .into_iter()
            .for_each(|block| self.return_block(block.address, block.size, block.home, ordered));
    }

    fn return_block(&self, address: Address, size: u64, home: Label, ordered: bool) {
        if ordered && self.returning_waits() {
            let sequence = KEPT;
            return self
                .book
                .lock()
                .kept
                .push(None, size, Stashed { address, sequence });
        }
        let to_home = |heap: &&Arc<Store>| {
            heap.free_marked(
                address,
                PARKED,
                Mark {
                    label: home,
                    sequence: 0,
                },
            )
            .is_some()
        };
        if self.heap.as_ref().filter(to_home).is_some() {
            return;
        }
        // SAFETY: every stream and event that the block waited for has finished.
        let freed = unsafe { self.pool.free_parked(address) };
        if freed.is_err_and(|error| error.kind() != ErrorKind::InvalidPointer) {
            // The provider refused it. That has been counted, and the next poll tries again.
            self.book.lock().limbo.push_back(Held {
                address,
                size,
                waits: Vec::new(),
                home: CLEAN,
            });
        }
    }

    /// Lets any stream use finished memory, except that of `own`, and forgets the streams with nothing pending.
    pub(super) fn clean(&self, own: Label) {
        if !self.backing.detours.any(ORDERED) {
            return;
        }
        let mut book = self.book.lock();
        if let Some(heap) = &self.heap {
            heap.clean(own);
        }
        let idle: Vec<Label> = book
            .labels()
            .filter(|&label| label != own && book.timeline(label).is_idle())
            .collect();
        let dismissed: Vec<_> = idle.into_iter().map(|label| book.dismiss(label)).collect();
        drop(book);
        drop(dismissed);
    }

    /// The events behind `waits` that have not been seen to complete.
    pub(super) fn events_for(
        &self,
        waits: &[Wait],
        passed: Option<&StreamHandle>,
    ) -> Result<Vec<EventHandle>> {
        let mut events = Vec::new();
        for wait in waits {
            match wait {
                Wait::Event(event) => events.push(event.clone()),
                Wait::Mark(mark) => {
                    if self.book.lock().timeline(mark.label).recorded < mark.sequence {
                        self.record(mark.label, passed)?;
                    }
                    let mut book = self.book.lock();
                    if !book.is_complete(*mark) {
                        let missing = || {
                            Error::new(
                                ErrorKind::Driver,
                                "a stream has no event behind its last free",
                            )
                        };
                        events.push(
                            book.timeline(mark.label)
                                .event_after(mark.sequence)
                                .ok_or_else(missing)?,
                        );
                    }
                }
            }
        }
        Ok(events)
    }

    /// Blocks the host until the device has finished with everything freed so far.
    pub fn wait_for_pending(&self) -> Result<()> {
        if !self.may_poll() {
            return Ok(());
        }
        let mut book = self.book.lock();
        let marks: Vec<Mark> = book
            .labels()
            .map(|label| Mark {
                label,
                sequence: book.timeline(label).last_awaitable(),
            })
            .collect();
        let in_limbo = book
            .limbo
            .iter()
            .flat_map(|block| &block.waits)
            .filter(|wait| matches!(wait, Wait::Event(_)));
        let waits: Vec<Wait> = marks
            .into_iter()
            .map(Wait::Mark)
            .chain(in_limbo.cloned())
            .collect();
        drop(book);
        let mut outcome = Ok(());
        for wait in &waits {
            let events = self.events_for(std::slice::from_ref(wait), None);
            outcome = outcome.and(events.and_then(|events| {
                events
                    .iter()
                    .try_for_each(|event| catch_panic("an event", || event.wait()))
            }));
        }
        self.poll(false);
        outcome
    }
}
