//! The causal convolution and the gated delta rule.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, DeltaRule};

use super::{NAME, dot, sigmoid, softplus};
use crate::{Input, Kernel, Loader, provide};

provide!(ops::CAUSAL_CONV, NAME, causal_conv);
provide!(ops::DELTA_RULE, NAME, delta_rule);

/// The state is the latest inputs, a whole row each, oldest first.
fn causal_conv(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::CAUSAL_CONV)?;
    let (taps, width) = (op.undilated_taps(loader.module)?, op.taps.rows);
    let bias = loader.optional(op.bias)?.unwrap_or(vec![0.0; width]);
    Ok(Box::new(move |step, inputs, outputs| {
        for segment in step.segments {
            let history = step.state.recurrent(op.state, segment);
            for row in segment.rows.clone() {
                let x = inputs[0].row(row);
                for (channel, (out, taps)) in
                    outputs[0].row(row).iter_mut().zip(taps.chunks(op.reach())).enumerate()
                {
                    let seen = history[channel..].iter().step_by(width).chain([&x[channel]]);
                    let sum = seen.zip(taps).fold(bias[channel], |sum, (x, tap)| sum + x * tap);
                    *out = if op.silu { sum * sigmoid(sum) } else { sum };
                }
                history.copy_within(width.., 0);
                history[op.state.len - width..].copy_from_slice(x);
            }
        }
    }))
}

/// A [`DeltaRule`] with its weights loaded. Each head's state is `[key_dim][value_dim]`.
pub(crate) struct Delta {
    pub(crate) op: DeltaRule,
    a_log: Vec<f32>,
    dt_bias: Vec<f32>,
}

/// What one token brings to one head.
pub(crate) struct DeltaInput<'a> {
    pub(crate) q: &'a [f32],
    pub(crate) k: &'a [f32],
    pub(crate) v: &'a [f32],
    /// The factors that normalise `q` and `k`.
    pub(crate) q_scale: f32,
    pub(crate) k_scale: f32,
    pub(crate) decay: f32,
    pub(crate) beta: f32,
}

impl Delta {
    pub(crate) fn load(loader: &Loader, call: &Call) -> Result<Self> {
        let op = *call.node.expect(ops::DELTA_RULE)?;
        Ok(Self { op, a_log: loader.values(op.a_log)?, dt_bias: loader.values(op.dt_bias)? })
    }

    #[inline(always)]
    pub(crate) fn input<'a>(&self, inputs: &[Input<'a>], row: usize, head: usize) -> DeltaInput<'a> {
        let DeltaRule { key_dim, value_dim, .. } = self.op;
        let shared = head / (self.a_log.len() / (inputs[1].width() / key_dim));
        let [q, k] = [0, 1].map(|input| &inputs[input].row(row)[shared * key_dim..][..key_dim]);
        let time_step = softplus(inputs[3].row(row)[head] + self.dt_bias[head]);
        DeltaInput {
            q,
            k,
            v: &inputs[2].row(row)[head * value_dim..][..value_dim],
            q_scale: 1.0 / (dot(q, q) + 1e-6).sqrt() / (key_dim as f32).sqrt(),
            k_scale: 1.0 / (dot(k, k) + 1e-6).sqrt(),
            decay: (-self.a_log[head].exp() * time_step).exp(),
            beta: sigmoid(inputs[4].row(row)[head]),
        }
    }
}

fn delta_rule(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let delta = Delta::load(loader, call)?;
    let DeltaRule { key_dim, value_dim, state, .. } = delta.op;
    Ok(Box::new(move |step, inputs, outputs| {
        for segment in step.segments {
            for (head, state) in
                step.state.recurrent(state, segment).chunks_mut(key_dim * value_dim).enumerate()
            {
                for row in segment.rows.clone() {
                    let DeltaInput { q, k, v, q_scale, k_scale, decay, beta } =
                        delta.input(inputs, row, head);
                    state.iter_mut().for_each(|s| *s *= decay);
                    for (j, out) in
                        outputs[0].row(row)[head * value_dim..][..value_dim].iter_mut().enumerate()
                    {
                        let recalled: f32 =
                            (0..key_dim).map(|i| k[i] * k_scale * state[i * value_dim + j]).sum();
                        let change = beta * (v[j] - recalled);
                        (0..key_dim).for_each(|i| state[i * value_dim + j] += k[i] * k_scale * change);
                        *out = (0..key_dim).map(|i| q[i] * q_scale * state[i * value_dim + j]).sum();
                    }
                }
            }
        }
    }))
}
