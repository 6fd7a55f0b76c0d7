//! Creating a pool.

#![forbid(unsafe_code)]

use std::fmt;

use std::str::FromStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use usmpool_ctl::{Defaults, Optional, POOL, Size, Table};
use usmpool_providers::{Error, ErrorKind, ProviderHandle, Result, os};

use crate::arena::{self, Arena, Store};
use crate::disjoint::{self, Disjoint};
use crate::front::Front;
use crate::gate::Gate;

use crate::proxy::Proxy;
use crate::slab::Quick;
use crate::{ArenaParams, Backing, Clock, DEFAULT_DECAY, DisjointParams, Pool, PoolHandle};

pub(crate) const CUSTOM: &str = "custom";

/// The built-in pools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolKind {
    /// Slabs for small blocks, and best fit for the rest.
    #[default]
    Arena,
    /// Size-class slabs straight from the provider, with UMF's knobs.
    Disjoint,
    /// Every block passes through to the provider.
    Proxy,
}

impl PoolKind {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Arena, Self::Disjoint, Self::Proxy];

    /// The name in ctl and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Arena => "arena",
            Self::Disjoint => "disjoint",
            Self::Proxy => "proxy",
        }
    }
}

impl fmt::Display for PoolKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for PoolKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL
            .into_iter()
            .find(|kind| kind.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidArgument,
                format_args!("there is no pool {text:?}; the pools are arena, disjoint and proxy"),
            )
        })
    }
}

/// Refuses a setting that is not a power of two up to `most`.
pub(crate) fn power_of_two(setting: &str, value: u64, most: u64) -> Result<()> {
    if value.is_power_of_two() && value <= most {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::InvalidArgument,
        format_args!("{setting} is {value}; it must be a power of two up to {most}"),
    ))
}

/// The settings that every pool has. Config strings and `USMPOOL_CONF` override them.
#[must_use = "a pool is made by `arena`, `disjoint`, `proxy`, `kind` or `custom`"]
pub struct PoolBuilder {
    provider: ProviderHandle,
    name: Option<String>,
    tag: u64,
    limit: Option<u64>,
    floor: u64,
    decay: Option<Duration>,
    clock: Option<Arc<dyn Clock>>,
    config: String,
}

/// The limit is known before the pool is made, which fits its chunks to it.
static EARLY: LazyLock<Table<Option<u64>>> = LazyLock::new(|| {
    Table::<Option<u64>>::new().param(
        "limit",
        Optional(Size),
        "",
        |limit| *limit,
        |limit, value| *limit = value,
    )
});

type Parts = (Box<dyn Pool>, Option<Arc<Store>>, Quick);

impl PoolHandle {
    /// Starts making a pool over `provider`.
    pub fn builder(provider: &ProviderHandle) -> PoolBuilder {
        PoolBuilder {
            provider: provider.clone(),
            name: None,
            tag: 0,
            limit: None,
            floor: 0,
            decay: Some(DEFAULT_DECAY),
            clock: None,
            config: String::new(),
        }
    }

    /// An `arena` pool with default settings.
    pub fn arena(provider: &ProviderHandle) -> Result<Self> {
        Self::builder(provider).kind(PoolKind::Arena)
    }

    /// A `disjoint` pool with default settings.
    pub fn disjoint(provider: &ProviderHandle) -> Result<Self> {
        Self::builder(provider).kind(PoolKind::Disjoint)
    }

    /// A `proxy` pool with default settings.
    pub fn proxy(provider: &ProviderHandle) -> Result<Self> {
        Self::builder(provider).proxy()
    }
}

impl PoolBuilder {
    /// The name in ctl. By default the pool's kind.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// The user's own number, which [`owner_of`](crate::owner_of) finds from any address.
    pub fn tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }

    /// A hard limit on bytes held.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// How many bytes decay leaves the pool holding.
    pub fn floor(mut self, bytes: u64) -> Self {
        self.floor = bytes;
        self
    }

    /// How long memory stays idle before it is returned, or `None` for ever.
    pub fn decay(mut self, window: Option<Duration>) -> Self {
        self.decay = window;
        self
    }

    /// The clock by which memory decays.
    pub fn clock(mut self, clock: Arc<dyn Clock>) -> Self {
        self.clock = Some(clock);
        self
    }

    /// Settings by the pool's own ctl paths, such as `limit=1G; params.capacity=2`.
    pub fn config(mut self, config: impl Into<String>) -> Self {
        self.config = config.into();
        self
    }

    /// Makes a built-in pool with default parameters.
    pub fn kind(self, kind: PoolKind) -> Result<PoolHandle> {
        match kind {
            PoolKind::Arena => self.arena(ArenaParams::default()),
            PoolKind::Disjoint => self.disjoint(DisjointParams::default()),
            PoolKind::Proxy => self.proxy(),
        }
    }

    /// Makes an `arena` pool.
    pub fn arena(self, mut params: ArenaParams) -> Result<PoolHandle> {
        self.build(PoolKind::Arena.name(), |backing, defaults| {
            defaults.init(&arena::PARAMS, &mut params)?;
            let pool = Arena::create(backing, params)?;
            let (heap, quick) = (pool.source.large.clone(), pool.quick());
            Ok((Box::new(pool), Some(heap), quick))
        })
    }

    /// Makes a `disjoint` pool.
    pub fn disjoint(self, mut params: DisjointParams) -> Result<PoolHandle> {
        self.build(PoolKind::Disjoint.name(), |backing, defaults| {
            defaults.init(&disjoint::PARAMS, &mut params)?;
            let pool = Disjoint::create(backing, params)?;
            let quick = pool.quick();
            Ok((Box::new(pool), None, quick))
        })
    }

    /// Makes a `proxy` pool.
    pub fn proxy(self) -> Result<PoolHandle> {
        self.build(PoolKind::Proxy.name(), |backing, _| {
            Ok((Box::new(Proxy { backing }), None, Quick::NONE))
        })
    }

    /// Makes a pool of the user's own, which takes its memory from the backing that `make` is given.
    pub fn custom<P: Pool>(
        self,
        make: impl FnOnce(Arc<Backing>) -> Result<P>,
    ) -> Result<PoolHandle> {
        self.build(CUSTOM, |backing, _| {
            Ok((Box::new(make(backing)?), None, Quick::NONE))
        })
    }

    fn build(
        mut self,
        kind: &'static str,
        make: impl FnOnce(Arc<Backing>, &mut Defaults) -> Result<Parts>,
    ) -> Result<PoolHandle> {
        crate::fork::prepare_for_forks();
        let name = self.name.as_deref().unwrap_or(kind);
        let mut defaults = Defaults::of(POOL, kind, name)?.with(&self.config)?;
        defaults.init(&EARLY, &mut self.limit)?;
        // Its first call is slow, which is better here than in some later allocation.
        os::has_process_barrier();

        let backing = Arc::new(Backing::new(self.provider.clone(), name.into(), self.clock));
        backing.identity.tag.store(self.tag, Relaxed);
        backing.set_limit(self.limit);
        backing.schedule.floor.store(self.floor, Relaxed);
        backing.schedule.set_window(self.decay);
        let (pool, heap, quick) = make(backing.clone(), &mut defaults)?;
        let id = backing.identity.id();
        let front = Arc::new(Front {
            quick,
            pool,
            heap,
            backing,
            kind,
            book: Default::default(),
            recoveries: 0.into(),
        });
        let gate = Arc::new(Gate(Arc::downgrade(&front)));
        defaults.finish(&*gate)?;

        let weak = Arc::downgrade(&gate);
        let registrations = (
            self.provider.register(weak.clone()),
            usmpool_ctl::register(POOL, kind, name, id, weak),
        );
        let handle = PoolHandle::first(front, gate, registrations);
        handle.backing().identity.open(&handle);
        handle.front().follow_observer();
        Ok(handle)
    }
}
