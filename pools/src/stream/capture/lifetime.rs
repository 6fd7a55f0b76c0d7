//! Opening, closing and dropping a capture.

use usmpool_providers::{Result, StreamHandle};

use super::{CaptureId, CaptureState};
use crate::base::flags::{CAPTURING, ORDERED};
use crate::base::{StreamId, no_host_memory};
use crate::stream::deferred::{DeferredFree, Wait};
use crate::stream::state::{StreamState, is_complete};
use crate::stream::{HostWait, StreamOrder};

impl StreamState {
    /// Linear in the capture's busy blocks.
    fn make_finished_ready(&mut self, id: CaptureId) {
        let Self {
            captures,
            timelines,
            ..
        } = self;
        let Some(capture) = captures.get_mut(&id) else {
            return;
        };
        for place in (0..capture.busy.len()).rev() {
            let is_over = |wait: &Wait| wait.point().is_some_and(|it| is_complete(timelines, it));
            if capture.busy[place].waits.iter().all(is_over) {
                let block = DeferredFree {
                    home: StreamId::NONE,
                    ..capture.busy.swap_remove(place)
                };
                let unready = capture.make_ready(block);
                capture.busy.extend(unready);
            }
        }
    }

    fn may_dissolve(&self, capture: &CaptureState) -> bool {
        capture.is_dropped && capture.earlier_work.iter().all(|&it| self.is_complete(it))
    }

    /// Gives each of a capture's inputs back to the capture that allocated it, if that still exists.
    fn return_inputs(&mut self, id: CaptureId) -> Result<()> {
        let count = self.captures.get(&id).map_or(0, |it| it.inputs.len());
        for place in (0..count).rev() {
            let Some(owner) = self.captures[&id].inputs[place].1 else {
                continue;
            };
            if let [Some(reader), Some(owner)] = self.captures.get_disjoint_mut([&id, &owner]) {
                owner.busy.try_reserve(1)?;
                let (block, _) = reader.inputs.swap_remove(place);
                (reader.count, reader.bytes) = (reader.count - 1, reader.bytes - block.size);
                (owner.count, owner.bytes) = (owner.count + 1, owner.bytes + block.size);
                owner.busy.push(block);
            }
        }
        Ok(())
    }
}

impl StreamOrder {
    pub fn new_capture(&self) -> CaptureId {
        // It is the last chance to learn what is free.
        self.poll(HostWait::Avoided);
        self.backing.flags.raise(ORDERED);
        self.heap.iter().for_each(|heap| heap.keep_clean());
        CaptureId(usmpool_ctl::next_id())
    }

    /// Opens a capture for `stream`. It calls no driver.
    pub fn begin_capture(&self, capture: CaptureId, stream: &StreamHandle) -> Result<()> {
        self.backing.flags.raise(CAPTURING);
        let joined = self
            .open(stream)
            .and_then(|(mut state, id)| self.add_stream(&mut state, capture, id).map(|()| id));
        self.update_capturing(&self.state.lock());
        // Another thread's event must not end up inside the graph.
        joined.map(|id| self.wait_for_recorders(id))
    }

    fn add_stream(&self, state: &mut StreamState, id: CaptureId, stream: StreamId) -> Result<()> {
        if state.capture_of(stream).is_some() {
            return Ok(());
        }
        self.empty_lanes(state, Some(stream))?;
        state.captures.try_reserve(1).map_err(no_host_memory)?;
        let capture = state.captures.entry(id).or_default();
        capture.streams.try_reserve(1)?;
        capture.memories.try_reserve(1)?;
        capture.earlier_work.try_reserve(1)?;
        let has_graph = capture.has_graph;
        let needs_memory = capture.memories.len() == capture.streams.len();
        let memory = needs_memory
            .then(|| state.vacant_id(self.heap.as_deref()))
            .transpose()?;
        for pinned in memory.into_iter().chain([stream]) {
            state.timeline(pinned).pins += 1;
            state.timeline(pinned).is_captured_memory = pinned != stream;
        }
        let earlier_work = has_graph.then(|| state.mark(stream));
        let capture = state.captures.entry(id).or_default();
        capture.earlier_work.retain(|point| point.stream != stream);
        capture.earlier_work.extend(earlier_work);
        capture.memories.extend(memory);
        capture.streams.push(stream);
        if capture.streams.len() == 1 {
            state.make_finished_ready(id);
        }
        Ok(())
    }

    /// Closes a capture, on the thread that owns its streams. Linear in the blocks that it keeps.
    pub fn end_capture(&self, id: CaptureId) {
        let mut state = self.state.lock();
        self.make_shared_ready(&mut state, id, StreamId::NONE, usize::MAX);
        let Some(capture) = state.captures.get_mut(&id) else {
            return;
        };
        capture
            .ready
            .values_mut()
            .flatten()
            .for_each(|block| block.home = StreamId::NONE);
        let streams = std::mem::take(&mut capture.streams);
        capture.has_graph = true;
        self.update_capturing(&state);
        drop(state);
        for id in streams {
            // Only its owner may record on such a stream, so this is the last chance.
            let stream = Some(&*self.state.lock().timeline(id))
                .filter(|it| !it.records_anywhere)
                .and_then(|it| it.stream.clone());
            if let Some(stream) = stream {
                self.record_or_warn(id, Some(&stream));
            }
            self.state.lock().timeline(id).pins -= 1;
        }
    }

    fn update_capturing(&self, state: &StreamState) {
        let is_open = |capture: &CaptureState| !capture.streams.is_empty();
        self.backing
            .flags
            .set(CAPTURING, state.captures.values().any(is_open));
    }

    /// Gives a closed capture's memory back to the pool.
    pub fn drop_capture(&self, id: CaptureId) {
        let mut state = self.state.lock();
        let Some(capture) = state.captures.get_mut(&id) else {
            return;
        };
        capture.is_dropped = true;
        state.claims.forget_capture(id, &self.backing);
        drop(state);
        // After a failure, each later look at the streams tries again.
        let _ = self.dissolve_dropped_captures();
        self.poll(HostWait::Avoided);
    }

    /// Makes their blocks deferred frees, once their earlier work has finished. It fails only for want of host
    /// memory.
    pub fn dissolve_dropped_captures(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        while let Some((&id, capture)) = state.captures.iter().find(|it| state.may_dissolve(it.1)) {
            // One place stays spare, as for any deferred free.
            state.deferred.reserve(capture.count + 1)?;
            state.return_inputs(id)?;
            let capture = state.captures.remove(&id).unwrap_or_default();
            for &memory in &capture.memories {
                self.complete_captured_memory(state, memory);
            }
            let blocks = (capture.ready.into_values().flatten())
                .chain(capture.shared)
                .chain(capture.busy)
                .chain(capture.inputs.into_iter().map(|(block, _)| block));
            blocks.for_each(|block| state.deferred.push(block));
        }
        Ok(())
    }

    fn complete_captured_memory(&self, state: &mut StreamState, memory: StreamId) {
        let point = state.next_point(memory);
        state.mark(memory);
        let timeline = state.timeline(memory);
        (timeline.completed, timeline.freed_complete) = (point.sequence, timeline.freed);
        (timeline.pins, timeline.is_captured_memory) = (timeline.pins - 1, false);
        self.heap.iter().for_each(|heap| heap.complete(point));
    }
}
