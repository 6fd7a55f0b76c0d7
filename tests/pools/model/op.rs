//! The steps of a test, decoded from bytes so that proptest and libFuzzer can both make them.

use usmpool::sim::SimCall;
use usmpool_rig::Famine;

use super::Starvation;

pub const STREAMS: usize = 4;

const STREAM_CALLS: [SimCall; 4] = [
    SimCall::Record,
    SimCall::Query,
    SimCall::HostWait,
    SimCall::StreamWait,
];

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub size: u64,
    pub align: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Suspension {
    pub discard: bool,
    pub frees: u8,
    /// Which memory call fails in suspending, and which in resuming. Zero is none.
    pub fail_nth: [u8; 2],
    /// Whether the first try to resume finds half of the memory gone.
    pub is_short: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Graph {
    pub request: Request,
    pub stream: usize,
    /// A live block that is freed during the capture.
    pub input: Option<usize>,
    /// Whether one of its blocks stays live.
    pub has_output: bool,
    /// Whether it opens the last capture again.
    pub shares_memory: bool,
}

/// A `block` picks one of the live blocks, modulo their number.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Allocate(Request),
    /// Asks whether it fits first.
    AllocateIfFits {
        size: u64,
    },
    AllocateMany {
        count: u8,
        size: u64,
    },
    AllocateZeroed(Request),
    Reallocate {
        block: usize,
        size: u64,
    },
    Free {
        block: usize,
    },
    FreeMany {
        count: u8,
        stride: usize,
    },
    FreeByAddress {
        block: usize,
    },
    FreeInterior {
        block: usize,
        offset: u64,
    },
    FreeInOtherPool {
        block: usize,
    },
    FreeAgain {
        which: usize,
    },
    AllocateOn {
        request: Request,
        stream: usize,
    },
    /// As on an error path: no kernel uses the block.
    AllocateUnused {
        request: Request,
        stream: usize,
    },
    AllocateWithEvents {
        request: Request,
        stream: usize,
    },
    UseOn {
        block: usize,
        stream: usize,
    },
    FreeOn {
        block: usize,
        stream: usize,
    },
    FreeAfter {
        block: usize,
    },
    Finish {
        stream: usize,
    },
    Retire {
        stream: usize,
    },
    WaitForPending,
    MaxPending {
        bytes: u64,
    },
    Capture(Graph),
    /// `age` counts back from the newest.
    ReleaseCapture {
        age: usize,
    },
    Trim {
        keep: u64,
    },
    Release {
        bytes: u64,
    },
    Reserve {
        bytes: u64,
    },
    Limit {
        bytes: Option<u64>,
        of_provider: bool,
    },
    /// With `squeeze`, the pool's limit also falls to what it holds.
    Overflow {
        bytes: u64,
        squeeze: bool,
    },
    MoveBack {
        fail_nth: u8,
    },
    /// Suspends the pool, frees some blocks, and resumes it.
    Suspend(Suspension),
    /// Another thread takes the next few steps.
    ChangeThread {
        steps: u8,
    },
    ResetPeaks,
    Statistics,
    StarveHost(Starvation),
    Wait {
        seconds: u8,
    },
    Fail {
        nth: u8,
        out_of_memory: bool,
    },
    /// The next few calls of one sort to a stream or an event fail.
    FailStreamCall {
        call: SimCall,
        times: u8,
    },
}

impl Op {
    pub const BYTES: usize = 6;

    /// Sizes are log-uniform below `2^size_bits`, and often next to a power of two.
    pub fn decode([code, a, b, c, d, e]: [u8; Self::BYTES], size_bits: u32) -> Self {
        let power = 1u64 << (u32::from(a) % size_bits);
        let size = match b % 8 {
            0 => power,
            1 => power + 1,
            2 => power * 2 - 1,
            _ => power + power * u64::from(u16::from_le_bytes([b, c])) / 65536,
        };
        let align = if d < 160 { 0 } else { 1 << (d % 23) };
        let request = Request { size, align };
        let (block, stream) = (
            usize::from(u16::from_le_bytes([d, c])),
            usize::from(e) % STREAMS,
        );
        let yes = e % 2 == 0;
        let starve = |calls, allowed: u8, failing| {
            let allowed = allowed.into();
            let famine = Famine { allowed, failing };
            Self::StarveHost(Starvation { calls, famine })
        };
        match code % 64 {
            0 if code == 64 => Self::AllocateIfFits { size },
            0..=7 => Self::Allocate(request),
            8 => Self::Overflow {
                bytes: (u64::from(c) << size_bits) / 32,
                squeeze: d % 4 > 0,
            },
            9 => Self::AllocateUnused { request, stream },
            10..=12 => starve(1, d % 8 * (e % 3), usize::MAX),
            13..=14 => Self::AllocateMany {
                count: e,
                size: size.min(power % 65521),
            },
            15 => Self::AllocateZeroed(request),
            16..=17 => Self::Reallocate { block, size },
            18..=25 => Self::Free { block },
            26 => Self::MoveBack {
                fail_nth: a % 16 * (e % 2),
            },
            27 => Self::Suspend(Suspension {
                discard: e % 4 == 0,
                frees: d % 4,
                fail_nth: [a % 32 * (e >> 2 & 1), b % 32 * (e >> 3 & 1)],
                is_short: c % 2 == 0,
            }),
            28..=30 => Self::FreeMany {
                count: e,
                stride: block,
            },
            31 => Self::FreeByAddress { block },
            32 => Self::FreeInterior {
                block,
                offset: size,
            },
            33 => Self::FreeInOtherPool { block },
            34 => Self::FreeAgain { which: block },
            35..=40 => Self::AllocateOn { request, stream },
            41 => Self::AllocateWithEvents { request, stream },
            42..=43 => Self::UseOn { block, stream },
            44..=49 => Self::FreeOn { block, stream },
            50..=51 => Self::FreeAfter { block },
            52 if code == 116 => Self::WaitForPending,
            52 => Self::Finish { stream },
            53 => Self::Retire { stream },
            54 => Self::Capture(Graph {
                request,
                // An out-of-order stream has no graphs.
                stream: stream % 3,
                input: (code >= 64 && e & 4 != 0).then_some(block),
                has_output: code >= 64 && e & 8 != 0,
                shares_memory: code >= 64 && e & 16 != 0,
            }),
            55 => Self::ReleaseCapture {
                age: usize::from(code / 64),
            },
            56 => Self::Trim {
                keep: if yes { 0 } else { size },
            },
            57 => Self::Release { bytes: size },
            58 => Self::Reserve { bytes: size },
            59 => Self::Limit {
                bytes: (d % 4 > 0).then_some((u64::from(c) << size_bits) / 64),
                of_provider: yes,
            },
            60 if code == 124 => Self::MaxPending { bytes: size },
            60 if yes => Self::ResetPeaks,
            60 => Self::Statistics,
            61 if code == 125 => Self::ChangeThread { steps: e % 16 },
            61 => Self::Wait { seconds: e % 16 },
            _ if code == 127 => starve(c % 32, d % 8, if yes { 1 } else { usize::MAX }),
            _ if code == 126 => Self::FailStreamCall {
                call: STREAM_CALLS[usize::from(d) % STREAM_CALLS.len()],
                times: e % 3 + 1,
            },
            _ => Self::Fail {
                nth: d % 6 + 1,
                out_of_memory: yes,
            },
        }
    }

    pub fn decode_all(bytes: &[u8], size_bits: u32) -> impl Iterator<Item = Self> {
        let (steps, _) = bytes.as_chunks();
        steps.iter().map(move |&step| Self::decode(step, size_bits))
    }
}
