"""Writes the snapshot samples: a made-up job, laid out as PyTorch lays out its own."""

import pickle
from pathlib import Path

MIB = 1 << 20
BASE = 0x7F00_0000_0000
FRAMES = [{"filename": "train.py", "line": 7, "name": "step"}]


def entry(action, offset, size, stream=0):
    fields = {"action": action, "addr": BASE + offset, "size": size, "stream": stream}
    return {**fields, "time_us": 1.5, "frames": FRAMES}


def block(offset, size, requested, state):
    fields = {"address": BASE + offset, "size": size, "requested_size": requested}
    return {**fields, "state": state, "frames": FRAMES}


def segment(device, blocks):
    fields = {"device": device, "address": BASE, "stream": 0, "segment_pool_id": (0, 0)}
    return {**fields, "is_expandable": False, "blocks": blocks}


# 8 MiB of weights are in no entry, and the ring buffer has lost the allocation of 4 MiB.
history = [
    entry("segment_alloc", 0, 32 * MIB),
    entry("alloc", 12 * MIB, 2 * MIB),
    entry("free_requested", 8 * MIB, 4 * MIB),
    entry("alloc", 14 * MIB, 1000, stream=-2),
    entry("free_completed", 8 * MIB, 4 * MIB),
    entry("free_requested", 12 * MIB, 2 * MIB),
    entry("free_completed", 12 * MIB, 2 * MIB),
    {"action": "oom", "device_free": 0, "size": 90 << 30, "stream": 0, "frames": []},
]
blocks = [
    block(0, 8 * MIB, 8 * MIB, "active_allocated"),
    block(8 * MIB, 6 * MIB, 0, "inactive"),
    block(14 * MIB, 1024, 1000, "active_allocated"),
]
snapshot = {
    "segments": [
        segment(0, blocks),
        segment(2, [block(0, 512, 300, "active_allocated")]),
    ],
    "device_traces": [history, [], [entry("alloc", 0, 300)]],
    "allocator_settings": {"max_split_size": -1, "roundup_power2_divisions": {"1": 0}},
}
for protocol in (2, 4):
    path = Path(__file__).with_name(f"snapshot-protocol{protocol}.pickle")
    path.write_bytes(pickle.dumps(snapshot, protocol))
