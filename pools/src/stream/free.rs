//! Frees that the device has yet to reach.

#![forbid(unsafe_code)]

use usmpool_providers::{Address, EventHandle, Result, StreamHandle};

use super::cache::Parked;
use super::claims::BlockClaims;
use super::deferred::{DeferredFree, Ticket, Wait};
use super::state::StreamState;
use super::timeline::Timeline;
use super::{HostWait, StreamOrder, stream_key};
use crate::base::flags::{BACKLOG, CAPTURING, CLAIMS, ORDERED, SMALL_CLAIMS};
use crate::base::{BlockState, StreamId};
use crate::pagemap::SLABS;

/// Whether a call may reach a provider, a stream or an event. If not, it declines what needs one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DriverCalls {
    Allowed,
    Forbidden,
}

impl StreamOrder {
    /// Frees a block once the work given to `stream` so far has finished. Says `false` if it declined.
    #[inline]
    pub fn free_on(
        &self,
        address: Address,
        stream: &StreamHandle,
        calls: DriverCalls,
    ) -> Result<bool> {
        let (lanes, slab) = (&self.backing.lanes, SLABS.likely(address));
        if let Some(slab) = slab.filter(|_| !self.backing.flags.any(CAPTURING | SMALL_CLAIMS))
            && lanes
                .park_fast(&mut lanes.enter(), slab, address, stream_key(stream))
                .is_some()
        {
            return Ok(true);
        }
        // Declared before the lock is taken, so that its events are dropped after that is released.
        let mut _covered = None;
        let (mut state, id) = match calls {
            DriverCalls::Allowed => self.open(stream)?,
            DriverCalls::Forbidden => {
                let mut state = self.state.lock();
                let is_quiet = |it: &Timeline| it.records_lazily() && !it.cache.is_overfull();
                match state
                    .id_of(stream)
                    .filter(|&id| is_quiet(state.timeline(id)))
                {
                    Some(id) => (state, id),
                    None => return Ok(false),
                }
            }
        };
        let mut is_covered = true;
        if self.backing.flags.any(CAPTURING | CLAIMS) {
            is_covered = !self.backing.is_capturing()
                && (state.claims.get(address)).is_none_or(|claims| state.covers_claims(id, claims));
        }
        if is_covered && let Some(heap) = &self.heap {
            let is_due =
                state.timeline(id).is_due_an_event() && slab.is_none() && heap.moves_chunks();
            if is_due && calls == DriverCalls::Forbidden {
                return Ok(false);
            }
            if let Some(size) = heap.free_pending(address, BlockState::LIVE, state.next_point(id)) {
                if self.backing.flags.any(CLAIMS) {
                    _covered = state.claims.remove(address, &self.backing);
                }
                state.note_heap_free(id, size);
                let needs_event = is_due || !state.timeline(id).records_lazily();
                drop(state);
                self.backing.note_freed(size);
                if needs_event {
                    self.record_or_warn(id, Some(stream));
                }
                return Ok(true);
            }
        }
        drop(state);
        // From the stream's cache, a block of overflow would be reused long after the device had room again.
        let may_cache = self.heap.is_some() || !self.backing.is_in_host_region(address);
        if is_covered && may_cache && self.reusing_stream(address).is_none_or(|other| other == id) {
            self.park(address, stream, id, calls)?;
        } else if calls == DriverCalls::Allowed {
            self.defer(address, Some(stream), None)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Parks a live block that waits for `stream` alone in that stream's cache.
    #[inline(never)]
    fn park(
        &self,
        address: Address,
        stream: &StreamHandle,
        id: StreamId,
        calls: DriverCalls,
    ) -> Result<()> {
        let size = self.pool.park(address)?;
        let parked = self.open(stream).and_then(|(mut state, id)| {
            let sequence = state.next_point(id).sequence;
            state
                .timeline(id)
                .cache
                .push(size, Parked { address, sequence })?;
            // Only now, since a failed free records no event behind its point.
            state.mark(id);
            Ok((state, id))
        });
        let (mut state, id) = parked.inspect_err(|_| self.undo_park(address, id))?;
        let covered = state.claims.remove(address, &self.backing);
        let records_lazily = state.timeline(id).records_lazily();
        if records_lazily && !self.backing.is_capturing() {
            // With no host memory for this, later frees come here too.
            let _ = self.prepare_lane(&mut state, stream, id, size);
        }
        let is_overfull = state.timeline(id).cache.is_overfull();
        drop(state);
        drop(covered);
        if calls == DriverCalls::Forbidden {
            return Ok(());
        }
        if !records_lazily {
            self.record_or_warn(id, Some(stream));
        }
        if is_overfull {
            self.refresh(None);
            self.collect(HostWait::Avoided);
            self.backing.flags.raise(BACKLOG);
        }
        Ok(())
    }

    /// Makes a block live again. Parking it made a small one forget that it was reused on `id`.
    #[cold]
    fn undo_park(&self, address: Address, id: StreamId) {
        let _ = self.pool.unpark(address);
        self.note_reused_small(address, id);
    }

    /// Frees a block once `event` has completed.
    pub fn free_after(&self, address: Address, event: EventHandle) -> Result<()> {
        self.defer(address, None, Some(event))
    }

    /// Takes over a plain free, if streams or a capture have a claim on the block.
    pub fn free_if_claimed(&self, address: Address) -> Option<Result<()>> {
        let flags = &self.backing.flags;
        let is_claimed = flags.any(CAPTURING)
            || flags.any(CLAIMS) && self.state.lock().claims.get(address).is_some()
            || flags.any(ORDERED) && self.reusing_stream(address).is_some();
        is_claimed.then(|| self.defer(address, None, None))
    }

    /// Parks a live block until `stream`, `event` and every claim on it are done with it.
    #[inline(never)]
    pub(super) fn defer(
        &self,
        address: Address,
        stream: Option<&StreamHandle>,
        event: Option<EventHandle>,
    ) -> Result<()> {
        self.backing.flags.raise(ORDERED);
        let reused_on = self.reusing_stream(address);
        let pinned = stream.map(|stream| self.pin(0, 0, stream)).transpose()?;
        let home = pinned.as_ref().map_or(StreamId::NONE, |pinned| pinned.id);
        let mut waits = self.state.lock().make_room_to_defer(address, home)?;
        let size = self.pool.park(address)?;
        waits.extend(event.map(Wait::Event));

        let mut state = self.state.lock();
        let mut claims = state
            .claims
            .remove(address, &self.backing)
            .unwrap_or_default();
        // A graph's own earlier work needs no wait: the block stays with the capture.
        let reused_on = reused_on.filter(|&id| !state.is_captured_memory(id));
        state.list_waits(&mut waits, home, reused_on, &mut claims);
        let block = DeferredFree {
            address,
            size,
            waits,
            home,
        };
        let ticket = state.deferred.next_ticket();
        if let Some(block) = self.keep_for_capture(&mut state, block, claims.capture) {
            state.deferred.push(block);
        }
        drop(state);
        self.record_behind(ticket, stream.map(|stream| (stream, home)));
        // Someone who only frees must not make the queue grow without end.
        self.glance_at_deferred(HostWait::Avoided);
        Ok(())
    }

    /// Records the events that a new deferred free needs, now: later ones would wait for more work.
    fn record_behind(&self, ticket: Ticket, home: Option<(&StreamHandle, StreamId)>) {
        let passed = home.map(|home| home.0);
        // Where only its owner may record there is no later chance, also if a capture has kept the block.
        let id = home.map(|home| home.1);
        if let Some(id) = id.filter(|&id| !self.state.lock().timeline(id).records_anywhere) {
            self.record_or_warn(id, passed);
        }
        // No other stream is called during a capture.
        if self.backing.is_capturing() {
            return;
        }
        let wait = |index| {
            let mut state = self.state.lock();
            let block = state.deferred.get_mut(ticket)?;
            block.waits.get(index).map(Wait::point)
        };
        for point in (0..).map_while(wait).flatten() {
            self.record_or_warn(point.stream, passed);
        }
    }
}

impl StreamState {
    /// Takes all the host memory that deferring a block needs, and returns the list for its waits.
    fn make_room_to_defer(&mut self, address: Address, home: StreamId) -> Result<Vec<Wait>> {
        let claims = self.claims.get(address);
        let mut waits = Vec::new();
        // The stream, the event, and the stream that the block was reused on.
        waits.try_reserve_exact(3 + claims.map_or(0, |it| it.users.len() + it.inherited.len()))?;
        let capture = self.keeper_of(home, claims.and_then(|it| it.capture));
        if let Some(capture) = capture.and_then(|id| self.captures.get_mut(&id)) {
            capture.reserve()?;
        }
        // One place stays spare, so that parked blocks can be collected when the host has no memory.
        self.deferred.reserve(2)?;
        Ok(waits)
    }

    /// Adds the waits of a block that is freed now on `home`, which may be no stream.
    fn list_waits(
        &mut self,
        waits: &mut Vec<Wait>,
        home: StreamId,
        reused_on: Option<StreamId>,
        claims: &mut BlockClaims,
    ) {
        if home != StreamId::NONE {
            waits.push(Wait::Point(self.mark(home)));
        }
        if !self.is_heir(home, claims) {
            waits.extend(claims.inherited.extract_if(.., |wait| !wait.is_on(home)));
        }
        for &user in &claims.users {
            if self.identity(user.id) == Some(user) {
                self.timeline(user.id).uses -= 1;
                if user.id != home {
                    waits.push(Wait::Point(self.mark_if_recordable(user.id)));
                }
            }
        }
        if let Some(other) = reused_on.filter(|&other| other != home) {
            waits.push(Wait::Point(self.mark_if_recordable(other)));
        }
    }
}
