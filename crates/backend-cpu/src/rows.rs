//! A kernel's view of the values that it reads and writes.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use celer_core::View;

#[derive(Clone, Copy)]
struct Strided {
    start: *mut f32,
    stride: usize,
    width: usize,
    rows: usize,
}

// SAFETY: it stands for a borrow of plain floats, and its two wrappers keep to the rules for one.
unsafe impl Send for Strided {}
// SAFETY: as above.
unsafe impl Sync for Strided {}

impl Strided {
    fn new(scratch: *mut u8, view: &View, rows: usize) -> Self {
        Self { start: scratch.wrapping_add(view.offset).cast(), stride: view.stride, width: view.width, rows }
    }

    #[inline]
    fn at(&self, row: usize, cols: &Range<usize>) -> *mut f32 {
        assert!(row < self.rows && cols.start <= cols.end && cols.end <= self.width);
        self.start.wrapping_add(row * self.stride + cols.start)
    }
}

/// Rows of f32 to read.
#[derive(Clone, Copy)]
pub struct Input<'a>(Strided, PhantomData<&'a [f32]>);

impl<'a> Input<'a> {
    /// # Safety
    /// That many rows of the view must lie in `scratch`, and nothing may write them during `'a`.
    pub(crate) unsafe fn new(scratch: *mut u8, view: &View, rows: usize) -> Self {
        Self(Strided::new(scratch, view, rows), PhantomData)
    }

    pub fn rows(&self) -> usize {
        self.0.rows
    }

    pub fn width(&self) -> usize {
        self.0.width
    }

    #[inline]
    pub fn row(&self, row: usize) -> &'a [f32] {
        // SAFETY: `at` checks the bounds, and `new` vouches for the memory.
        unsafe { slice::from_raw_parts(self.0.at(row, &(0..self.0.width)), self.0.width) }
    }

    /// A row of a value that holds [indices](celer_core::Kind::Index).
    #[inline]
    pub fn indices(&self, row: usize) -> &'a [u32] {
        bytemuck::cast_slice(self.row(row))
    }
}

/// Rows of f32 to fill. They hold stale values at first.
pub struct Output<'a>(Strided, PhantomData<&'a mut [f32]>);

impl Output<'_> {
    /// # Safety
    /// That many rows of the view must lie in `scratch`, and nothing else may touch them while this lives.
    pub(crate) unsafe fn new(scratch: *mut u8, view: &View, rows: usize) -> Self {
        Self(Strided::new(scratch, view, rows), PhantomData)
    }

    pub fn rows(&self) -> usize {
        self.0.rows
    }

    pub fn width(&self) -> usize {
        self.0.width
    }

    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        // SAFETY: `self` is borrowed exclusively.
        unsafe { self.part(row, 0..self.0.width) }
    }

    #[inline]
    pub(crate) fn address(&self, row: usize, col: usize) -> *const f32 {
        self.0.at(row, &(col..col))
    }

    /// Part of a row, for tasks that fill one output together.
    ///
    /// # Safety
    /// No two parts that are alive at once may overlap.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "the caller keeps the parts apart")]
    pub(crate) unsafe fn part(&self, row: usize, cols: Range<usize>) -> &mut [f32] {
        // SAFETY: `at` checks the bounds, and the caller rules out aliases.
        unsafe { slice::from_raw_parts_mut(self.0.at(row, &cols), cols.len()) }
    }
}
