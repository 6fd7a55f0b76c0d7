//! Any bytes as a trace file. A trace that is accepted must be one that a replay can trust.
#![no_main]

use usmpool_cli::trace::{Op, Trace};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let trace = match Trace::parse("input", bytes) {
        Ok(trace) => trace,
        Err(error) => return assert!(error.to_string().contains("input")),
    };
    let (mut slots, mut live, mut peak) = (vec![None; trace.slots()], 0u64, 0);
    for event in trace
        .events()
        .iter()
        .filter(|event| event.op != Op::Nothing)
    {
        let (route, slot) = (
            trace.routes()[usize::from(event.route)],
            event.slot as usize,
        );
        assert!(route.pool < trace.pools() && route.stream.is_none_or(|it| it < trace.streams()));
        match event.op {
            Op::Allocate => {
                assert_eq!(slots[slot].replace(event.size), None);
                live += event.size;
                peak = peak.max(live);
            }
            Op::Free => {
                assert_eq!(slots[slot].take(), Some(event.size));
                live -= event.size;
            }
            Op::Use => assert!(slots[slot].is_some()),
            Op::Close | Op::Nothing => {}
        }
    }
    assert_eq!(trace.peak_live(), peak);
});
