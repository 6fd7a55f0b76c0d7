//! What the free of a live block has to wait for, besides the stream or event that it names.

#![forbid(unsafe_code)]

use hashbrown::HashMap;
use usmpool_providers::{Address, Result, StreamHandle};

use super::StreamOrder;
use super::capture::CaptureId;
use super::deferred::Wait;
use super::state::StreamState;
use super::timeline::StreamIdentity;
use crate::backing::Backing;
use crate::base::flags::{CLAIMS, SMALL_CLAIMS};
use crate::base::{AtomicBlockState, BlockState, FreePoint, StreamId, no_host_memory, not_a_block};
use crate::pagemap::{SLABS, transition};

#[derive(Default)]
pub(super) struct BlockClaims {
    /// The streams that have used the block.
    pub users: Vec<StreamIdentity>,
    /// The capture that it was allocated in.
    pub capture: Option<CaptureId>,
    /// What its memory was waiting for when it was handed out. Its user may never have touched it.
    pub inherited: Vec<Wait>,
    /// The stream that was ordered behind `inherited`, so that a free on it covers those too.
    pub heir: Option<StreamIdentity>,
    is_small: bool,
}

/// The live blocks that have claims. The pool's flags say whether there are any.
#[derive(Default)]
pub(super) struct Claims {
    blocks: HashMap<Address, BlockClaims>,
    small: usize,
}

impl Claims {
    pub fn get(&self, address: Address) -> Option<&BlockClaims> {
        self.blocks.get(&address)
    }

    /// Makes room for one more block.
    pub fn reserve(&mut self) -> Result<()> {
        self.blocks.try_reserve(1).map_err(no_host_memory)
    }

    /// Needs room from [`Self::reserve`].
    pub fn entry(&mut self, address: Address, backing: &Backing) -> &mut BlockClaims {
        backing.flags.raise(CLAIMS);
        self.blocks.entry(address).or_insert_with(|| {
            let is_small = SLABS.owned(address, backing.record).is_some();
            self.small += usize::from(is_small);
            backing.flags.set(SMALL_CLAIMS, self.small != 0);
            BlockClaims {
                is_small,
                ..Default::default()
            }
        })
    }

    pub fn remove(&mut self, address: Address, backing: &Backing) -> Option<BlockClaims> {
        let claims = self.blocks.remove(&address)?;
        self.small -= usize::from(claims.is_small);
        self.update_flags(backing);
        Some(claims)
    }

    /// Linear in the blocks that have claims.
    pub fn forget_capture(&mut self, capture: CaptureId, backing: &Backing) {
        self.blocks.retain(|_, claims| {
            claims.capture.take_if(|it| *it == capture);
            let stays =
                claims.capture.is_some() || claims.users.len() + claims.inherited.len() != 0;
            self.small -= usize::from(claims.is_small && !stays);
            stays
        });
        self.update_flags(backing);
    }

    fn update_flags(&self, backing: &Backing) {
        backing.flags.set(CLAIMS, !self.blocks.is_empty());
        backing.flags.set(SMALL_CLAIMS, self.small != 0);
    }
}

impl StreamState {
    /// Notes that a block is handed out while pending until `point`.
    pub fn claim_inherited(
        &mut self,
        address: Address,
        point: FreePoint,
        backing: &Backing,
    ) -> Result<()> {
        let mut inherited = Vec::new();
        inherited.try_reserve_exact(1)?;
        inherited.push(Wait::Point(point));
        self.claims.reserve()?;
        self.claims.entry(address, backing).inherited = inherited;
        Ok(())
    }

    /// Whether `stream` has been ordered behind the waits that a block inherited.
    pub fn is_heir(&self, stream: StreamId, claims: &BlockClaims) -> bool {
        claims.heir.is_some() && claims.heir == self.identity(stream)
    }

    /// Whether a free on `stream` covers every claim on a block.
    pub fn covers_claims(&self, stream: StreamId, claims: &BlockClaims) -> bool {
        let is_heir = self.is_heir(stream, claims);
        let is_covered = |wait: &Wait| is_heir || wait.is_on(stream) || self.is_over(wait);
        claims.users.is_empty()
            && claims.capture.is_none()
            && claims.inherited.iter().all(is_covered)
    }
}

impl StreamOrder {
    /// Notes that work given to `stream` uses the live block that holds `address`.
    pub fn record_use(&self, address: Address, stream: &StreamHandle) -> Result<()> {
        let block = self
            .pool
            .block_at(address)
            .ok_or_else(|| not_a_block(address))?;
        let (mut state, id) = self.open(stream)?;
        let generation = state.timeline(id).generation;
        let user = StreamIdentity { id, generation };
        state.claims.reserve()?;
        let users = &mut state.claims.entry(block.address, &self.backing).users;
        if !users.contains(&user) {
            // An earlier stream with this id has finished.
            users.retain(|earlier| earlier.id != id);
            users.try_reserve(1)?;
            users.push(user);
            state.timeline(id).uses += 1;
        }
        if state.timeline(id).records_anywhere {
            return Ok(());
        }
        state.mark(id);
        drop(state);
        self.record(id, Some(stream))
    }

    /// Whether a block's state can say that it was reused on `stream`, so that it needs no entry.
    pub(super) fn can_note_in_state(&self, address: Address, stream: StreamId) -> bool {
        BlockState::reused_on(stream).is_some() && self.small_block_state(address).is_some()
    }

    /// Marks a live small block as reused on `stream`, if its state can say so.
    pub(super) fn note_reused_small(&self, address: Address, stream: StreamId) {
        if let Some((reused, state)) =
            BlockState::reused_on(stream).zip(self.small_block_state(address))
        {
            transition(state, BlockState::LIVE, reused, || true);
        }
    }

    fn small_block_state(&self, address: Address) -> Option<&'static AtomicBlockState> {
        self.classes
            .state_at(SLABS.owned(address, self.backing.record)?, address)
    }

    /// The stream that a live block was reused on, if its earlier work may be unfinished. Small blocks and
    /// those of the heap carry this themselves.
    pub(super) fn reusing_stream(&self, address: Address) -> Option<StreamId> {
        match self.small_block_state(address) {
            Some(state) => state.get().reusing_stream(),
            None => Some(self.heap.as_ref()?.inherited(address)?.stream),
        }
    }
}
