//! usmpool's concurrent parts under every interleaving. `build.rs` makes the copies that run here.

mod address_map;
mod budget;
mod lanes;
mod shim;

#[allow(
    dead_code,
    unused_imports,
    clippy::all,
    reason = "linted where they come from"
)]
mod copied {
    pub mod ledger {
        include!(concat!(env!("OUT_DIR"), "/ledger.rs"));
    }
    pub mod lock {
        include!(concat!(env!("OUT_DIR"), "/lock.rs"));
    }
}

// What the copies use of their own crate, apart from primitives.
use shim::{fork, owner};

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.max_branches = 10_000;
    builder.check(model);
}
