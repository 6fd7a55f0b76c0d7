//! usmpool's own format: `a ID BYTES` and `f ID`, and what a recording adds to them.

use std::str::SplitAsciiWhitespace;

use usmpool::ctl::quote;
use usmpool::record::{FORMAT_NAME, FORMAT_VERSION};

use super::Flaw;
use super::builder::{Builder, Place};
use super::lines::{Line, lines};

pub(super) fn read(text: &str, builder: &mut Builder<'_>) -> Result<(), Flaw> {
    let mut reader = Reader {
        builder,
        recorded: false,
        complete: false,
    };
    let mut last_whole_line = 0;
    for line in lines(text, |_| true) {
        let line = line?;
        if !line.ended && reader.is_cut(line) {
            reader.builder.cut_short(line.number - 1);
            return Ok(());
        }
        reader
            .event(line.text)
            .map_err(|cause| Flaw::at(line.number, cause))?;
        if !line.ended && !reader.recorded && line.text.starts_with('a') {
            let number = line.number;
            reader.builder.note(format!("line {number} has no line end; if the trace was cut short there, its size is too small"));
        }
        last_whole_line = line.number;
    }
    if reader.recorded && !reader.complete {
        builder.cut_short(last_whole_line);
    }
    Ok(())
}

struct Reader<'a, 'b> {
    builder: &'a mut Builder<'b>,
    /// Whether the trace has a header. A recorder ends every line, and writes `end` when it stops.
    recorded: bool,
    complete: bool,
}

impl Reader<'_, '_> {
    /// Whether a last line that nothing ends is only the start of one. People leave off line ends too.
    fn is_cut(&self, line: Line<'_>) -> bool {
        if self.recorded {
            return line.text != "end";
        }
        match line.text.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            ["a" | "f"] => true,
            ["a", id] => id.parse::<u64>().is_ok(),
            ["f", id] => {
                let begun = self
                    .builder
                    .live_ids()
                    .map(|live| live.to_string())
                    .filter(|live| live.starts_with(id));
                begun
                    .map(|live| live.len())
                    .min()
                    .is_some_and(|shortest| shortest > id.len())
            }
            _ => false,
        }
    }

    fn event(&mut self, line: &str) -> Result<(), String> {
        let mut fields = Fields(line.split_ascii_whitespace());
        match fields.0.next().unwrap_or_default() {
            "a" | "A" => {
                let (id, size) = (fields.number("block id")?, fields.number("size in bytes")?);
                self.builder.allocate(id, size, fields.place()?)
            }
            "f" | "F" => self
                .builder
                .free(fields.number("block id")?, fields.place()?.stream),
            "u" => {
                let id = fields.number("block id")?;
                self.builder
                    .used(id, fields.place()?.stream.ok_or("stream=N is missing")?)
            }
            "x" if self.recorded => self
                .builder
                .refused(fields.number("size in bytes")?, fields.place()?.pool),
            "p" => {
                let number = fields.number("pool number")?;
                // What follows the name describes the recorded pool for a reader.
                let name = fields.0.next().ok_or("the pool's name is missing")?;
                self.builder.open_pool(
                    number,
                    &percent_encoding::percent_decode_str(name).decode_utf8_lossy(),
                )
            }
            "d" => self.builder.close_pool(fields.number("pool number")?),
            "end" if self.recorded => {
                self.complete = true;
                Ok(())
            }
            FORMAT_NAME if !self.recorded => match fields.number("format version")? {
                FORMAT_VERSION => {
                    self.recorded = true;
                    Ok(())
                }
                other => Err(format!(
                    "the trace has format version {other}; this usmpool reads version {FORMAT_VERSION}"
                )),
            },
            _ => Err(format!(
                "expected \"a ID BYTES\" or \"f ID\", found {}",
                quote(line)
            )),
        }
    }
}

struct Fields<'a>(SplitAsciiWhitespace<'a>);

impl Fields<'_> {
    fn number(&mut self, what: &str) -> Result<u64, String> {
        number(
            self.0
                .next()
                .ok_or_else(|| format!("the {what} is missing"))?,
            what,
        )
    }

    fn place(self) -> Result<Place, String> {
        let mut place = Place::default();
        for field in self.0 {
            match field.split_once('=') {
                Some(("align", value)) => place.align = number(value, "alignment")?,
                Some(("pool", value)) => place.pool = number(value, "pool number")?,
                Some(("stream", value)) => place.stream = Some(number(value, "stream number")?),
                _ => {
                    return Err(format!(
                        "unexpected {}: only align=N, pool=N and stream=N may follow",
                        quote(field)
                    ));
                }
            }
        }
        Ok(place)
    }
}

pub(super) fn number(text: &str, what: &str) -> Result<u64, String> {
    text.parse().map_err(|_| {
        format!(
            "the {what} must be a whole number from 0 to 2^64 - 1, not {}",
            quote(text)
        )
    })
}
