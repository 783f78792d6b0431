//! Mamba-2's selective scan.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, SelectiveScan};

use super::{NAME, sigmoid, softplus};
use crate::{Input, Kernel, Loader, provide};

provide!(ops::SELECTIVE_SCAN, NAME, selective_scan);

/// A [`SelectiveScan`] with its weights loaded. Each head's state is `[state_dim][head_dim]`.
pub(crate) struct Scan {
    pub(crate) op: SelectiveScan,
    a_log: Vec<f32>,
    dt_bias: Vec<f32>,
    skip: Vec<f32>,
}

/// What one token brings to one head.
#[derive(Clone, Copy)]
pub(crate) struct ScanInput<'a> {
    pub(crate) x: &'a [f32],
    pub(crate) b: &'a [f32],
    pub(crate) c: &'a [f32],
    pub(crate) z: &'a [f32],
    pub(crate) time_step: f32,
    pub(crate) decay: f32,
    pub(crate) skip: f32,
}

impl Scan {
    pub(crate) fn load(loader: &Loader, call: &Call) -> Result<Self> {
        let op = *call.node.expect(ops::SELECTIVE_SCAN)?;
        let (a_log, dt_bias, skip) =
            (loader.values(op.a_log)?, loader.values(op.dt_bias)?, loader.values(op.skip)?);
        Ok(Self { op, a_log, dt_bias, skip })
    }

    #[inline(always)]
    pub(crate) fn input<'a>(&self, inputs: &[Input<'a>], row: usize, head: usize) -> ScanInput<'a> {
        let SelectiveScan { head_dim, state_dim, min_step, max_step, .. } = self.op;
        let group = head / (self.a_log.len() / (inputs[1].width() / state_dim));
        let [x, z] = [0, 4].map(|input| &inputs[input].row(row)[head * head_dim..][..head_dim]);
        let [b, c] = [1, 2].map(|input| &inputs[input].row(row)[group * state_dim..][..state_dim]);
        let time_step = softplus(inputs[3].row(row)[head] + self.dt_bias[head]).clamp(min_step, max_step);
        let decay = (-self.a_log[head].exp() * time_step).exp();
        ScanInput { x, b, c, z, time_step, decay, skip: self.skip[head] }
    }
}

fn selective_scan(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let scan = Scan::load(loader, call)?;
    let SelectiveScan { head_dim, state_dim, state, .. } = scan.op;
    Ok(Box::new(move |step, inputs, outputs| {
        for segment in step.segments {
            for (head, state) in
                step.state.recurrent(state, segment).chunks_mut(state_dim * head_dim).enumerate()
            {
                for row in segment.rows.clone() {
                    let out = &mut outputs[0].row(row)[head * head_dim..][..head_dim];
                    advance(state, scan.input(inputs, row, head), out);
                }
            }
        }
    }))
}

fn advance(state: &mut [f32], input: ScanInput, out: &mut [f32]) {
    let ScanInput { x, b, c, z, time_step, decay, skip } = input;
    for (column, out) in out.iter_mut().enumerate() {
        let mut sum = skip * x[column];
        for ((element, b), c) in state[column..].iter_mut().step_by(x.len()).zip(b).zip(c) {
            *element = *element * decay + time_step * x[column] * b;
            sum += *element * c;
        }
        *out = sum * z[column] * sigmoid(z[column]);
    }
}
