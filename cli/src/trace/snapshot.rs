//! PyTorch's memory snapshots, as `torch.cuda.memory._dump_snapshot` writes them.

use std::collections::BTreeMap;

use super::builder::Builder;
use super::by_address::{Action, Log, Record};
use super::pickle::{Pickle, Value};

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "device_traces", "action", "addr", "size", "stream", "alloc", "free_requested", "free_completed", "oom",
    "segments", "device", "blocks", "address", "requested_size", "state", "inactive",
];

#[derive(Default)]
struct Device {
    log: Log,
    refusals: Vec<u64>,
}

struct Snapshot {
    pickle: Pickle,
    /// A pickle can list one history many times; this many more entries make it too long to be real.
    allowance: std::cell::Cell<usize>,
}

pub(super) fn read(bytes: &[u8], builder: &mut Builder<'_>) -> Result<(), String> {
    let snapshot = Snapshot {
        pickle: Pickle::read(bytes, WORDS)?,
        allowance: bytes.len().into(),
    };
    let root = snapshot.pickle.root;
    if snapshot.pickle.field(root, "device_traces").is_none() {
        return Err(
            "the pickle is not a PyTorch memory snapshot: it has no \"device_traces\"".to_owned(),
        );
    }
    let mut devices = BTreeMap::new();
    for (number, &history) in (0..).zip(snapshot.list(root, "device_traces")?) {
        let device = snapshot
            .history(history)
            .map_err(|cause| format!("device {number}, {cause}"))?;
        devices.insert(number, device);
    }
    if devices.values().all(|device| device.log.is_empty()) {
        builder.note(
            "the snapshot has no history, only its live blocks: call torch.cuda.memory._record_memory_history() before the job"
                .to_owned(),
        );
    }
    for &segment in snapshot.list(root, "segments")? {
        let device = devices
            .entry(snapshot.int(segment, "device").unwrap_or(0))
            .or_default();
        snapshot
            .live_blocks(segment, &mut device.log)
            .map_err(|cause| format!("a segment: {cause}"))?;
    }

    for (number, device) in devices
        .into_iter()
        .filter(|(_, device)| !device.log.is_empty())
    {
        builder.open_pool(number, &format!("cuda:{number}"))?;
        device
            .refusals
            .iter()
            .try_for_each(|&size| builder.refused(size, number))?;
        device.log.build(builder, number)?;
    }
    Ok(())
}

impl Snapshot {
    fn history(&self, history: Value) -> Result<Device, String> {
        let entries = self.items(history)?;
        // A block that other streams used is free for reuse only once their work has completed.
        let has_completions = entries
            .iter()
            .any(|&entry| self.word(entry, "action") == Some("free_completed"));
        let free = if has_completions {
            "free_completed"
        } else {
            "free_requested"
        };
        let mut device = Device::default();
        for (index, &entry) in entries.iter().enumerate() {
            self.entry(entry, free, &mut device)
                .map_err(|cause| format!("entry {index}: {cause}"))?;
        }
        Ok(device)
    }

    fn entry(&self, entry: Value, free: &str, device: &mut Device) -> Result<(), String> {
        let action = match self.word(entry, "action") {
            Some("alloc") => Action::Allocate,
            Some(word) if word == free => Action::Free,
            Some("oom") => {
                return self
                    .int(entry, "size")
                    .map(|size| device.refusals.push(size));
            }
            _ => return Ok(()),
        };
        let (address, size) = (self.int(entry, "addr")?, self.int(entry, "size")?);
        device.log.push(Record {
            action,
            address,
            size,
            stream: self.int(entry, "stream").unwrap_or(0),
        })
    }

    /// The history is a ring buffer, so blocks that live long, like a model's weights, are only here.
    fn live_blocks(&self, segment: Value, log: &mut Log) -> Result<(), String> {
        let mut address = self.int(segment, "address")?;
        let stream = self.int(segment, "stream").unwrap_or(0);
        for &block in self.list(segment, "blocks")? {
            let rounded = self.int(block, "size")?;
            if self.word(block, "state") != Some("inactive") {
                let size = self.int(block, "requested_size").unwrap_or(rounded);
                log.outlives(Record {
                    action: Action::Allocate,
                    address,
                    size,
                    stream,
                });
            }
            address = address.wrapping_add(rounded);
        }
        Ok(())
    }

    fn list(&self, dict: Value, key: &str) -> Result<&[Value], String> {
        self.items(self.pickle.field(dict, key).unwrap_or(Value::Other))
    }

    fn items(&self, list: Value) -> Result<&[Value], String> {
        let items = self.pickle.items(list);
        let left = self
            .allowance
            .get()
            .checked_sub(items.len())
            .ok_or("the same list is repeated too often")?;
        self.allowance.set(left);
        Ok(items)
    }

    fn word(&self, dict: Value, key: &str) -> Option<&'static str> {
        self.pickle.word(self.pickle.field(dict, key)?)
    }

    fn int(&self, dict: Value, key: &str) -> Result<u64, String> {
        match self.pickle.field(dict, key) {
            Some(Value::Int(number)) => Ok(number),
            _ => Err(format!("{key:?} is missing, or is not a 64-bit number")),
        }
    }
}
