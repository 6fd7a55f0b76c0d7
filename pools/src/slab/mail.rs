//! Blocks freed in another lane than their own go home in batches.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Release;

use super::cache::{Cache, Parcel, Posted};
use crate::Backing;
use crate::lanes::Lane;

const BATCH_BLOCKS: usize = 64;
const BATCH_BYTES: u64 = 256 << 10;
/// A lane that lets more than this pile up is asleep, so the sender empties its inbox for it.
const INBOX_BLOCKS: usize = 8192;
const INBOX_BYTES: u64 = 4 << 20;
/// The most that a lane's mail holds, but for the last block.
pub(super) const MAIL_BYTES: u64 = INBOX_BYTES + 2 * BATCH_BYTES;

/// Tells a lane that others will change the states of its blocks. Until then it uses no atomics on them.
#[cold]
pub(super) fn announce(lane: &Lane) {
    lane.cache.visit().shared = true;
    lane.mail.announced.store(true, Release);
}

impl Parcel {
    #[inline]
    fn add(&mut self, posted: Posted) {
        self.bytes += u64::from(posted.size);
        self.blocks.push(posted);
    }

    fn clear(&mut self) {
        self.blocks.clear();
        self.bytes = 0;
    }
}

impl Cache {
    /// Puts a block in the outbox. Returns the homes of the lanes whose inboxes have overflowed.
    #[inline]
    pub(super) fn post(&mut self, posted: Posted, backing: &Backing) -> Vec<u64> {
        self.outbox.add(posted);
        if self.outbox.blocks.len() < BATCH_BLOCKS && self.outbox.bytes < BATCH_BYTES {
            return Vec::new();
        }
        self.send(backing)
    }

    /// Empties the outbox. Returns the homes of the lanes whose inboxes have overflowed.
    pub(super) fn send(&mut self, backing: &Backing) -> Vec<u64> {
        let mut overflowing = Vec::new();
        self.outbox
            .blocks
            .sort_unstable_by_key(|posted| posted.home);
        for batch in self
            .outbox
            .blocks
            .chunk_by(|one, other| one.home == other.home)
        {
            let Some(lane) = backing.lanes.named(batch[0].home) else {
                continue;
            };
            let mut inbox = lane.mail.inbox.lock();
            inbox.blocks.extend_from_slice(batch);
            inbox.bytes += batch
                .iter()
                .map(|posted| u64::from(posted.size))
                .sum::<u64>();
            if inbox.blocks.len() > INBOX_BLOCKS || inbox.bytes > INBOX_BYTES {
                overflowing.push(batch[0].home);
            }
        }
        self.outbox.clear();
        overflowing
    }

    /// Shelves what other lanes have sent to `lane`, whose cache this is.
    pub(super) fn collect(&mut self, lane: &Lane, backing: &Backing) {
        if !self.shared {
            return;
        }
        let mut parcel = std::mem::replace(
            &mut *lane.mail.inbox.lock(),
            std::mem::take(&mut self.spare),
        );
        for posted in &parcel.blocks {
            self.shelve(posted.class as usize, posted.block, backing.identity);
        }
        parcel.clear();
        self.spare = parcel;
    }
}
