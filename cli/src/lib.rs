//! What the `usmpool` command is made of, for benchmarks, tests and fuzz targets too.

pub mod replay;
pub mod report;
pub mod trace;

/// A user's text with its control characters escaped, so that it cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let escape = |c: char| {
        if c.is_control() {
            c.escape_default().to_string()
        } else {
            c.into()
        }
    };
    text.chars().map(escape).collect()
}

/// A count with its thousands marked: `91,291`.
pub fn grouped(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}
