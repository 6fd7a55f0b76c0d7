//! The memory that `arena` holds on the six PyTorch traces, and its provider calls. None is a timing.

use std::sync::LazyLock;

use usmpool_cli::replay::{Pass, Replay};
use usmpool_cli::trace::Trace;

use crate::support::bundled;

const NAMES: [&str; 6] = [
    "bert-varlen-train",
    "detection-infer",
    "gpt2-train",
    "llama-generate",
    "llama-lora-train",
    "resnet-train",
];

pub static TRACES: LazyLock<[Trace; 6]> =
    LazyLock::new(|| NAMES.map(|name| Trace::open(bundled(name)).unwrap()));

fn passes(replay: &Replay<'_>, trace: &Trace) -> Vec<Pass> {
    let run = replay.run(trace, &|_| ()).unwrap();
    assert!(
        run.failure.is_none(),
        "{} events: {:?}",
        trace.events().len(),
        run.failure
    );
    run.passes
}

struct Figures([Vec<Pass>; 6]);

impl Figures {
    fn on(provider: &str, count: u32) -> Self {
        Self(TRACES.each_ref().map(|trace| {
            passes(
                &Replay {
                    passes: count,
                    ..Replay::on(provider)
                },
                trace,
            )
        }))
    }

    /// The geometric mean of held / live, at its highest within the first `count` passes.
    fn held(&self, count: usize) -> f64 {
        let held = self.0.iter().map(|passes| {
            passes[..count]
                .iter()
                .map(|pass| pass.peak_held)
                .max()
                .unwrap()
        });
        let ratios = held
            .zip(&*TRACES)
            .map(|(held, trace)| held as f64 / trace.peak_live() as f64);
        ratios.product::<f64>().powf(1.0 / 6.0)
    }

    /// Provider calls per 1,000 events on one pass, on average.
    fn calls(&self, pass: usize) -> f64 {
        let calls = self
            .0
            .iter()
            .map(|passes| passes[pass - 1].provider_calls as f64);
        calls
            .zip(&*TRACES)
            .map(|(calls, trace)| 1000.0 * calls / trace.events().len() as f64)
            .sum::<f64>()
            / 6.0
    }
}

#[track_caller]
fn assert_at_most(figures: &[f64], bounds: &[f64]) {
    assert!(
        figures
            .iter()
            .zip(bounds)
            .all(|(figure, bound)| figure <= bound),
        "{figures:.3?} against {bounds:?}"
    );
}

#[test]
fn the_traces_are_read_whole() {
    assert_eq!(
        TRACES.each_ref().map(|it| it.events().len()),
        [91_291, 190_798, 35_283, 97_925, 88_980, 29_339]
    );
    assert_eq!(
        TRACES
            .each_ref()
            .map(|it| (it.peak_live() + (1 << 19)) >> 20),
        [12_471, 5_806, 12_964, 3_000, 6_374, 5_823]
    );
}

#[test]
fn plain_allocations_stay_tight_and_settle() {
    let it = Figures::on("sim", 10);
    assert_at_most(
        &[it.held(1), it.held(3), it.calls(3), it.calls(10)],
        &[1.10, 1.18, 1.0, 0.1],
    );
}

#[test]
fn virtual_memory_stays_tighter() {
    let it = Figures::on("sim-virtual", 3);
    assert_at_most(&[it.held(1), it.held(3), it.calls(3)], &[1.04, 1.06, 1.5]);
}

#[test]
fn virtual_memory_completes_within_five_percent_of_the_live_peak() {
    for trace in &*TRACES {
        let limit = trace.peak_live() + trace.peak_live() / 20;
        let passes = passes(
            &Replay {
                limit: Some(limit),
                passes: 2,
                ..Replay::on("sim-virtual")
            },
            trace,
        );
        assert!(passes.iter().all(|pass| pass.peak_held <= limit));
    }
}
