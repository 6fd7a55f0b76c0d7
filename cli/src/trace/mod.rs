//! Allocation traces: reading the formats, and the dense form that a replay runs.

mod builder;
mod by_address;
mod error;
mod lines;
mod pickle;
mod rmm;
mod snapshot;
mod text;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use builder::Builder;
use error::Flaw;
pub use error::TraceError;
use usmpool::ctl::Bytes;

/// The longest line of a text trace.
pub const MAX_LINE_BYTES: usize = 64 << 10;
/// The largest trace file.
pub const MAX_FILE_BYTES: u64 = 8 << 30;
/// The most that is read from a gzip stream or a pipe, whose length is not known beforehand.
pub const MAX_STREAM_BYTES: u64 = 1 << 30;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// What an event does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Allocates the block in `slot`.
    Allocate,
    /// Frees the block in `slot`.
    Free,
    /// Notes that the route's stream uses the block in `slot`.
    Use,
    /// The recorded pool was destroyed. Its blocks have been freed.
    Close,
    /// The allocation or the free of a block of no bytes.
    Nothing,
}

/// One step of a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The size of the block, for its free too.
    pub size: u64,
    /// Where the replay keeps the block's address: below [`Trace::slots`], and reused after a free.
    pub slot: u32,
    /// An index into [`Trace::routes`].
    pub route: u16,
    /// What happens.
    pub op: Op,
}

/// What many events have in common.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Route {
    /// The pool, below [`Trace::pools`].
    pub pool: usize,
    /// The stream, below [`Trace::streams`].
    pub stream: Option<usize>,
    /// The alignment, or 0 for the default.
    pub align: u64,
}

/// A checked trace: every free has its allocation before it, and every index is in range.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    events: Vec<Event>,
    routes: Vec<Route>,
    slots: usize,
    pools: usize,
    streams: usize,
    peak_live: u64,
    peak_event: usize,
    notes: Vec<String>,
}

impl Trace {
    /// Reads a trace file in any of the formats, plain or gzip.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        Self::open_only(path, None)
    }

    /// Like [`Trace::open`], but keeps only the recorded pools or devices named `only`.
    pub fn open_only(path: impl AsRef<Path>, only: Option<&str>) -> Result<Self, TraceError> {
        let path = path.as_ref();
        let trace = read_file(path).and_then(|bytes| decode(&bytes, only));
        trace.map_err(|flaw| flaw.in_file(&path.display().to_string()))
    }

    /// Reads the contents of a trace file. `name` is for messages.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, TraceError> {
        decode(bytes, None).map_err(|flaw| flaw.in_file(name))
    }

    /// The events, in order.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// The routes that events refer to.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// The most blocks that are live at once.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The most pools that exist at once.
    pub fn pools(&self) -> usize {
        self.pools
    }

    /// The number of streams.
    pub fn streams(&self) -> usize {
        self.streams
    }

    /// The most bytes that are live at once, as requested.
    pub fn peak_live(&self) -> u64 {
        self.peak_live
    }

    /// The number of events after which the peak is first reached.
    pub fn peak_event(&self) -> usize {
        self.peak_event
    }

    /// What the user should know of how the file was read: that it was cut short, for one.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>, Flaw> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    if length > MAX_FILE_BYTES {
        let most = Bytes(MAX_FILE_BYTES);
        return Err(format!(
            "the file is {}; the most that is read is {most}",
            Bytes(length)
        )
        .into());
    }
    let mut bytes = Vec::new();
    bytes
        .try_reserve_exact(length as usize)
        .map_err(io::Error::from)?;
    read_within(file, length.max(MAX_STREAM_BYTES), &mut bytes)?;
    Ok(bytes)
}

fn read_within(source: impl Read, limit: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
    if source.take(limit + 1).read_to_end(bytes)? as u64 > limit {
        return Err(io::Error::other(format!(
            "the trace is over {}, the most that is read from gzip or a pipe; a plain file may be {}",
            Bytes(limit),
            Bytes(MAX_FILE_BYTES)
        )));
    }
    Ok(())
}

fn decode(bytes: &[u8], only: Option<&str>) -> Result<Trace, Flaw> {
    let mut builder = Builder::new(only);
    let mut unpacked = Vec::new();
    let mut cut = false;
    let mut bytes = bytes;
    if bytes.starts_with(&GZIP_MAGIC) {
        match read_within(
            flate2::bufread::MultiGzDecoder::new(bytes),
            MAX_STREAM_BYTES,
            &mut unpacked,
        ) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && !unpacked.is_empty() => {
                cut = true
            }
            Err(error) => return Err(format!("gzip: {error}").into()),
            Ok(()) => {}
        }
        bytes = &unpacked;
    }
    if pickle::is_pickle(bytes) {
        snapshot::read(bytes, &mut builder)?;
    } else {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut text = &*text;
        if cut {
            text = &text[..text.rfind('\n').map_or(0, |end| end + 1)];
            builder.cut_short(text.lines().count());
        }
        if rmm::is_log(text) {
            rmm::read(text, &mut builder)?
        } else {
            text::read(text, &mut builder)?
        }
    }
    builder.finish()
}
