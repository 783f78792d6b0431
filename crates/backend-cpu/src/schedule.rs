//! Cuts a matmul's work into tiles and bands.

use std::ops::Range;

/// The unit of work: one input times one matrix of the stack.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Item {
    pub(crate) matrix: usize,
    pub(crate) row: usize,
    /// Its place among the results of its row.
    pub(crate) slot: usize,
}

#[derive(Default)]
pub(crate) struct Schedule {
    pub(crate) items: Vec<Item>,
    /// Runs of items that share a matrix. Each is a power of two long.
    pub(crate) tiles: Vec<Range<usize>>,
    /// Runs of tiles that share a matrix.
    pub(crate) bands: Vec<Range<usize>>,
}

impl Schedule {
    /// Fills `tiles` and `bands`, with at most `tile_rows` and about `band_rows` items in each.
    pub(crate) fn cut(&mut self, tile_rows: usize, band_rows: usize) {
        self.tiles.clear();
        self.bands.clear();
        let mut next = 0;
        for same_matrix in self.items.chunk_by(|a, b| a.matrix == b.matrix) {
            let even = same_matrix.len().div_ceil(same_matrix.len().div_ceil(band_rows));
            for band in same_matrix.chunks(even.next_multiple_of(tile_rows)) {
                let (first, end) = (self.tiles.len(), next + band.len());
                while next < end {
                    let rows = tile_rows.min(1 << (end - next).ilog2());
                    self.tiles.push(next..next + rows);
                    next += rows;
                }
                self.bands.push(first..self.tiles.len());
            }
        }
    }
}
