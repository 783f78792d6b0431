//! The lookup of embeddings, and the hashes of n-grams.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, Ngrams};

use super::NAME;
use crate::{Kernel, Loader, provide};

provide!(ops::EMBED, NAME, embed);
provide!(ops::NGRAM_IDS, NAME, ngram_ids);

fn embed(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::EMBED)?;
    let table = loader.matrix(op.table, 1)?;
    Ok(Box::new(move |step, inputs, outputs| {
        let rows = step.rows;
        step.each_row(&mut outputs[0], |row, out| {
            let ids = inputs.first().map_or(std::slice::from_ref(&rows[row].token), |ids| ids.indices(row));
            for (&id, out) in ids.iter().zip(out.chunks_mut(op.table.cols)) {
                table.decode_row(0, id as usize, out);
            }
            out.iter_mut().for_each(|value| *value *= op.scale);
        });
    }))
}

/// The state is the tokens that the next one's n-grams reach back to, latest first.
fn ngram_ids(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let Ngrams { multipliers, heads, boundary, state } = call.node.expect(ops::NGRAM_IDS)?.clone();
    Ok(Box::new(move |step, _, outputs| {
        for segment in step.segments {
            let earlier: &mut [u32] = bytemuck::cast_slice_mut(step.state.recurrent(state, segment));
            for row in segment.rows.clone() {
                let token = step.rows[row].token;
                if step.rows[row].position == 0 {
                    earlier.fill(boundary);
                }
                for (id, head) in
                    bytemuck::cast_slice_mut::<_, u32>(outputs[0].row(row)).iter_mut().zip(&*heads)
                {
                    let terms =
                        [token].into_iter().chain(earlier.iter().copied()).zip(&multipliers[..head.length]);
                    let hash =
                        terms.fold(0, |hash, (token, factor)| hash ^ factor.wrapping_mul(token.into()));
                    *id = head.offset + (hash % u64::from(head.size)) as u32;
                }
                earlier.rotate_right(1);
                earlier[0] = token;
                if token == boundary {
                    earlier.fill(boundary);
                }
            }
        }
    }))
}
