//! A matmul with its weights loaded, as the reference and the tuned kernels both see it.

use std::sync::Arc;

use anyhow::Result;
use celer_core::ops::{self, Activation, Stack};
use celer_core::{Call, Param, Query, Support, require, round_to_fp8};

use crate::matrix::PackedMatrix;
use crate::reference::elementwise::Norm;
use crate::schedule::Item;
use crate::{Input, Loader};

/// Declines what no CPU kernel does.
pub(crate) fn supported(query: &Query) -> Support {
    let matmul = query.node.expect(ops::MATMUL)?;
    require(!matmul.has_split_norm(), "the CPU normalises a whole row as it stages it")?;
    require(matmul.epilogue.adapters.is_none(), "its kernels leave adapters to matmuls of their own")?;
    let adds_to_stack = matmul.stack != Stack::One && matmul.epilogue.residual.is_some();
    require(!adds_to_stack, "it adds a residual only to the result of one matrix")
}

pub(crate) struct LoadedMatmul {
    norm: Option<Norm>,
    fp8_inputs: bool,
    pub(crate) matrix: Arc<PackedMatrix>,
    bias: Option<Vec<f32>>,
    pub(crate) self_gate: Option<Activation>,
    pub(crate) gate: Option<Activation>,
    pub(crate) residual: Option<f32>,
    stack: Stack,
}

impl LoadedMatmul {
    pub(crate) fn load(loader: &mut Loader, call: &Call) -> Result<Self> {
        Self::load_with(loader, call, |loader, weight, count| loader.matrix(weight, count))
    }

    /// For a kernel that has a layout of its own. `pack` is given the weight, and the number of matrices in it.
    pub(crate) fn load_with(
        loader: &mut Loader,
        call: &Call,
        pack: impl FnOnce(&mut Loader, Param, usize) -> Result<Arc<PackedMatrix>>,
    ) -> Result<Self> {
        let matmul = call.node.expect(ops::MATMUL)?;
        Ok(Self {
            norm: matmul.input_norm().map(|norm| Norm::load(loader, &norm)).transpose()?,
            fp8_inputs: loader.abilities.rounds_to_fp8(loader.module.weight(matmul.weight)?.format),
            matrix: pack(loader, matmul.weight, matmul.stack.matrices())?,
            bias: loader.optional(matmul.bias)?,
            self_gate: matmul.epilogue.self_gate,
            gate: matmul.epilogue.gate,
            residual: matmul.epilogue.residual,
            stack: matmul.stack,
        })
    }

    /// The width of one item's result.
    pub(crate) fn width(&self) -> usize {
        if self.gate.is_some() { self.matrix.rows / 2 } else { self.matrix.rows }
    }

    pub(crate) fn bias(&self, matrix: usize) -> Option<&[f32]> {
        self.bias.as_ref().map(|bias| &bias[matrix * self.matrix.rows..][..self.matrix.rows])
    }

    /// Lists a step's items, with those of one matrix together.
    pub(crate) fn list_items(&self, inputs: &[Input], items: &mut Vec<Item>) {
        items.clear();
        let rows = 0..inputs[0].rows();
        match self.stack {
            Stack::One | Stack::PerHead(_) => {
                for head in 0..self.stack.matrices() {
                    items.extend(rows.clone().map(|row| Item { matrix: head, row, slot: head }));
                }
            }
            Stack::PerExpert(_) | Stack::PerAdapter(_) => {
                for row in rows {
                    let chosen = inputs[1].indices(row).iter().enumerate();
                    items.extend(chosen.map(|(slot, &id)| Item { matrix: id as usize, row, slot }));
                }
                items.sort_unstable();
            }
        }
    }

    /// Whether an input must be [prepared](Self::prepare) before it is multiplied.
    pub(crate) fn changes_inputs(&self) -> bool {
        self.norm.is_some() || self.fp8_inputs
    }

    /// Applies the norm and then the rounding to FP8, if it has them.
    #[inline(always)]
    pub(crate) fn prepare(&self, input: &[f32], prepared: &mut [f32]) {
        match &self.norm {
            Some(norm) => norm.apply(input, prepared),
            None => prepared.copy_from_slice(input),
        }
        if self.fp8_inputs {
            round_to_fp8(prepared);
        }
    }

    /// An item's input, before any norm.
    #[inline]
    pub(crate) fn input<'a>(&self, inputs: &[Input<'a>], item: &Item) -> &'a [f32] {
        let (row, cols) = (inputs[0].row(item.row), self.matrix.layout.cols);
        if row.len() == cols { row } else { &row[item.slot * cols..][..cols] }
    }
}
