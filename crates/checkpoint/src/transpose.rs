//! Matrices that are stored transposed.
//!
//! Any one row of the result takes a pass over the whole stored matrix. So each pass makes a band of rows,
//! and the thread that asked keeps it for the reads that follow.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use celer_core::{DType, Format, Slab, Weight};

const BAND_BYTES: usize = 4 << 20;
/// A thread keeps two bands, because a gate projection and its up projection are read in turn.
const KEPT_BANDS: usize = 2;
/// The stored rows that are transposed together. They are few enough to stay in the first-level cache.
const TILE_ROWS: usize = 32;

/// Consecutive rows of one transposed weight.
struct Band {
    weight_id: u64,
    rows: Range<usize>,
    bytes: Vec<u8>,
}

thread_local! {
    /// The bands that this thread made last, newest first.
    static BANDS: Cell<Vec<Band>> = const { Cell::new(Vec::new()) };
}

/// Transposes each run of `cols` stored rows. A quantized weight is decoded, as its groups would run the
/// wrong way.
pub(crate) fn transposed(stored: Weight, cols: usize) -> Weight {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let dtype = if let Format::Dense(dtype) = stored.format { dtype } else { DType::F32 };
    let name = stored.name.clone();
    let rows = stored.rows / cols * stored.cols;
    let source = Transposed { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), stored, cols, dtype };
    Weight::new(&name, rows, cols, Format::Dense(dtype), move |rows: Range<usize>, out: &mut Slab| {
        source.append_rows(rows, &mut out.codes)
    })
}

/// For a weight whose rows are stored as one plane for each of `channels`: the same with each pixel's channels together.
pub(crate) fn interleaved(stored: Weight, channels: usize) -> Weight {
    let dtype = if let Format::Dense(dtype) = stored.format { dtype } else { DType::F32 };
    let (name, rows, cols) = (stored.name.clone(), stored.rows, stored.cols);
    let pixels = cols / channels;
    Weight::new(&name, rows, cols, Format::Dense(dtype), move |rows: Range<usize>, out: &mut Slab| {
        for planes in stored.read(rows)?.to_f32().chunks_exact(cols) {
            (0..cols)
                .for_each(|col| dtype.push(&mut out.codes, planes[col % channels * pixels + col / channels]));
        }
        Ok(())
    })
}

struct Transposed {
    id: u64,
    stored: Weight,
    cols: usize,
    dtype: DType,
}

impl Transposed {
    fn row_bytes(&self) -> usize {
        self.cols * self.dtype.bytes()
    }

    fn append_rows(&self, mut rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        while !rows.is_empty() {
            // The bands are taken out meanwhile, because the stored weight may itself be a transposed one.
            let mut bands = BANDS.take();
            let band = self.band_with(rows.start, &mut bands)?;
            let count = rows.end.min(band.rows.end) - rows.start;
            let offset = (rows.start - band.rows.start) * self.row_bytes();
            out.extend_from_slice(&band.bytes[offset..][..count * self.row_bytes()]);
            BANDS.set(bands);
            rows.start += count;
        }
        Ok(())
    }

    /// The band that holds `row`. If it is not among `bands`, it is made and takes the place of the oldest.
    fn band_with<'a>(&self, row: usize, bands: &'a mut Vec<Band>) -> Result<&'a Band> {
        if let Some(index) =
            bands.iter().position(|band| band.weight_id == self.id && band.rows.contains(&row))
        {
            return Ok(&bands[index]);
        }
        bands.truncate(KEPT_BANDS - 1);
        bands.insert(0, self.make_band(row)?);
        Ok(&bands[0])
    }

    /// A band never crosses from one matrix of a stack to the next.
    fn make_band(&self, row: usize) -> Result<Band> {
        let matrix_rows = self.stored.cols;
        let band_rows = BAND_BYTES.div_ceil(self.row_bytes());
        let matrix = row / matrix_rows;
        let first_stored_col = row % matrix_rows / band_rows * band_rows;
        let count = band_rows.min(matrix_rows - first_stored_col);

        let scatter = if self.dtype.bytes() == 2 { scatter::<2> } else { scatter::<4> };
        let mut bytes = vec![0; count * self.row_bytes()];
        for first_col in (0..self.cols).step_by(TILE_ROWS) {
            let first_stored_row = matrix * self.cols + first_col;
            let tile_rows = TILE_ROWS.min(self.cols - first_col);
            let mut tile = self.stored.read(first_stored_row..first_stored_row + tile_rows)?;
            if tile.format != Format::Dense(self.dtype) {
                tile = Slab::dense(self.dtype, tile.cols, &tile.to_f32());
            }
            scatter(&tile, first_stored_col, &mut bytes, self.cols, first_col);
        }
        let first_row = matrix * matrix_rows + first_stored_col;
        Ok(Band { weight_id: self.id, rows: first_row..first_row + count, bytes })
    }
}

/// Copies the tile's columns, from `first_tile_col` on, into the rows of `out`. Those rows are `cols`
/// elements wide, and each is written from `first_col` on.
fn scatter<const BYTES: usize>(
    tile: &Slab,
    first_tile_col: usize,
    out: &mut [u8],
    cols: usize,
    first_col: usize,
) {
    let (sources, _) = tile.codes.as_chunks::<BYTES>();
    let (targets, _) = out.as_chunks_mut::<BYTES>();
    for (tile_col, row) in (first_tile_col..).zip(targets.chunks_exact_mut(cols)) {
        let column = sources[tile_col..].iter().step_by(tile.cols);
        for (target, source) in row[first_col..].iter_mut().zip(column) {
            *target = *source;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_a_stack_reads_across_bands_and_matrices() {
        const MATRICES: usize = 2;
        const ROWS: usize = 1100;
        const COLS: usize = 1000;
        const { assert!(ROWS * COLS * size_of::<f32>() > BAND_BYTES) };
        // Each stored value is its own index.
        let values: Vec<_> = (0..MATRICES * ROWS * COLS).map(|index| index as f32).collect();
        let weight = transposed(Weight::from_slab("w", Slab::dense(DType::F32, ROWS, &values)), COLS);
        assert_eq!(weight.rows, MATRICES * ROWS);

        let range = 1040..1110;
        let mut expected = Vec::new();
        for row in range.clone() {
            for col in 0..COLS {
                let stored_row = row / ROWS * COLS + col;
                expected.push((stored_row * ROWS + row % ROWS) as f32);
            }
        }
        assert!(weight.read(range).unwrap().to_f32() == expected);
    }
}
