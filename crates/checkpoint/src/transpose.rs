//! Matrices that are stored the other way round.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use celer_core::{DType, Format, Slab, Weight};

/// Any one row takes a pass over the whole stored matrix, so each pass keeps this much of the result.
const BAND_BYTES: usize = 4 << 20;
/// Stored rows that are turned together: few enough for their cache lines to stay in the first level.
const TILE: usize = 32;

/// Which weight a band belongs to, and its first row.
type BandKey = (u64, usize);

thread_local! {
    /// The latest two, as a gate and its partner are read in turn.
    static BANDS: Cell<Vec<(BandKey, Vec<u8>)>> = const { Cell::new(Vec::new()) };
}

/// Transposes each run of `cols` rows. Groups of codes would run the wrong way, so those are decoded.
pub(crate) fn transposed(stored: Weight, cols: usize) -> Weight {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    let dtype = if let Format::Dense(dtype) = stored.format { dtype } else { DType::F32 };
    let (name, each, row_bytes) = (stored.name.clone(), stored.cols, cols * dtype.bytes());
    let (total, band_rows) = (stored.rows / cols * each, BAND_BYTES.div_ceil(row_bytes));
    let read = move |mut rows: Range<usize>, out: &mut Slab| {
        while !rows.is_empty() {
            let (matrix, first) = (rows.start / each, rows.start % each / band_rows * band_rows);
            let band = first..each.min(first + band_rows);
            let key = (id, matrix * each + first);
            let count = rows.len().min(key.1 + band.len() - rows.start);
            // Taken out meanwhile, since the stored weight may itself be a transposed one.
            let mut bands = BANDS.take();
            if !bands.iter().any(|(known, _)| *known == key) {
                bands.truncate(1);
                bands.insert(0, (key, turn(&stored, matrix * cols..(matrix + 1) * cols, band, dtype)?));
            }
            let (_, bytes) = &bands[usize::from(bands[0].0 != key)];
            out.codes.extend_from_slice(&bytes[(rows.start - key.1) * row_bytes..][..count * row_bytes]);
            BANDS.set(bands);
            rows.start += count;
        }
        Ok(())
    };
    Weight::new(&name, total, cols, Format::Dense(dtype), read)
}

/// The columns at `band` of some stored rows, each as a row.
fn turn(stored: &Weight, rows: Range<usize>, band: Range<usize>, dtype: DType) -> Result<Vec<u8>> {
    let mut out = vec![0; band.len() * rows.len() * dtype.bytes()];
    for start in rows.clone().step_by(TILE) {
        let mut tile = stored.read(start..rows.end.min(start + TILE))?;
        if tile.format != Format::Dense(dtype) {
            tile = Slab::dense(dtype, tile.cols, &tile.to_f32());
        }
        let scatter = if dtype.bytes() == 2 { scatter::<2> } else { scatter::<4> };
        scatter(&tile, band.start, &mut out, rows.len(), start - rows.start);
    }
    Ok(out)
}

/// Copies the tile's columns, from `first` on, into rows of `width` elements, starting at element `at`.
fn scatter<const BYTES: usize>(tile: &Slab, first: usize, out: &mut [u8], width: usize, at: usize) {
    let elements = tile.codes.as_chunks::<BYTES>().0;
    for (column, row) in (first..).zip(out.as_chunks_mut::<BYTES>().0.chunks_exact_mut(width)) {
        row[at..]
            .iter_mut()
            .zip(elements[column..].iter().step_by(tile.cols))
            .for_each(|(to, from)| *to = *from);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_a_stack_reads_across_bands_and_matrices() {
        let (count, rows, cols) = (2, 1100, 1000);
        assert!(rows * cols * 4 > BAND_BYTES);
        let values: Vec<_> = (0..count * rows * cols).map(|index| index as f32).collect();
        let weight = transposed(Weight::from_slab("w", Slab::dense(DType::F32, rows, &values)), cols);
        let range = 1040..1110;
        let expected = range
            .clone()
            .flat_map(|row| (0..cols).map(move |col| ((row / rows * cols + col) * rows + row % rows) as f32));
        assert_eq!(weight.rows, count * rows);
        assert!(weight.read(range).unwrap().to_f32().into_iter().eq(expected));
    }
}
