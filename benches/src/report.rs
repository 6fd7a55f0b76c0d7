//! One group's table, printed row by row as the figures arrive.

use crate::case::{Case, Side, Summary};
use crate::options::{Measure, Options};

const NAME_WIDTH: usize = 34;

pub struct Table {
    sides: Vec<Side>,
    summary: Summary,
    /// Each row's figures, in the order of `sides`.
    rows: Vec<Vec<Option<f64>>>,
}

impl Table {
    pub fn start(group: &[Case], options: &Options) -> Self {
        let mut sides: Vec<Side> = group.iter().map(|case| case.side).collect();
        sides.sort();
        sides.dedup();
        let unit = match options.measure_of(&group[0]) {
            Measure::Time => "ns a call",
            Measure::CpuTime => "ns of processor time a call",
            Measure::Instructions => "instructions a call",
            Measure::Resident => "resident bytes a block",
        };
        let table = Self {
            sides,
            summary: group[0].group.summary,
            rows: Vec::new(),
        };
        println!(
            "\n{}: {} ({unit})",
            group[0].group.name, group[0].group.title
        );
        let ratios = table
            .compared()
            .map(|column| format!("{}/{}", table.sides[0].title(), table.sides[column].title()));
        line(
            "",
            table
                .sides
                .iter()
                .map(|side| side.title().to_owned())
                .chain(ratios),
        );
        table
    }

    pub fn row(&mut self, row: &[Case], figures: &[f64]) {
        let figure_of = |side| {
            row.iter()
                .position(|case| case.side == side)
                .map(|index| figures[index])
        };
        let figures: Vec<_> = self.sides.iter().copied().map(figure_of).collect();
        let plain = figures
            .iter()
            .map(|figure| figure.map_or("-".to_owned(), |figure| format!("{figure:.1}")));
        line(
            &row[0].name,
            plain.chain(
                self.compared()
                    .map(|column| times(ratio(figures[0], figures[column]))),
            ),
        );
        self.rows.push(figures);
    }

    pub fn finish(self) {
        match (self.summary, &self.rows[..]) {
            (Summary::Mean, [_, _, ..]) if !self.compared().is_empty() => {
                let blanks = self.sides.iter().map(|_| String::new());
                line(
                    "geometric mean",
                    blanks.chain(self.compared().map(|column| times(self.mean_ratio(column)))),
                );
            }
            (Summary::Growth, [first, .., last]) => {
                line(
                    "last over first",
                    last.iter()
                        .zip(first)
                        .map(|(&last, &first)| times(ratio(last, first))),
                );
            }
            _ => {}
        }
    }

    /// The columns that have a peer to be compared with.
    fn compared(&self) -> std::ops::Range<usize> {
        1..if self.sides[0].is_peer() {
            self.sides.len()
        } else {
            0
        }
    }

    fn mean_ratio(&self, column: usize) -> Option<f64> {
        let logs: Vec<f64> = self
            .rows
            .iter()
            .filter_map(|row| ratio(row[0], row[column]))
            .map(f64::ln)
            .collect();
        (!logs.is_empty()).then(|| (logs.iter().sum::<f64>() / logs.len() as f64).exp())
    }
}

fn ratio(above: Option<f64>, below: Option<f64>) -> Option<f64> {
    Some(above? / below?)
}

fn times(ratio: Option<f64>) -> String {
    ratio.map_or("-".to_owned(), |ratio| format!("{ratio:.2}x"))
}

fn line(name: &str, cells: impl Iterator<Item = String>) {
    let cells: String = cells.map(|cell| format!("{cell:>12}")).collect();
    println!("  {name:NAME_WIDTH$}{cells}");
}
