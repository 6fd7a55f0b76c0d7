//! Suspending and resuming a pool, and moving its overflow back: the calls that change the memory behind live blocks.
//!
//! Memory goes only once its contents are safe. Whichever step fails, the pool is then either running as before,
//! or suspended with nothing lost.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, TryLockError};

use usmpool_providers::{Address, Effort, Error, ErrorKind, Result};

use super::PoolCore;
use super::recovery::Need;
use super::saved::SaveBuffer;
use crate::base::flags::SUSPENDED;
use crate::base::{BlockState, Home, HostUse, Range};
use crate::pagemap::SLABS;
use crate::pool::{Arena, Piece, Pieces};

/// This many pieces are copied while the ones before them are unmapped, which hides the driver's calls.
const BATCH: usize = 32;

/// What becomes of the contents of a pool that is suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Contents {
    /// They are copied to the host, and come back when the pool is resumed.
    Save,
    /// They are lost. After resuming, blocks hold garbage.
    Discard,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Running,
    Suspended(Contents),
    /// The driver failed while one piece was moving back. The buffer has that piece.
    Interrupted,
}

#[derive(Default)]
struct State {
    phase: Phase,
    buffer: SaveBuffer,
    /// The pieces up to this address may lose their memory, since what the buffer has of them is valid.
    safe_through: Option<Address>,
}

#[derive(Default)]
pub(super) struct Suspension {
    /// It is held across calls to the provider, so nobody ever waits for it.
    state: Mutex<State>,
    buffer_bytes: AtomicU64,
}

/// The state, for the one call that has it. What others can see of it follows when the call ends.
struct Call<'a> {
    core: &'a PoolCore,
    arena: &'a Arena,
    state: MutexGuard<'a, State>,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let Self { core, state, .. } = self;
        (core.suspension.buffer_bytes).store(state.buffer.bytes(), Relaxed);
        (core.backing.flags).set(SUSPENDED, state.phase != Phase::Running);
    }
}

impl PoolCore {
    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.backing.flags.any(SUSPENDED)
    }

    #[inline]
    pub(super) fn refuse_if_suspended(&self) -> Result<()> {
        match self.is_suspended() {
            true => Err(self.refusal(ErrorKind::Suspended, "is suspended: resume it first")),
            false => Ok(()),
        }
    }

    #[cold]
    fn refusal(&self, kind: ErrorKind, why: &str) -> Error {
        Error::new(kind, format_args!("pool {:?} {why}", self.backing.name()))
    }

    pub fn save_buffer_bytes(&self) -> u64 {
        self.suspension.buffer_bytes.load(Relaxed)
    }

    fn virtual_arena(&self) -> Option<&Arena> {
        let is_reachable = self.backing.provider().info().host_accessible;
        self.arena()
            .filter(|it| it.has_virtual_memory() && !is_reachable)
    }

    fn begin_call<'a>(&'a self, arena: &'a Arena) -> Result<Call<'a>> {
        let refuse = |why| Err(self.refusal(ErrorKind::InvalidArgument, why));
        if self.backing.is_capturing() {
            return refuse("can't change its memory while a graph is being captured");
        }
        let state = match self.suspension.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                return refuse("is being suspended, resumed or moved by another call");
            }
        };
        Ok(Call {
            core: self,
            arena,
            state,
        })
    }

    /// # Safety
    ///
    /// From now until the pool is resumed, no work is submitted that uses its memory.
    pub unsafe fn suspend(&self, contents: Contents) -> Result<()> {
        let unfit = || {
            self.refusal(
                ErrorKind::Unsupported,
                "can't be suspended: only an arena on virtual device memory can",
            )
        };
        let mut call = self.begin_call(self.virtual_arena().ok_or_else(unfit)?)?;
        if call.state.phase == Phase::Interrupted {
            call.resume()?;
        }
        if (call.state.phase, contents) == (Phase::Suspended(Contents::Discard), Contents::Save) {
            return Err(self.refusal(ErrorKind::Suspended, "has discarded its contents already"));
        }
        self.backing.flags.raise(SUSPENDED);
        call.settle()?;
        self.trim(0)?;
        let pieces = call.arena.pieces()?;
        if call.state.phase == Phase::Running {
            let live = match contents {
                Contents::Save => call.live_ranges(&pieces)?,
                Contents::Discard => Vec::new(),
            };
            call.state.buffer.lay_out(self.backing.provider(), &live)?;
            call.state.safe_through = None;
        }
        // SAFETY: the device has finished, and the caller submits no more.
        unsafe { call.save_and_vacate(&pieces, contents) }
    }

    pub fn resume(&self) -> Result<()> {
        match self.virtual_arena().filter(|_| self.is_suspended()) {
            Some(arena) => self.begin_call(arena)?.resume(),
            None => Ok(()),
        }
    }

    /// Returns the bytes moved.
    ///
    /// # Safety
    ///
    /// No other thread submits work that uses the pool's memory during the call.
    pub unsafe fn move_back(&self) -> Result<u64> {
        self.refuse_if_suspended()?;
        self.spike.move_back_due.store(false, Relaxed);
        let Some(arena) = self.virtual_arena().filter(|it| it.uses_host_chunks()) else {
            return Ok(0);
        };
        let mut call = self.begin_call(arena)?;
        self.refuse_if_suspended()?;
        let had_buffer = call.state.buffer.bytes() != 0;
        // SAFETY: the caller's promise.
        let moved = unsafe { call.move_back() };
        // A passing failure need not leave the pool suspended.
        if call.state.phase == Phase::Interrupted {
            call.resume()?;
        }
        if !had_buffer {
            call.state.buffer.release(self.backing.provider());
        }
        moved
    }

    pub fn release_save_buffer(&self) -> Result<()> {
        let Some(arena) = self.virtual_arena() else {
            return Ok(());
        };
        let mut call = self.begin_call(arena)?;
        if matches!(
            call.state.phase,
            Phase::Suspended(Contents::Save) | Phase::Interrupted
        ) {
            return Err(self.refusal(ErrorKind::Suspended, "has its contents in that buffer"));
        }
        call.state.buffer.release(self.backing.provider());
        Ok(())
    }

    pub(super) fn end_suspension(&mut self) {
        let state = self.suspension.state.get_mut();
        (state.unwrap_or_else(|it| it.into_inner()).buffer).release(self.backing.provider());
    }
}

impl Call<'_> {
    /// Waits for the device, and has the pool learn that its frees are complete. A free whose event could not be
    /// recorded stays pending, and its memory is moved like a live block's.
    fn settle(&self) -> Result<()> {
        self.core.backing.provider().wait_idle()?;
        self.core.streams.wait_for_awaitable()
    }

    /// The bytes worth saving, in order, and cut at the ends of the device's pieces. A parked block is among
    /// them, since a graph may be keeping it. A slab's few gaps cost less to copy than to skip.
    fn live_ranges(&self, pieces: &Pieces<'_>) -> Result<Vec<Range>> {
        let mut blocks = self.arena.blocks()?;
        for (block, _) in blocks.iter_mut().filter(|it| it.1 == BlockState::LENT) {
            let slab =
                Address::new(block.start).and_then(|it| SLABS.owned(it, self.core.backing.record));
            let used = slab.and_then(|slab| self.core.classes.used_part(slab));
            // Another thread may be freeing the slab's last block, and reusing its descriptor.
            let used = used.filter(|used| block.start <= used.start && used.end <= block.end);
            *block = used.unwrap_or(0..0);
        }
        blocks.sort_unstable_by_key(|it| it.0.start);

        let mut ranges = Vec::<Range>::new();
        for piece in pieces
            .list
            .iter()
            .filter(|it| pieces.home(it) == Home::Device)
        {
            let (start, end) = (piece.range.address.get(), piece.range.last() + 1);
            let from_here = &blocks[blocks.partition_point(|it| it.0.end <= start)..];
            for (block, _) in from_here.iter().take_while(|it| it.0.start < end) {
                let offset = block.start.saturating_sub(start);
                let (address, size) = (
                    piece.range.address.offset(offset),
                    block.end.min(end) - start - offset,
                );
                ranges.try_reserve(1)?;
                match ranges.last_mut() {
                    Some(last) if offset != 0 && last.address.offset(last.size) == address => {
                        last.size += size
                    }
                    _ => ranges.push(Range { address, size }),
                }
            }
        }
        Ok(ranges)
    }

    /// Starts copying a piece's runs to `target`, which is the host's buffer or the piece.
    fn start_copies(&self, piece: &Piece<'_>, target: Home) -> Result<()> {
        let provider = self.core.backing.provider();
        self.state
            .buffer
            .runs_in(piece.range)
            .iter()
            .try_for_each(|run| {
                // SAFETY: the piece is mapped and unused, and each caller finishes the copies before that changes.
                unsafe {
                    match target {
                        Home::Host => provider.start_copy(run.copy, run.address, run.size),
                        _ => provider.start_copy(run.address, run.copy, run.size),
                    }
                }
            })
    }

    /// Waits for the copies, also if what `started` them failed.
    fn finish_copies(&self, started: Result<()>) -> Result<()> {
        started.and(self.core.backing.provider().finish_copies())
    }

    fn is_safe(&self, piece: &Piece<'_>) -> bool {
        Some(piece.range.address) <= self.state.safe_through
    }

    /// # Safety
    ///
    /// Nothing uses the pool's memory until it is resumed.
    unsafe fn save_and_vacate(&mut self, pieces: &Pieces<'_>, contents: Contents) -> Result<()> {
        let mut saved: &[Piece<'_>] = &[];
        for batch in pieces.list.chunks(BATCH) {
            let mut unsaved = batch.iter().filter(|it| !self.is_safe(it));
            let started = unsaved.try_for_each(|piece| self.start_copies(piece, Home::Host));
            // SAFETY: the caller's promise.
            self.finish_copies(started.and_then(|()| unsafe { self.vacate_safe(pieces, saved) }))?;
            let last = batch.last().map(|piece| piece.range.address);
            (saved, self.state.safe_through) = (batch, last.max(self.state.safe_through));
            self.note_suspended(contents);
        }
        self.note_suspended(contents);
        // SAFETY: the caller's promise.
        unsafe { self.vacate_safe(pieces, saved) }
    }

    /// What an earlier call has begun to save stays saved.
    fn note_suspended(&mut self, contents: Contents) {
        if self.state.phase == Phase::Running {
            self.state.phase = Phase::Suspended(contents);
        }
    }

    /// Gives back the device memory of those pieces whose contents are safe.
    ///
    /// # Safety
    ///
    /// As for [`save_and_vacate`](Self::save_and_vacate).
    unsafe fn vacate_safe(&self, pieces: &Pieces<'_>, some: &[Piece<'_>]) -> Result<()> {
        let mut safe = some
            .iter()
            .filter(|it| self.is_safe(it) && pieces.home(it) == Home::Device);
        // SAFETY: the caller's promise.
        safe.try_for_each(|piece| unsafe { pieces.vacate(piece, None) })
    }

    fn resume(&mut self) -> Result<()> {
        if self.state.phase == Phase::Running {
            return Ok(());
        }
        let core = self.core;
        // What has been freed meanwhile needs no memory. If that fails, it gets some.
        let _ = (core.streams.wait_for_awaitable())
            .and(core.trim_device(0))
            .and(self.arena.forget_idle());
        let (restored, lacking) = (Cell::new(None), Cell::new(0));
        let attempt = |need| self.restore(need, &restored, &lacking);
        let outcome = attempt(Need::Usual)
            .or_else(|error| core.recover(lacking.get().max(1), error, attempt));
        match outcome {
            Ok(()) => self.state.phase = Phase::Running,
            // Half of the memory is of no use to this pool, and may be to others.
            Err(_) if self.state.phase != Phase::Interrupted => {
                // SAFETY: the pool is still suspended.
                let _ = (self.arena.pieces())
                    .and_then(|all| unsafe { self.vacate_safe(&all, &all.list) });
            }
            Err(_) => {}
        }
        outcome
    }

    /// Gives each piece after the one that is `restored` its memory and its contents. The driver's calls run
    /// while the earlier pieces are being copied. After a failure, `lacking` has the bytes still without memory.
    fn restore(
        &self,
        need: Need,
        restored: &Cell<Option<(bool, Address)>>,
        lacking: &Cell<u64>,
    ) -> Result<()> {
        let host = match need {
            Need::Host(host) => host,
            _ => HostUse::Never,
        };
        let mut pieces = self.arena.pieces()?;
        // Regions come first, since they can't overflow.
        let key = |piece: &Piece<'_>| (!piece.is_region(), piece.range.address);
        pieces.list.sort_unstable_by_key(key);
        let mut last = restored.get();
        let started = (pieces
            .list
            .iter()
            .filter(|it| Some(key(it)) > restored.get()))
        .try_for_each(|piece| {
            pieces.restore(piece, host)?;
            if self.is_safe(piece) {
                self.start_copies(piece, Home::Device)?;
            }
            last = Some(key(piece));
            Ok(())
        });
        let absent = pieces
            .list
            .iter()
            .filter(|it| pieces.home(it) == Home::Nowhere);
        lacking.set(absent.map(|piece| piece.range.size).sum());
        self.finish_copies(Ok(()))?;
        restored.set(last);
        started
    }

    /// # Safety
    ///
    /// As for [`PoolCore::move_back`].
    unsafe fn move_back(&mut self) -> Result<u64> {
        let (core, backing) = (self.core, &self.core.backing);
        let provider = backing.provider();
        let room = || backing.room().min(provider.room());
        // A job that is larger than the device for good must not wait for it time and again.
        if room() < self.arena.chunk_size() && !core.could_reclaim(self.arena.chunk_size()) {
            return Ok(0);
        }
        self.settle()?;
        self.arena.release_overflow(|_, _| true)?;
        core.release(backing.overflow.bytes().saturating_sub(room()))?;
        let wanted = backing.overflow.bytes().min(backing.room());
        if wanted > provider.room() {
            provider.release(wanted - provider.room(), Effort::Idle);
        }

        let (pieces, mut moved) = (self.arena.pieces()?, 0);
        for piece in pieces
            .list
            .iter()
            .filter(|it| pieces.home(it) == Home::Host)
        {
            let size = piece.range.size;
            self.state.buffer.lay_out(provider, &[piece.range])?;
            self.finish_copies(self.start_copies(piece, Home::Host))?;
            let chunk = match backing.create_chunk(Home::Device, size) {
                Err(error) if error.is_shortage() => break,
                created => created?,
            };
            (self.state.phase, self.state.safe_through) =
                (Phase::Interrupted, Some(piece.range.address));
            // SAFETY: the device has finished, the caller submits nothing meanwhile, and the chunk is new.
            unsafe { pieces.vacate(piece, Some(chunk)) }?;
            pieces.restore(piece, HostUse::Never)?;
            self.finish_copies(self.start_copies(piece, Home::Device))?;
            (self.state.phase, moved) = (Phase::Running, moved + size);
        }
        Ok(moved)
    }
}
