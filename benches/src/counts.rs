//! Figures that need a process of their own: instructions and resident memory.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::case::{Case, Side};
use crate::meter::Meter;
use crate::options::{Measure, Options};

/// Runs one case in a new process, and returns its figure for each call.
pub fn in_child(id: &str, side: Side, measure: Measure, options: &Options) -> Result<f64> {
    let profile = tempfile::NamedTempFile::new()?;
    let mut command = Command::new(env::current_exe()?);
    if measure == Measure::Instructions {
        command = Command::new("valgrind");
        command.args([
            "--tool=callgrind",
            "--quiet",
            "--fair-sched=yes",
            "--toggle-collect=measured_section",
        ]);
        command
            .arg(format!("--callgrind-out-file={}", profile.path().display()))
            .arg(env::current_exe()?);
    }
    command.args([
        id,
        "--child",
        "--sides",
        &name_of(side),
        "--measure",
        &name_of(measure),
    ]);
    command.args(options.quick.then_some("--quick"));
    command.args(
        options
            .provider
            .iter()
            .flat_map(|name| ["--provider", name]),
    );
    for (flag, path) in options.library_paths() {
        command.arg(flag).arg(path);
    }
    let output = command
        .output()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{id} failed with {}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    let figure: f64 = String::from_utf8(output.stdout)?.trim().parse()?;
    if measure != Measure::Instructions {
        return Ok(figure);
    }
    let profile = fs::read_to_string(profile.path())?;
    let total = profile
        .lines()
        .find_map(|line| line.strip_prefix("totals: "))
        .context("callgrind gave no total")?;
    let total: f64 = total.trim().parse()?;
    ensure!(
        total > 0.0,
        "callgrind counted nothing in {id}: is this binary stripped?"
    );
    Ok(total / figure)
}

/// Prints the figure, or for callgrind the number of calls to divide by.
pub fn run_as_child(case: &Case, options: &Options) -> Result<()> {
    let meter = Meter::new(options.measure);
    (case.run)(&meter);
    match options.measure {
        Measure::Instructions => println!("{}", meter.calls()),
        _ => println!("{}", meter.per_call()),
    }
    Ok(())
}

fn name_of(value: impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}
