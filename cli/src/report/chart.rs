//! Line charts over the events of a replay, as inline SVG.

use std::fmt::{Result, Write};

use crate::grouped;

const WIDTH: f64 = 960.0;
const LEFT: f64 = 76.0;
const RIGHT: f64 = 40.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 26.0;

pub(super) struct Series {
    /// The CSS class that colours it.
    pub(super) class: String,
    /// Events played, and the value over the stretch before.
    pub(super) points: Vec<(u64, u64)>,
    pub(super) filled: bool,
    /// Whether the replay failed at the last point.
    pub(super) failed: bool,
}

pub(super) struct Chart<'a> {
    pub(super) title: &'a str,
    pub(super) height: f64,
    /// Whether the values are bytes, which get ticks at powers of two.
    pub(super) bytes: bool,
    pub(super) series: &'a [Series],
}

impl Chart<'_> {
    pub(super) fn write(&self, out: &mut String) -> Result {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let last_event = points().map(|point| point.0).max().unwrap_or(0).max(1);
        let largest = points().map(|point| point.1).max().unwrap_or(0).max(1);
        let step = if self.bytes {
            largest.div_ceil(6).next_power_of_two()
        } else {
            decimal_step(largest)
        };
        let steps = largest.div_ceil(step);
        let (floor, height) = (self.height - BOTTOM, self.height);
        let x = |events: u64| LEFT + (WIDTH - LEFT - RIGHT) * events as f64 / last_event as f64;
        let y = |value: u64| floor - (floor - TOP) * value as f64 / (steps as f64 * step as f64);

        write!(
            out,
            r#"<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{}">"#,
            self.title
        )?;
        for value in (0..=steps).map(|tick| tick.saturating_mul(step)) {
            let label = if self.bytes {
                usmpool::ctl::Bytes(value).to_string()
            } else {
                grouped(value)
            };
            let (level, right, margin) = (y(value), WIDTH - RIGHT, LEFT - 8.0);
            write!(
                out,
                r#"<path class="grid" d="M{LEFT} {level:.1}H{right}"/>"#
            )?;
            write!(
                out,
                r#"<text x="{margin}" y="{level:.1}" dy="4" text-anchor="end">{label}</text>"#
            )?;
        }
        for events in (0..=last_event).step_by(decimal_step(last_event) as usize) {
            let (across, label) = (x(events), grouped(events));
            write!(
                out,
                r#"<text x="{across:.1}" y="{floor}" dy="18" text-anchor="middle">{label}</text>"#
            )?;
        }
        for Series {
            class,
            points,
            filled,
            failed,
        } in self.series
        {
            let shape = if *filled { "area" } else { "line" };
            write!(out, r#"<path class="{shape} {class}" d="M{LEFT} {floor}"#)?;
            for &(events, value) in points {
                write!(out, "V{:.1}H{:.1}", y(value), x(events))?;
            }
            write!(
                out,
                r#"{}"/>"#,
                if *filled {
                    format!("V{floor}Z")
                } else {
                    String::new()
                }
            )?;
            if let Some(&(events, value)) = points.last().filter(|_| *failed) {
                write!(
                    out,
                    r#"<circle class="{class}" cx="{:.1}" cy="{:.1}" r="5"/>"#,
                    x(events),
                    y(value)
                )?;
            }
        }
        write!(out, "</svg>")
    }
}

/// 1, 2 or 5 times a power of ten, such that six steps reach `largest`.
fn decimal_step(largest: u64) -> u64 {
    let least = largest.div_ceil(6);
    let power = 10u64.pow(least.ilog10());
    [1, 2, 5]
        .into_iter()
        .map(|digit| digit * power)
        .find(|&step| step >= least)
        .unwrap_or(10 * power)
}
