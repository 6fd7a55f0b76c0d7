//! Logs that name blocks by address, and may begin in the middle of a job.

use hashbrown::HashMap;
use usmpool::ctl::Bytes;

use super::builder::{Builder, Place};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Allocate,
    Free,
}

#[derive(Clone, Copy)]
pub(super) struct Record {
    pub(super) action: Action,
    pub(super) address: u64,
    pub(super) size: u64,
    pub(super) stream: u64,
}

/// One device's records, with the blocks that must have been live before the first.
#[derive(Default)]
pub(super) struct Log {
    /// For each address seen, whether it is live now.
    live: HashMap<u64, bool>,
    earlier: Vec<Record>,
    records: Vec<Record>,
}

impl Log {
    pub(super) fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub(super) fn push(&mut self, record: Record) -> Result<(), String> {
        let address = record.address;
        match (
            record.action,
            self.live.insert(address, record.action == Action::Allocate),
        ) {
            (Action::Allocate, Some(true)) => {
                return Err(format!(
                    "{address:#x} is allocated again while it is still live"
                ));
            }
            (Action::Free, Some(false)) => return Err(format!("{address:#x} is freed twice")),
            (Action::Free, None) => self.earlier.push(Record {
                action: Action::Allocate,
                ..record
            }),
            _ => {}
        }
        self.records.push(record);
        Ok(())
    }

    /// A block that is live after the last record. If no record names it, it was live throughout.
    pub(super) fn outlives(&mut self, block: Record) {
        if !self.live.contains_key(&block.address) {
            self.live.insert(block.address, true);
            self.earlier.push(block);
        }
    }

    /// Adds the log to `pool`, with block ids that `ids` keeps apart from those of other logs.
    pub(super) fn build(
        self,
        builder: &mut Builder<'_>,
        pool: u64,
        ids: &mut HashMap<(u64, u64), u64>,
    ) -> Result<(), String> {
        if !self.earlier.is_empty() {
            let bytes = Bytes(
                self.earlier
                    .iter()
                    .fold(0, |sum, block| block.size.saturating_add(sum)),
            );
            let count = self.earlier.len();
            builder.note(format!("{count} block(s) of {bytes} in all are older than the log; they are allocated first"));
        }
        for record in self.earlier.into_iter().chain(self.records) {
            let next_id = ids.len() as u64;
            let id = *ids.entry((pool, record.address)).or_insert(next_id);
            let stream = Some(record.stream);
            match record.action {
                Action::Allocate => builder.allocate(
                    id,
                    record.size,
                    Place {
                        pool,
                        stream,
                        align: 0,
                    },
                )?,
                Action::Free => builder.free(id, stream)?,
            }
        }
        Ok(())
    }
}
