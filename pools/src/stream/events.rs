//! Learning how far the device has come: recording events, asking them, and waiting for them.

#![forbid(unsafe_code)]

use usmpool_providers::{Error, ErrorKind, EventHandle, Result, StreamHandle, catch_panic};

use super::deferred::Wait;
use super::timeline::{Checkpoint, Timeline};
use super::{HostWait, StreamOrder, stream_key};
use crate::base::{FreePoint, StreamId};
use crate::sync::Backoff;

/// A stream whose events nobody has needed is asked about them each time it has this many more.
const UNASKED_EVENTS: usize = 64;

/// An event that can't be asked has not completed, as far as we know.
pub(super) fn has_completed(event: &EventHandle) -> bool {
    catch_panic("an event", || event.is_complete()).unwrap_or(false)
}

pub(super) fn wait_on_host(event: &EventHandle) -> Result<()> {
    catch_panic("an event", || event.wait())
}

impl StreamOrder {
    /// Records an event behind a stream's frees so far, if they lack one and the stream allows it.
    /// `passed` is the stream that the current call was given.
    pub(super) fn record(&self, id: StreamId, passed: Option<&StreamHandle>) -> Result<()> {
        let mut state = self.state.lock();
        // The capture may have begun since the caller looked.
        let is_captured = self.backing.is_capturing() && state.capture_of(id).is_some();
        let timeline = state.timeline(id);
        let is_needed = timeline.recorded < timeline.last_free && !is_captured;
        let is_allowed = |stream: &&StreamHandle| {
            timeline.records_anywhere || passed.map(stream_key) == Some(stream_key(stream))
        };
        let Some(stream) = timeline
            .stream
            .as_ref()
            .filter(|it| is_needed && is_allowed(it))
        else {
            return Ok(());
        };
        let room = timeline
            .checkpoints
            .try_reserve(timeline.recorders as usize + 1);
        room.inspect_err(|_| timeline.record_failed = true)?;
        let (stream, sequence, freed) = (stream.clone(), timeline.last_free, timeline.freed);
        timeline.pins += 1;
        timeline.recorders += 1;
        drop(state);

        let event = catch_panic("a stream", || stream.record());
        drop(stream);
        let mut state = self.state.lock();
        let timeline = state.timeline(id);
        timeline.pins -= 1;
        timeline.recorders -= 1;
        timeline.record_failed = event.is_err();
        timeline.add_checkpoint(Checkpoint {
            sequence,
            event: event?,
            freed,
        });
        let has_many = timeline.checkpoints.len().is_multiple_of(UNASKED_EVENTS);
        drop(state);
        if has_many && self.may_poll() {
            self.query(id);
        }
        Ok(())
    }

    /// After a failure the memory stays pending, and the next need for it tries again.
    pub(super) fn record_or_warn(&self, id: StreamId, passed: Option<&StreamHandle>) {
        if let Err(error) = self.record(id, passed) {
            log::warn!(
                "pool {:?} could not record an event: {error}",
                self.backing.name()
            );
        }
    }

    /// Another thread may be recording on a stream that its owner is about to destroy or capture.
    pub(super) fn wait_for_recorders(&self, id: StreamId) {
        let mut backoff = Backoff::default();
        while self.state.visit().timeline(id).recorders != 0 {
            backoff.wait();
        }
    }

    /// Asks a stream's events, the oldest first, how far it has come.
    pub(super) fn query(&self, id: StreamId) {
        loop {
            let oldest = self.state.lock().timeline(id).checkpoints.front().cloned();
            match oldest.filter(|checkpoint| has_completed(&checkpoint.event)) {
                Some(passed) => self.pass(id, &passed),
                None => return,
            }
        }
    }

    pub(super) fn pass(&self, stream: StreamId, passed: &Checkpoint) {
        let mut state = self.state.lock();
        let spent = state.timeline(stream).pass(passed);
        if let Some(heap) = &self.heap {
            heap.complete(FreePoint {
                stream,
                sequence: passed.sequence,
            });
        }
        drop(state);
        drop(spent);
    }

    /// Learns how far every stream has come. Linear in the streams.
    pub(super) fn refresh(&self, passed: Option<&StreamHandle>) {
        if self.may_poll() {
            let ids = self.state.lock().ids();
            for id in ids {
                self.record_or_warn(id, passed);
                self.query(id);
            }
            // With no host memory for this, they stay as they are.
            let _ = self.dissolve_dropped_captures();
        }
    }

    /// The event behind a wait, unless the wait is known to be over.
    pub(super) fn event_for(
        &self,
        wait: &Wait,
        passed: Option<&StreamHandle>,
    ) -> Result<Option<EventHandle>> {
        let point = match wait {
            Wait::Event(event) => return Ok(Some(event.clone())),
            Wait::Point(point) => *point,
        };
        if self.state.lock().timeline(point.stream).recorded < point.sequence {
            self.record(point.stream, passed)?;
        }
        let mut state = self.state.lock();
        if state.is_complete(point) {
            return Ok(None);
        }
        let missing = || {
            Error::new(
                ErrorKind::Driver,
                "a stream has no event behind its last free",
            )
        };
        let event = state.timeline(point.stream).event_after(point.sequence);
        event.ok_or_else(missing).map(Some)
    }

    /// Blocks the host until the device has passed a point. During a capture it does nothing.
    pub fn wait_for_point(&self, point: FreePoint, passed: Option<&StreamHandle>) -> Result<()> {
        if !self.may_poll() {
            return Ok(());
        }
        let event = self.event_for(&Wait::Point(point), passed)?;
        event
            .iter()
            .try_for_each(wait_on_host)
            .map(|()| self.query(point.stream))
    }

    /// Blocks the host until the device has finished with everything freed so far.
    pub fn wait_for_pending(&self) -> Result<()> {
        self.wait_through(Timeline::last_finished_call)
    }

    /// The same, but a free whose event could not be recorded stays pending, and is no error.
    pub fn wait_for_awaitable(&self) -> Result<()> {
        self.wait_through(Timeline::last_awaitable)
    }

    fn wait_through(&self, last_of: fn(&Timeline) -> u64) -> Result<()> {
        if !self.may_poll() {
            return Ok(());
        }
        let mut state = self.state.lock();
        let mut outcome = self.empty_lanes(&mut state, None);
        let ids = state.ids();
        drop(state);
        for stream in ids {
            let sequence = last_of(self.state.lock().timeline(stream));
            outcome = outcome.and(self.wait_for_point(FreePoint { stream, sequence }, None));
        }
        outcome = outcome.and(self.dissolve_dropped_captures());
        let (mut next, end) = (0, self.state.lock().deferred.next_ticket());
        while let Some(ticket) = self.next_deferred(next..end) {
            outcome =
                outcome.and(self.end_events(ticket, |event| wait_on_host(event).map(|()| true)));
            next = ticket + 1;
        }
        self.poll(HostWait::Allowed);
        outcome
    }
}
