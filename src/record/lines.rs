//! Turns what pools do into the lines of a trace.

use std::collections::HashMap;
use std::fmt::{Result, Write};

use usmpool_pools::PoolInfo;
use usmpool_providers::Address;

/// A recorded name is cut to this many characters, which keeps its line short.
const MAX_NAME_CHARS: usize = 200;

struct Pool {
    number: u64,
    blocks: HashMap<Address, u64>,
}

/// Pools, streams and blocks are numbered in order of appearance, so no address reaches the file.
#[derive(Default)]
pub(super) struct Lines {
    /// Whole lines that are not written yet.
    pub(super) text: String,
    pools: HashMap<u64, Pool>,
    streams: HashMap<u64, usize>,
    pools_seen: u64,
    blocks_seen: u64,
}

impl Lines {
    pub(super) fn allocated(
        &mut self,
        pool: &PoolInfo<'_>,
        address: Address,
        size: u64,
        align: u64,
        stream: Option<u64>,
    ) -> Result {
        let id = self.blocks_seen;
        self.blocks_seen += 1;
        let pool = self.declare(pool)?;
        pool.blocks.insert(address, id);
        let number = pool.number;
        write!(self.text, "a {id} {size}")?;
        self.end_line(align, number, stream)
    }

    /// A block from before the recording, or a bad free, leaves no line.
    pub(super) fn freed(&mut self, pool: u64, address: Address, stream: Option<u64>) -> Result {
        let Some(id) = self
            .pools
            .get_mut(&pool)
            .and_then(|pool| pool.blocks.remove(&address))
        else {
            return Ok(());
        };
        write!(self.text, "f {id}")?;
        self.end_line(0, 0, stream)
    }

    pub(super) fn used(&mut self, pool: u64, address: Address, stream: u64) -> Result {
        let Some(id) = self
            .pools
            .get(&pool)
            .and_then(|pool| pool.blocks.get(&address))
        else {
            return Ok(());
        };
        write!(self.text, "u {id}")?;
        self.end_line(0, 0, Some(stream))
    }

    pub(super) fn refused(&mut self, pool: &PoolInfo<'_>, size: u64, align: u64) -> Result {
        let number = self.declare(pool)?.number;
        write!(self.text, "x {size}")?;
        self.end_line(align, number, None)
    }

    /// Blocks that were still live go with their pool.
    pub(super) fn destroyed(&mut self, pool: u64) -> Result {
        let Some(pool) = self.pools.remove(&pool) else {
            return Ok(());
        };
        let mut leaked: Vec<_> = pool.blocks.into_values().collect();
        leaked.sort_unstable();
        leaked
            .into_iter()
            .try_for_each(|id| writeln!(self.text, "f {id}"))?;
        writeln!(self.text, "d {}", pool.number)
    }

    /// A recording of nothing stays empty, and so leaves an older file alone.
    pub(super) fn end(&mut self) -> Result {
        if self.pools_seen > 0 {
            self.text.write_str("end\n")
        } else {
            Ok(())
        }
    }

    fn declare(&mut self, label: &PoolInfo<'_>) -> std::result::Result<&mut Pool, std::fmt::Error> {
        let number = self.pools_seen;
        if !self.pools.contains_key(&label.id) {
            self.pools_seen += 1;
            writeln!(
                self.text,
                "p {number} {} {}",
                word(label.name),
                word(label.kind)
            )?;
        }
        Ok(self.pools.entry(label.id).or_insert_with(|| Pool {
            number,
            blocks: HashMap::new(),
        }))
    }

    fn end_line(&mut self, align: u64, pool: u64, stream: Option<u64>) -> Result {
        if align != 0 {
            write!(self.text, " align={align}")?;
        }
        if pool != 0 {
            write!(self.text, " pool={pool}")?;
        }
        if let Some(stream) = stream {
            let next = self.streams.len();
            write!(
                self.text,
                " stream={}",
                self.streams.entry(stream).or_insert(next)
            )?;
        }
        self.text.write_char('\n')
    }
}

/// A user's name as one field of a line.
fn word(name: &str) -> String {
    const ESCAPED: &percent_encoding::AsciiSet =
        &percent_encoding::CONTROLS.add(b' ').add(b'#').add(b'%');
    let name: String = if name.is_empty() {
        "-".into()
    } else {
        name.chars().take(MAX_NAME_CHARS).collect()
    };
    percent_encoding::utf8_percent_encode(&name, ESCAPED).to_string()
}
