//! Copies the concurrent parts of usmpool, with loom's primitives in place of the standard ones and
//! small constants in place of large. The sources carry no trace of loom, and can't drift from the
//! models: an edit that no longer applies fails the build.

use std::path::Path;

/// A source file, the name of its copy, and the edits.
type Copy = (
    &'static str,
    &'static str,
    &'static [(&'static str, &'static str)],
);

const COPIES: [Copy; 4] = [
    ("providers/src/budget/ledger.rs", "ledger.rs", &[]),
    (
        "pools/src/lock/mod.rs",
        "lock.rs",
        &[
            ("mod seat;", r#"mod seat { include!("seat.rs"); }"#),
            ("not(miri)", "any()"),
            ("const fn new", "fn new"),
            ("FIRST_STREAK: u32 = 1 << 10", "FIRST_STREAK: u32 = 1"),
            ("use crossbeam_utils::", "use crate::shim::"),
            ("use usmpool_providers::", "use crate::shim::"),
            (
                "std::thread::sleep(Duration::from_micros(50))",
                "self.backoff.snooze()",
            ),
            ("#[cfg(test)]", "#[cfg(any())]"),
        ],
    ),
    (
        "pools/src/lock/seat.rs",
        "seat.rs",
        &[
            ("thread_local!", "crate::shim::thread_locals!"),
            ("not(miri)", "any()"),
            ("const { Cell", "{ Cell"),
            (
                "static VACANT: Mutex<Vec<&'static Seat>> = Mutex::new(Vec::new());",
                "loom::lazy_static! { static ref VACANT: Mutex<Vec<&'static Seat>> = Mutex::default(); }",
            ),
        ],
    ),
    (
        "pools/src/map/zone.rs",
        "zone.rs",
        &[
            ("ZONE_BITS: u32 = 32", "ZONE_BITS: u32 = 6"),
            ("COARSE_BITS: u32 = 22", "COARSE_BITS: u32 = 5"),
            ("FINE_BITS: u32 = 16", "FINE_BITS: u32 = 4"),
            ("pub(super) struct", "#[derive(Default)] pub(super) struct"),
            (
                "unsafe { Box::<Self>::new_zeroed().assume_init() }",
                "Box::<Self>::default()",
            ),
        ],
    ),
];

fn main() {
    let out = std::env::var_os("OUT_DIR").expect("cargo sets it");
    for (source, name, edits) in COPIES {
        let source = format!("../../{source}");
        println!("cargo::rerun-if-changed={source}");
        let mut text = std::fs::read_to_string(&source).expect(&source);
        for (old, new) in [("std::sync::", "crate::shim::"), ("//!", "//")]
            .iter()
            .chain(edits)
        {
            assert!(text.contains(old), "{source} no longer has {old:?}");
            text = text.replace(old, new);
        }
        std::fs::write(Path::new(&out).join(name), text).expect(name);
    }
}
