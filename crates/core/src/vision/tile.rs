//! What a tower takes at once.

use std::fmt;
use std::sync::Arc;

/// The size of a grid of patches or of tokens, or a place in one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
}

/// A picture, or one of the parts that it was cut into, at the size that the tower reads.
#[derive(Clone)]
pub struct Tile {
    /// Stands for its content. Tiles of one model that have the same key must have the same patches.
    pub key: [u8; 32],
    /// The tokens that it becomes.
    pub tokens: Grid,
    /// Each patch's pixels by rows, at a byte each for red, green and blue, padded to whole words. The patches are in
    /// [groups](Grid::patches_in_groups).
    pub patches: Arc<[u32]>,
}

impl Tile {
    /// The memory that its patches take.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.patches)
    }
}

impl Grid {
    pub fn area(self) -> usize {
        self.rows * self.columns
    }

    /// About the same shape, with an area of no more than `limit`, which is at least one.
    pub fn shrunk_to(self, limit: usize) -> Self {
        let scale = (limit as f64 / self.area() as f64).sqrt().min(1.0);
        let [rows, columns] = [self.rows, self.columns].map(|side| ((side as f64 * scale) as usize).max(1));
        let rows = rows.min(limit);
        Self { rows, columns: columns.min(limit / rows) }
    }

    /// The row and the column of each patch of this many tokens. They go token by token, so that the patches which are
    /// merged are neighbours. With `merge` = 2:
    ///
    /// ```text
    ///   0  1 | 4  5
    ///   2  3 | 6  7
    ///   -----+------
    ///   8  9 | 12 13
    ///  10 11 | 14 15
    /// ```
    pub fn patches_in_groups(self, merge: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..self.area()).flat_map(move |token| {
            let (top, left) = (token / self.columns * merge, token % self.columns * merge);
            (0..merge * merge).map(move |patch| (top + patch / merge, left + patch % merge))
        })
    }
}

impl fmt::Debug for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a tile of {} x {} tokens", self.tokens.columns, self.tokens.rows)
    }
}
