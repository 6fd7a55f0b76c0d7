//! The lines of a text trace.

use memchr::{memchr2, memchr3};

use super::{Flaw, MAX_LINE_BYTES};

/// A line that is neither blank nor a comment.
#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    pub(super) number: usize,
    /// Without a trailing comment or surrounding space.
    pub(super) text: &'a str,
    /// False for a last line that nothing ends, which may have been cut.
    pub(super) ended: bool,
}

/// A comment begins at a `#`, and `comment` says whether the text from there on is one.
pub(super) fn lines(
    text: &str,
    comment: fn(&str) -> bool,
) -> impl Iterator<Item = Result<Line<'_>, Flaw>> {
    let mut rest = text;
    let mut number = 0;
    std::iter::from_fn(move || {
        while !rest.is_empty() {
            number += 1;
            let window = &rest.as_bytes()[..rest.len().min(MAX_LINE_BYTES + 1)];
            let first = memchr3(b'\n', b'\r', b'#', window);
            let hash = first.filter(|&first| window[first] == b'#');
            let end = hash.map_or(first, |_| memchr2(b'\n', b'\r', window));
            if end.is_none() && rest.len() > MAX_LINE_BYTES {
                rest = "";
                return Some(Err(Flaw::at(
                    number,
                    format!("the line is longer than {MAX_LINE_BYTES} bytes"),
                )));
            }
            let (line, after) = rest.split_at(end.unwrap_or(rest.len()));
            rest = after
                .strip_prefix("\r\n")
                .or(after.get(1..))
                .unwrap_or_default();
            let length = hash
                .filter(|&hash| comment(&line[hash..]))
                .unwrap_or(line.len());
            // Files joined with `cat` have a byte-order mark at each seam.
            let text = line[..length].trim_start_matches('\u{feff}').trim_ascii();
            if !text.is_empty() {
                return Some(Ok(Line {
                    number,
                    text,
                    ended: end.is_some(),
                }));
            }
        }
        None
    })
}
