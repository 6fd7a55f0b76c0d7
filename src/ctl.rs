//! The control tree: statistics, settings and actions of every provider and pool, by string.
//!
//! A path is `pool.SELECTOR.TAIL` or `provider.SELECTOR.TAIL`, where the selector is a name, a kind,
//! `*` or `#ID`. [`get`], [`set`] and [`run`] act on live objects; [`configure`] and `USMPOOL_CONF`
//! give the same paths as defaults to later ones. A handle's `ctl()` takes the tail alone.

pub use usmpool_ctl::*;

/// Every readable value of every live provider and pool, as JSON. [`Tree`] serves other formats.
pub fn json() -> serde_json::Value {
    // A tree has only string keys and finite numbers, so this cannot fail.
    serde_json::to_value(Tree::snapshot()).unwrap_or_default()
}
