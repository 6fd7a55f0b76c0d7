//! The calls that a runtime makes for every block. On success they take no lock and touch no
//! thread-local of their own; all else is out of line.

use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use usmpool::{Address, Error};

use super::builtin::Builtin;
use super::{Pool, call};
use crate::ffi::{Handle, Out, Pointer, address, put};
use crate::provider::Action;
use crate::status::{Outcome, Required, Status};

impl Pool {
    /// Only for a pool whose `direct` is set.
    fn own_state(&self) -> &Builtin {
        // SAFETY: `direct` is set only where the state is that of a built-in table.
        unsafe { &*self.state().cast() }
    }

    #[inline(always)]
    fn allocate(
        &self,
        size: usize,
        align: usize,
        through_table: impl FnOnce() -> Pointer,
    ) -> Pointer {
        let Some(pool) = self.direct.get() else {
            return through_table();
        };
        match pool.allocate_raw(size as u64, align as u64) {
            Ok(block) => block.as_ptr(),
            Err(error) => self.refused(size, align, error),
        }
    }

    #[cold]
    #[inline(never)]
    fn refused(&self, size: usize, align: usize, error: Error) -> Pointer {
        self.own_state().refused(size, align, error)
    }

    /// Calls one of the table's allocating entries, and counts the block.
    #[inline(never)]
    fn counted<E>(&self, entry: Option<E>, call: impl FnOnce(E, Pointer) -> Pointer) -> Pointer {
        let block = entry.map_or(null_mut(), |entry| call(entry, self.state()));
        if !block.is_null() && self.direct.get().is_none() {
            self.blocks.fetch_add(1, Relaxed);
        }
        block
    }

    /// # Safety
    ///
    /// Nothing uses the block any more.
    #[inline(always)]
    unsafe fn free(&self, block: Pointer) -> Status {
        // SAFETY: the caller's promise.
        unsafe {
            match self.direct.get().zip(Address::from_ptr(block)) {
                Some((pool, block)) => pool
                    .free(block)
                    .map_or_else(|error| self.free_refused(error), |()| Status::SUCCESS),
                None => self.free_through_table(block),
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn free_refused(&self, error: Error) -> Status {
        self.own_state().fail(Action::Free, &error)
    }

    /// # Safety
    ///
    /// Nothing uses the block any more.
    #[inline(never)]
    unsafe fn free_through_table(&self, block: Pointer) -> Status {
        // SAFETY: the caller's promise.
        let status = unsafe { call!(self, free(block)) };
        if status == Status::SUCCESS && !block.is_null() {
            self.blocks.fetch_sub(1, Relaxed);
        }
        status
    }

    #[inline(never)]
    fn size_through_table(&self, block: Pointer, out: Out<'_, usize>) -> Status {
        // SAFETY: the table checks both arguments.
        unsafe { call!(self, usable_size(block, out)) }
    }
}

export!(
    fn umfPoolMalloc(pool: Handle<'_, Pool>, size: usize) -> Pointer {
        let Some(pool) = pool else { return null_mut() };
        pool.allocate(size, 0, || {
            // SAFETY: the state is live.
            pool.counted(pool.ops.malloc, move |entry, state| unsafe {
                entry(state, size)
            })
        })
    }

    fn umfPoolAlignedMalloc(pool: Handle<'_, Pool>, size: usize, align: usize) -> Pointer {
        let Some(pool) = pool else { return null_mut() };
        pool.allocate(size, align, || {
            // SAFETY: the state is live.
            pool.counted(pool.ops.aligned_malloc, move |entry, state| unsafe {
                entry(state, size, align)
            })
        })
    }

    fn umfPoolCalloc(pool: Handle<'_, Pool>, count: usize, size: usize) -> Pointer {
        let Some(pool) = pool else { return null_mut() };
        // SAFETY: the state is live.
        pool.counted(pool.ops.calloc, |entry, state| unsafe {
            entry(state, count, size)
        })
    }

    fn umfPoolRealloc(pool: Handle<'_, Pool>, block: Pointer, size: usize) -> Pointer {
        let Some(pool) = pool else { return null_mut() };
        // SAFETY: the caller's promise.
        let moved = pool.counted(pool.ops.realloc, |entry, state| unsafe {
            entry(state, block, size)
        });
        let old_block_ended = !block.is_null() && (size == 0 || !moved.is_null());
        if old_block_ended && pool.direct.get().is_none() {
            pool.blocks.fetch_sub(1, Relaxed);
        }
        moved
    }

    fn umfPoolFree(pool: Handle<'_, Pool>, block: Pointer) -> Status {
        // SAFETY: the caller's promise.
        pool.map_or(Status::INVALID_ARGUMENT, |pool| unsafe { pool.free(block) })
    }

    fn umfFree(block: Pointer) -> Status {
        // SAFETY: the caller's promise.
        Address::from_ptr(block)
            .and_then(Pool::of)
            .map_or(Status::INVALID_ARGUMENT, |(pool, _)| unsafe {
                pool.free(block)
            })
    }

    fn umfPoolByPtr(inside: Pointer, out: Out<'_, *const Pool>) -> Outcome {
        let (inside, out) = (address(inside)?, out.required()?);
        let pool = Pool::of(inside).map(|(pool, _)| pool);
        out.write(pool.map_or(null(), std::ptr::from_ref));
        pool.required().map(drop)
    }

    fn umfPoolMallocUsableSize(
        pool: Handle<'_, Pool>,
        block: Pointer,
        out: Out<'_, usize>,
    ) -> Outcome {
        let pool = pool.required()?;
        let known = pool.direct.get().zip(Address::from_ptr(block));
        match known.and_then(|(pool, block)| pool.usable_size(block).ok()) {
            Some(size) => put(out, || Ok(size as usize)),
            None => pool.size_through_table(block, out).ok(),
        }
    }

    fn umfPoolGetTag(pool: Handle<'_, Pool>, out: Out<'_, Pointer>) -> Outcome {
        put(out, || Ok(pool.required()?.tag.load(Acquire)))
    }

    fn umfPoolSetTag(pool: Handle<'_, Pool>, tag: Pointer, old: Out<'_, Pointer>) -> Outcome {
        let previous = pool.required()?.tag.swap(tag, AcqRel);
        if let Some(old) = old {
            old.write(previous);
        }
        Ok(())
    }
);
