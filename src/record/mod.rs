//! Recording what pools do, as a trace that `usmpool replay` reads.

/// The first word of a recorded trace.
pub const FORMAT_NAME: &str = "usmpool-trace";
/// The version of the format, which follows its name.
pub const FORMAT_VERSION: u64 = 1;
