//! Bidirectional attention, and pooling.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, Reduction};

use super::{NAME, dot, softmax};
use crate::{Kernel, Loader, provide};

provide!(ops::BIDIRECTIONAL_ATTENTION, NAME, bidirectional_attention);
provide!(ops::POOL, NAME, pool);

fn bidirectional_attention(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = call.node.expect(ops::BIDIRECTIONAL_ATTENTION)?.clone();
    let table = loader.optional(op.bias.as_ref().map(|bias| bias.table))?.unwrap_or_default();
    let (dim, radius) = (op.head_dim, op.radius.unwrap_or(usize::MAX));
    let gqa_group = call.inputs[0].width / call.inputs[1].width;
    let bias = move |head: usize, query: usize, key: usize| {
        let Some(bias) = &op.bias else { return 0.0 };
        let place = (bias.reach() + key).saturating_sub(query).min(2 * bias.reach());
        table[bias.buckets[place] * bias.table.cols + head]
    };
    Ok(Box::new(move |step, inputs, outputs| {
        let (rows, spans) = (step.rows, &step.batch.spans);
        step.each_row(&mut outputs[0], |row, out| {
            let visible = spans[rows[row].span].rows.clone().filter(|key| key.abs_diff(row) <= radius);
            for (head, (q, out)) in inputs[0].row(row).chunks(dim).zip(out.chunks_mut(dim)).enumerate() {
                let own_head =
                    |input: usize, key: usize| &inputs[input].row(key)[head / gqa_group * dim..][..dim];
                let score = |key| dot(q, own_head(1, key)) * op.scale + bias(head, row, key);
                let mut shares: Vec<_> = visible.clone().map(score).collect();
                softmax(&mut shares);
                out.fill(0.0);
                for (key, share) in visible.clone().zip(shares) {
                    out.iter_mut().zip(own_head(2, key)).for_each(|(out, value)| *out += share * value);
                }
            }
        });
    }))
}

fn pool(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let reduction = *call.node.expect(ops::POOL)?;
    Ok(Box::new(move |step, inputs, outputs| {
        let (rows, batch) = (step.rows, step.batch);
        step.each_row(&mut outputs[0], |output, out| {
            out.fill(if reduction == Reduction::Max { f32::MIN } else { 0.0 });
            for row in batch.spans[rows[batch.outputs[output].row].span].rows.clone() {
                let (elements, share) = (out.iter_mut().zip(inputs[0].row(row)), inputs[1].row(row)[0]);
                match reduction {
                    _ if share == 0.0 => {}
                    Reduction::WeightedSum => elements.for_each(|(out, x)| *out += share * x),
                    Reduction::Max => elements.for_each(|(out, x)| *out = out.max(*x)),
                }
            }
        });
    }))
}
