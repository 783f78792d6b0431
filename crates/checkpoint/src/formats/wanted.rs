//! What the reader of every format starts from.

use std::ops::Range;

use anyhow::Result;
use celer_core::{Format, Slab, Weight};

use crate::files::{Tensor, Tensors};
use crate::names::sibling;

/// A matrix that a model asks for.
pub(super) struct Wanted<'a> {
    pub(super) tensors: &'a Tensors,
    pub(super) name: &'a str,
    /// Its shape when it is not packed.
    pub(super) shape: &'a [usize],
    pub(super) rows: usize,
    pub(super) cols: usize,
}

impl<'a> Wanted<'a> {
    pub(super) fn new(tensors: &'a Tensors, name: &'a str, shape: &'a [usize], cols: usize) -> Self {
        Self { tensors, name, shape, rows: shape.iter().product::<usize>() / cols, cols }
    }

    /// Takes the tensor `leaf` of the matrix's module, which must be there.
    pub(super) fn take(&self, leaf: &str) -> Result<Tensor> {
        self.tensors.take(&sibling(self.name, leaf))
    }

    /// Takes the tensor `leaf` of the matrix's module, if it is there.
    pub(super) fn optional(&self, leaf: &str) -> Option<Tensor> {
        self.tensors.optional(&sibling(self.name, leaf))
    }

    /// Like [`optional`](Self::optional), except that the tensor must be there if it is `required`.
    pub(super) fn take_if(&self, required: bool, leaf: &str) -> Result<Option<Tensor>> {
        if required { self.take(leaf).map(Some) } else { Ok(self.optional(leaf)) }
    }

    /// Takes the scales of a matrix of small floats. Despite the first name, all of them multiply the codes.
    pub(super) fn float_scales(&self) -> Result<Tensor> {
        let name = self.name;
        let found = self.tensors.optional(&format!("{name}_scale_inv")).or_else(|| self.optional("scale"));
        found.map_or_else(|| self.tensors.take(&format!("{name}_scale")), Ok)
    }

    /// The matrix's shape, with `width` as its last axis.
    pub(super) fn shape_with(&self, width: usize) -> Vec<usize> {
        let mut shape = self.shape.to_vec();
        shape.pop();
        shape.push(width);
        shape
    }

    /// A weight whose `parts` need no conversion. They are its codes, then its scales and its biases if it
    /// has them.
    pub(super) fn as_stored(&self, format: Format, parts: Vec<Tensor>) -> Weight {
        let row_bytes = format.row_parts(self.cols);
        Weight::new(self.name, self.rows, self.cols, format, move |rows: Range<usize>, out: &mut Slab| {
            let targets = [&mut out.codes, &mut out.scales, &mut out.biases];
            for ((part, row_bytes), target) in parts.iter().zip(row_bytes).zip(targets) {
                part.append_rows(&rows, row_bytes, target);
            }
            Ok(())
        })
    }
}
