//! A picture of held memory: its regions end to end in address order, wrapped into rows of cells.

use std::fmt::{Result, Write};

use crate::replay::AddressMap;

const ROWS: usize = 8;
const COLUMNS: usize = 480;
const CELLS: usize = ROWS * COLUMNS;
/// A cell's shade is the share of it that is live, in this many steps.
const SHADES: f64 = 4.0;

pub(super) fn write(out: &mut String, map: &AddressMap, class: &str) -> Result {
    let (shares, starts) = cells(map);
    let (width, height) = (2 * COLUMNS, 14 * ROWS);
    write!(
        out,
        r#"<svg class="{class}" viewBox="0 0 {width} {height}" role="img" aria-label="Address map">"#
    )?;
    let shades: Vec<_> = shares
        .iter()
        .map(|share| (share * SHADES).round() / SHADES)
        .collect();
    for (row, shades) in shades.chunks(COLUMNS).enumerate() {
        let (mut left, top) = (0, 14 * row);
        write!(
            out,
            r#"<rect class="free" y="{top}" width="{width}" height="12"/>"#
        )?;
        for alike in shades.chunk_by(|a, b| a == b) {
            let (length, shade) = (2 * alike.len(), alike[0]);
            if shade > 0.0 {
                write!(
                    out,
                    r#"<rect x="{left}" y="{top}" width="{length}" height="12" opacity="{shade}"/>"#
                )?;
            }
            left += length;
        }
    }
    write!(out, r#"<path class="edge" d=""#)?;
    for cell in starts {
        write!(
            out,
            "M{}.5 {}v4",
            2 * (cell % COLUMNS),
            14 * (cell / COLUMNS) + 8
        )?;
    }
    write!(out, r#""/></svg>"#)
}

/// The live share of each cell, and the cells in which a region starts.
fn cells(map: &AddressMap) -> (Vec<f64>, Vec<usize>) {
    let held: f64 = map
        .regions
        .iter()
        .map(|region| (region.end - region.start) as f64)
        .sum();
    let (mut shares, mut starts) = (vec![0.0; CELLS], Vec::new());
    let mut blocks = map.blocks.iter().peekable();
    let mut before = 0.0;
    for region in &map.regions {
        let place = |address: u64| {
            (before + (address.clamp(region.start, region.end) - region.start) as f64)
                * CELLS as f64
                / held
        };
        starts.push(place(region.start) as usize);
        while let Some(block) = blocks.peek().filter(|block| block.start < region.end) {
            let (from, to) = (place(block.start), place(block.end));
            for (cell, share) in shares
                .iter_mut()
                .enumerate()
                .take(to.ceil() as usize)
                .skip(from as usize)
            {
                *share += to.min(cell as f64 + 1.0) - from.max(cell as f64);
            }
            // With virtual memory a block runs on into the next chunk.
            if block.end > region.end {
                break;
            }
            blocks.next();
        }
        before += (region.end - region.start) as f64;
    }
    starts.dedup();
    (shares, starts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_lie_end_to_end_and_blocks_may_span_them() {
        let third = CELLS as u64 / 3;
        let far = 0xffff_0000_0000_0000;
        let regions = vec![0..2 * third, 2 * third..4 * third, far..far + 2 * third];
        let blocks = vec![2 * third - 2..2 * third + 3, far + 2..far + 4];
        let (shares, starts) = cells(&AddressMap { regions, blocks });
        let third = CELLS / 3;
        let live: Vec<_> = shares
            .into_iter()
            .enumerate()
            .filter(|(_, share)| *share > 0.0)
            .collect();
        assert_eq!(
            live,
            [
                (third - 1, 1.0),
                (third, 1.0),
                (third + 1, 0.5),
                (2 * third + 1, 1.0)
            ]
        );
        assert_eq!(starts, [0, third, 2 * third]);
    }
}
