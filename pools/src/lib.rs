//! usmpool's pools: `arena`, `disjoint` and `proxy`, over one address map and one slab engine.
//!
//! A call enters through a [`PoolHandle`], passes the front that all pools share (checks, stream order,
//! recovery), reaches a [`Pool`], and from there its [`Backing`] and the provider.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("usmpool needs a 64-bit target");

mod arena;
mod backing;
mod block;
mod builder;
mod classes;
mod contents;
mod decay;
mod departures;
mod detours;
mod disjoint;
mod fork;
mod front;
mod gate;
mod handle;
mod heap;
pub mod ipc;
mod keeper;
mod knobs;
mod lanes;
mod ledger;
mod lock;
mod map;
mod observer;
mod order;
mod owner;
mod pool;
mod proxy;
mod recovery;
mod slab;
mod stats;
mod upkeep;

pub use arena::ArenaParams;
pub use backing::Backing;
pub use block::Block;
pub use builder::{PoolBuilder, PoolKind};
pub use decay::{Clock, DEFAULT_DECAY, Idleness, ManualClock, Sweep};
pub use disjoint::{DisjointParams, SharedLimit};
pub use handle::PoolHandle;
pub use lanes::lane_count;
pub use ledger::PEAK_SLACK;
pub use map::MAX_NESTING;
pub use observer::{Observer, PoolInfo, observe_all};
pub use order::{Capture, MAX_STREAMS};
pub use owner::{Lookup, Owner, free, lookup, owner_of};
pub use pool::{Pool, Range};
pub use stats::{BucketStats, Leak, PoolStats};
