//! How ctl and the budget reach a pool without keeping it alive.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Weak};

use usmpool_ctl::{
    ANY, Count, Entry, Error, Kind, Knobs, Node, Optional, POOL, Size, Table, Text, Time, Value,
};
use usmpool_providers::{Effort, Reclaim};

use crate::front::Front;

pub(crate) struct Gate(pub Weak<Front>);

thread_local! {
    static VISITS: Cell<u32> = const { Cell::new(0) };
}

struct Visit;

impl Drop for Visit {
    fn drop(&mut self) {
        VISITS.set(VISITS.get() - 1);
    }
}

impl Gate {
    /// Whether this thread is inside a visit, which a pool's end must not wait for.
    pub fn is_visiting() -> bool {
        VISITS.get() != 0
    }

    fn visit<T>(&self, errand: impl FnOnce(&Front) -> T) -> Option<T> {
        let front = self.0.upgrade()?;
        VISITS.set(VISITS.get() + 1);
        let _visit = Visit;
        Some(errand(&front))
    }

    fn ask<T>(
        &self,
        path: &str,
        ask: impl FnOnce(Knobs<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let answer = self.visit(|front| ask(KNOBS.on(front).and(front.pool.knobs())));
        answer.unwrap_or_else(|| Err(Error::refused(path, "the pool has been destroyed")))
    }
}

impl Reclaim for Gate {
    fn reclaim(&self, bytes: u64, effort: Effort) -> u64 {
        let reclaim = |front: &Front| {
            let before = front.backing.released();
            // The budget has no use for an error: it goes by what was released.
            let _ = front.release(bytes);
            if effort == Effort::Wait && front.backing.released() - before < bytes {
                let _ = front.wait_for_pending().and(front.release(bytes));
            }
            front.backing.released() - before
        };
        self.visit(reclaim).unwrap_or(0)
    }

    fn reclaimable(&self) -> u64 {
        self.visit(|front| front.idle_bytes()).unwrap_or(0)
    }
}

impl Node for Gate {
    fn get(&self, path: &str) -> Result<Value, Error> {
        self.ask(path, |knobs| knobs.get(path))
    }

    fn set(&self, path: &str, value: &str) -> Result<(), Error> {
        self.ask(path, |knobs| knobs.set(path, value))
    }

    fn run(&self, path: &str, argument: Option<&str>) -> Result<Value, Error> {
        self.ask(path, |knobs| knobs.run(path, argument))
    }

    fn list(&self) -> Vec<Entry> {
        self.ask("", |knobs| Ok(knobs.list())).unwrap_or_default()
    }
}

static KNOBS: LazyLock<Table<Front>> = LazyLock::new(|| {
    Table::<Front>::new()
        .stat("stats.in_use", Size, "Bytes in live blocks.", |it| {
            it.stats().in_use
        })
        .stat(
            "stats.in_use_peak",
            Size,
            "The most that have been in use.",
            |it| it.stats().in_use_peak,
        )
        .stat("stats.held", Size, "Bytes taken from the provider.", |it| {
            it.stats().held
        })
        .stat(
            "stats.held_peak",
            Size,
            "The most that have been held.",
            |it| it.stats().held_peak,
        )
        .stat("stats.cached", Size, "Bytes held and not in use.", |it| {
            it.stats().cached
        })
        .stat(
            "stats.cached_peak",
            Size,
            "The most that have been cached.",
            |it| it.stats().cached_peak,
        )
        .stat(
            "stats.pending",
            Size,
            "Cached bytes that the device may still use, or that a capture keeps.",
            |it| it.stats().pending,
        )
        .stat(
            "stats.largest_free",
            Size,
            "The largest block that needs no driver call.",
            |it| it.pool.largest_free(),
        )
        .stat(
            "stats.live_blocks",
            Count,
            "Blocks allocated and not yet freed.",
            |it| it.stats().live_blocks,
        )
        .stat(
            "stats.allocations",
            Count,
            "Blocks allocated so far.",
            |it| it.stats().allocations,
        )
        .stat(
            "stats.recoveries",
            Count,
            "Requests that succeeded only after memory was reclaimed.",
            |it| it.stats().recoveries,
        )
        .stat(
            "stats.failed_frees",
            Count,
            "Times that the provider failed to take memory back.",
            |it| it.stats().failed_frees,
        )
        .stat(
            "stats.fallbacks",
            Count,
            "Times that virtual memory failed and a plain allocation was used.",
            |it| it.stats().fallbacks,
        )
        .action(
            "stats.reset_peaks",
            "Sets every peak to the current value.",
            |it| it.backing.lanes.reset_peaks(),
        )
        .stat("provider", Text, "The name of the provider.", |it| {
            it.backing.provider().name().to_owned()
        })
        .stat(
            "thread_cache_bound",
            Size,
            "The most that thread caches hold, however many threads there are.",
            |it| it.pool.thread_cache_bound(),
        )
        .knob(
            "limit",
            Optional(Size),
            "Hard limit on bytes held.",
            |it| it.backing.limit(),
            Front::set_limit,
        )
        .knob(
            "decay",
            Optional(Time),
            "How long memory stays idle before it is returned.",
            |it| it.backing.schedule.window(),
            |it, v| it.backing.schedule.set_window(v),
        )
        .knob(
            "floor",
            Size,
            "Bytes that decay leaves the pool holding.",
            |it| it.backing.schedule.floor.load(Relaxed),
            |it, v| it.backing.schedule.floor.store(v, Relaxed),
        )
        .action_with(
            "trim",
            Optional(Size),
            "Returns idle memory until at most this much is cached. Gives the bytes released.",
            |it, keep| it.trim(keep.unwrap_or(0)).map(Value::Size),
        )
        .action_with(
            "release",
            Size,
            "Returns this much idle memory, if there is that much. Gives the bytes released.",
            |it, bytes| it.release(bytes).map(Value::Size),
        )
        .action_with(
            "reserve",
            Size,
            "Takes memory ahead, so that this much can be allocated with no driver call.",
            Front::reserve,
        )
});

usmpool_ctl::declare!(Kind::new(POOL, ANY, || KNOBS.list()));
usmpool_ctl::declare!(Kind::new(POOL, "proxy", Vec::new));
