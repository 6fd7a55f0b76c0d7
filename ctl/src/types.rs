//! Markers that tie a [`Type`] to the Rust type that a table's closures see.

use std::time::Duration;

use crate::{Type, Value};

/// A ctl type together with its Rust representation.
pub trait Typed: Clone + Send + Sync + 'static {
    /// What getters return and setters take.
    type Rust;
    /// The ctl type.
    fn ty(&self) -> Type;
    /// Converts a getter's result.
    fn wrap(&self, rust: Self::Rust) -> Value;
    /// Converts a parsed value for a setter.
    fn extract(&self, value: Value) -> Option<Self::Rust>;
}

macro_rules! marker {
    ($(#[$doc:meta])* $name:ident, $variant:ident, $rust:ty) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl Typed for $name {
            type Rust = $rust;
            fn ty(&self) -> Type {
                Type::$variant
            }
            fn wrap(&self, rust: $rust) -> Value {
                Value::$variant(rust)
            }
            fn extract(&self, value: Value) -> Option<$rust> {
                match value {
                    Value::$variant(rust) => Some(rust),
                    _ => None,
                }
            }
        }
    };
}

marker!(
    /// On or off, as `bool`.
    Bool, Bool, bool
);
marker!(
    /// A number of things, as `u64`.
    Count, Count, u64
);
marker!(
    /// A number of bytes, as `u64`.
    Size, Size, u64
);
marker!(
    /// A length of time, as [`Duration`].
    Time, Duration, Duration
);
marker!(
    /// Free text, as `String`.
    Text, Text, String
);

/// The inner type or `none`, as an `Option`: `Optional(Size)`.
#[derive(Clone, Copy, Debug)]
pub struct Optional<K>(pub K);

impl<K: Typed> Typed for Optional<K> {
    type Rust = Option<K::Rust>;
    fn ty(&self) -> Type {
        Type::Optional(Box::new(self.0.ty()))
    }
    fn wrap(&self, rust: Self::Rust) -> Value {
        rust.map_or(Value::None, |rust| self.0.wrap(rust))
    }
    fn extract(&self, value: Value) -> Option<Self::Rust> {
        match value {
            Value::None => Some(None),
            value => self.0.extract(value).map(Some),
        }
    }
}

/// One of a few named values: `Choice(&[("on", Mode::On), ("off", Mode::Off)])`.
#[derive(Clone, Copy, Debug)]
pub struct Choice<E: 'static>(pub &'static [(&'static str, E)]);

impl<E: Copy + PartialEq + Sync> Typed for Choice<E> {
    type Rust = E;
    fn ty(&self) -> Type {
        Type::Choice(self.0.iter().map(|(name, _)| *name).collect())
    }
    fn wrap(&self, rust: E) -> Value {
        let found = self.0.iter().find(|(_, choice)| *choice == rust);
        found.map_or(Value::None, |(name, _)| Value::Text((*name).to_owned()))
    }
    fn extract(&self, value: Value) -> Option<E> {
        self.0
            .iter()
            .find(|(name, _)| Some(*name) == value.as_str())
            .map(|(_, choice)| *choice)
    }
}
