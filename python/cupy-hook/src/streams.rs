//! One device's pool, with CuPy's streams and graphs mapped onto usmpool's streams and captures.
//!
//! The driver may wait for a host function that needs the GIL. So only the `try_` calls are made with
//! it: they do no more than query a stream, which CuPy does with the GIL too. No Python runs under the
//! lock, so the garbage collector can't come back in.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

use crate::driver::Driver;
use crate::library::{Capture, Failure, Pool, Stream};

/// The calling thread's stream.
pub struct Current {
    handle: usize,
    /// Keeps the handle valid. It is taken if the stream is capturing.
    owner: Option<Py<PyAny>>,
}

impl Current {
    /// The legacy default stream.
    pub const NULL: Self = Self {
        handle: 0,
        owner: None,
    };

    /// # Safety
    ///
    /// `handle` is a stream of the device that it is used with, for as long as `owner` lives.
    pub unsafe fn new(handle: usize, owner: Py<PyAny>) -> Self {
        let owner = Some(owner);
        Self { handle, owner }
    }
}

/// A live block.
#[derive(Default)]
pub struct Allocation {
    /// Where it starts.
    pub address: usize,
    /// `None` is the null stream.
    stream: Option<Arc<Stream>>,
}

impl Allocation {
    /// Its stream, if nothing else refers to that. Dropping one destroys its events.
    pub fn into_last_reference(self) -> Option<Stream> {
        self.stream.and_then(Arc::into_inner)
    }
}

struct Adopted {
    stream: Arc<Stream>,
    unique_id: Option<u64>,
}

struct State {
    adopted: BTreeMap<usize, Adopted>,
    /// The streams of the last of `captures`, while it is open.
    capturing: BTreeMap<usize, Option<Py<PyAny>>>,
    captures: Vec<Capture>,
    /// Making a capture records events, unless one is open. That would break CuPy's, which is seen
    /// only once it has begun.
    next_capture: Capture,
}

/// A pool, and the streams that have used it.
pub struct Streams {
    pool: Pool,
    driver: Driver,
    null_stream: Stream,
    state: Mutex<State>,
}

impl Streams {
    /// Takes a pool that nothing has used.
    pub fn new(pool: Pool, driver: Driver) -> Result<Self, Failure> {
        Ok(Self {
            // SAFETY: every device has the null stream.
            null_stream: unsafe { pool.adopt(0) }?,
            state: Mutex::new(State {
                adopted: BTreeMap::new(),
                capturing: BTreeMap::new(),
                captures: Vec::new(),
                next_capture: pool.new_capture()?,
            }),
            pool,
            driver,
        })
    }

    /// Allocates for the current stream, if that is known and the pool has a block at hand.
    pub fn try_allocate(&self, size: usize, current: &Current) -> Option<Allocation> {
        if current.handle == 0 {
            let address = self.pool.try_allocate(size, &self.null_stream)?;
            return Some(Allocation {
                address,
                stream: None,
            });
        }
        if self.is_capturing(current) {
            return None;
        }
        let state = self.state.try_lock().ok()?;
        let known = state.adopted.get(&current.handle)?;
        // SAFETY: the stream is current, and is not capturing.
        if known.unique_id? != unsafe { self.driver.unique_id(current.handle) }? {
            return None;
        }
        Some(Allocation {
            address: self.pool.try_allocate(size, &known.stream)?,
            stream: Some(known.stream.clone()),
        })
    }

    /// Frees a block if there is no capture to follow. The pool declines while a scope is open.
    ///
    /// # Safety
    ///
    /// No later work uses the block.
    pub unsafe fn try_free(&self, block: &Allocation, current: &Current) -> bool {
        // SAFETY: the caller's promise.
        !self.is_capturing(current)
            && unsafe { (self.pool).try_free(block.address, self.or_null(&block.stream)) }
    }

    /// Allocates for the current stream.
    pub fn allocate(&self, size: usize, current: &mut Current) -> Result<Allocation, Failure> {
        let mut state = self.follow_capture(current)?;
        let stream = (current.handle != 0).then(|| self.adopt(&mut state, current));
        let stream = stream.transpose()?;
        let _state = keep_if_capturing(state);
        let address = self.pool.allocate(size, self.or_null(&stream))?;
        Ok(Allocation { address, stream })
    }

    /// Frees a block on the stream that it was allocated for.
    ///
    /// # Safety
    ///
    /// No later work uses the block.
    pub unsafe fn free(&self, block: Allocation, current: &mut Current) -> Result<(), Failure> {
        let _state = keep_if_capturing(self.follow_capture(current)?);
        // SAFETY: the caller's promise.
        unsafe { self.pool.free(block.address, self.or_null(&block.stream)) }
    }

    /// Waits for the device and drops every capture, or returns false if one is open.
    pub fn release_graphs(&self, current: &mut Current) -> Result<bool, Failure> {
        let mut state = self.follow_capture(current)?;
        if !state.capturing.is_empty() {
            return Ok(false);
        }
        let captures = mem::take(&mut state.captures);
        // The device may be waiting for a host function that frees an array.
        drop(state);
        let waited = self.null_stream.synchronize();
        if waited.is_err() {
            self.state().captures.splice(..0, captures);
        }
        waited.map(|()| true)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_capturing(&self, current: &Current) -> bool {
        // SAFETY: the handle's owner is held, by `current` or by the state.
        unsafe { self.driver.is_capturing(current.handle) }
    }

    fn or_null<'a>(&'a self, stream: &'a Option<Arc<Stream>>) -> &'a Stream {
        stream.as_deref().unwrap_or(&self.null_stream)
    }

    /// Our stream for one of CuPy's, which may have the handle of one that is still at work.
    fn adopt(&self, state: &mut State, current: &Current) -> Result<Arc<Stream>, Failure> {
        let capturing = state.capturing.contains_key(&current.handle);
        // SAFETY: the stream is current, and is not capturing.
        let unique_id = (!capturing).then(|| unsafe { self.driver.unique_id(current.handle) });
        let unique_id = unique_id.flatten();
        if let Some(known) = state.adopted.get(&current.handle)
            && (capturing || unique_id.is_some() && known.unique_id == unique_id)
        {
            return Ok(known.stream.clone());
        }
        // SAFETY: it is allocated on only while a stream with this handle is current.
        let stream = Arc::new(unsafe { self.pool.adopt(current.handle) }?);
        let adopted = Adopted {
            stream: stream.clone(),
            unique_id,
        };
        state.adopted.insert(current.handle, adopted);
        Ok(stream)
    }

    /// Keeps a capture scope open for as long as any stream is seen to be capturing.
    fn follow_capture(&self, current: &mut Current) -> Result<MutexGuard<'_, State>, Failure> {
        let mut state = self.state();
        // SAFETY: the state holds each handle's owner.
        let is_capturing = |&handle: &usize| unsafe { self.driver.is_capturing(handle) };
        if !state.capturing.is_empty() && !state.capturing.keys().any(is_capturing) {
            state.capturing.clear();
            state.captures.last().map(Capture::end).transpose()?;
        }
        if self.is_capturing(current) && !state.capturing.contains_key(&current.handle) {
            self.join_capture(&mut state, current)?;
        }
        Ok(state)
    }

    #[cold]
    fn join_capture(&self, state: &mut State, current: &mut Current) -> Result<(), Failure> {
        let first = state.capturing.is_empty();
        state.capturing.insert(current.handle, current.owner.take());
        let joined = self.adopt(state, current).and_then(|stream| {
            if let (false, Some(open)) = (first, state.captures.last()) {
                return open.begin(&stream);
            }
            state.next_capture.begin(&stream)?;
            let open = mem::replace(&mut state.next_capture, self.pool.new_capture()?);
            state.captures.push(open);
            Ok(())
        });
        // Or the stream's next block would be taken for the graph's, and not be kept for it.
        joined.inspect_err(|_| current.owner = state.capturing.remove(&current.handle).flatten())
    }
}

/// No other thread may close a scope under a call that is in it, and the pool waits for nothing
/// then. At other times it may wait for the device, and so for a host function that frees an array.
fn keep_if_capturing(state: MutexGuard<'_, State>) -> Option<MutexGuard<'_, State>> {
    (!state.capturing.is_empty()).then_some(state)
}
