//! What the `usmpool` command is made of, for benchmarks, tests and fuzz targets too.

pub mod replay;
pub mod report;
pub mod trace;

/// How much of a user's text a message shows.
const MAX_QUOTED_CHARS: usize = 80;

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

/// The start of a user's text, in quotes.
fn quoted(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// A count with its thousands marked: `91,291`.
pub fn grouped(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}
