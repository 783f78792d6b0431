//! The weighted mean over each group of tokens, as an online softmax.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, PoolGroups};

use super::NAME;
use crate::{Kernel, Loader, provide};

provide!(ops::POOL_GROUPS, NAME, pool_groups);

/// The greatest gate so far, the sum of the weights and the weighted sum of the values.
type Mean = [f32; PoolGroups::STATE_PER_CHANNEL];

const EMPTY: Mean = [f32::NEG_INFINITY, 0.0, 0.0];

fn add([max, total, sum]: Mean, value: f32, gate: f32) -> Mean {
    let new_max = max.max(gate);
    let (old, new) = ((max - new_max).exp(), (gate - new_max).exp());
    [new_max, total * old + new, sum * old + value * new]
}

/// The state has a mean for each channel of the input. If groups overlap, its first half is the next group's.
fn pool_groups(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::POOL_GROUPS)?;
    let channels = call.inputs[0].width;
    let current = channels - call.outputs[0].width;
    let bias = loader.optional(op.gate_bias)?.unwrap_or(vec![0.0; op.period * channels]);
    Ok(Box::new(move |step, inputs, outputs| {
        for segment in step.segments {
            let means: &mut [Mean] = step.state.recurrent(op.state, segment).as_chunks_mut().0;
            for row in segment.rows.clone() {
                let position = step.rows[row].position;
                if position == 0 {
                    means.fill(EMPTY);
                } else if position.is_multiple_of(op.period) {
                    means[current..].fill(EMPTY);
                    means.rotate_right(current);
                }
                let bias = &bias[position % op.period * channels..];
                for (channel, (mean, &value)) in means.iter_mut().zip(inputs[0].row(row)).enumerate() {
                    let gate = inputs.get(1).map_or(0.0, |gates| gates.row(row)[channel]);
                    *mean = add(*mean, value, gate + bias[channel]);
                }
                for (out, [_, total, sum]) in outputs[0].row(row).iter_mut().zip(&means[current..]) {
                    *out = sum / total;
                }
            }
        }
    }))
}
