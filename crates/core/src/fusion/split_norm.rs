//! The rule that removes a norm between matmuls, by giving half of its work to each side.
//!
//! `rms_norm(y) · Wᵀ` equals `(y * gain) · Wᵀ / rms(y)`. So the matmul that gives `y` also applies the gain and sums
//! the squares, and the matmuls that read it scale their results. No kernel then has to see a whole row at once.

use anyhow::Result;

use super::matmul::MatmulNode;
use crate::ops::{self, Prologue, RmsNorm, SQUARES_RUN, Stack};
use crate::{FusionRule, Rewrite, Site};

// It runs after the rules that fold a gate and a residual into their matmuls.
inventory::submit!(FusionRule { name: "split_norm", priority: 15, switch: None, propose });

/// A norm of the residual stream that only matmuls read.
struct NormBetweenMatmuls {
    source: MatmulNode,
    norm: RmsNorm,
    readers: Vec<MatmulNode>,
}

impl NormBetweenMatmuls {
    fn find(site: &Site) -> Option<Self> {
        let norm = *site.node().attrs(ops::RMS_NORM)?;
        let (input, normed) = (site.node().inputs[0], site.node().outputs[0]);

        let (position, _) = site.producer(input)?;
        let source = MatmulNode::at(site, position)?;
        let epilogue = source.op.epilogue;
        let adds_residual = source.op.stack == Stack::One
            && epilogue.residual.is_some()
            && epilogue.gate.is_none()
            && epilogue.next_norm.is_none();
        let whole_runs =
            norm.gain.rows == source.op.weight.rows && norm.gain.rows.is_multiple_of(SQUARES_RUN);
        if !adds_residual || !whole_runs || site.readers(normed).is_empty() {
            return None;
        }

        let mut readers = Vec::new();
        for &position in site.readers(normed) {
            let reader = MatmulNode::at(site, position)?;
            // Only a matmul's input can be rescaled, and not its residual.
            if reader.op.prologue.is_some() || reader.inputs.residual == Some(normed) {
                return None;
            }
            readers.push(reader);
        }
        Some(Self { source, norm, readers })
    }
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(NormBetweenMatmuls { mut source, norm, readers }) = NormBetweenMatmuls::find(site) else {
        return Ok(None);
    };
    source.op.epilogue.next_norm = Some(norm);
    let mut first_half = site.module.node(ops::MATMUL, source.inputs.into_list(), source.op)?;
    first_half.outputs[0] = source.result;
    let (gained, squares) = (first_half.outputs[1], first_half.outputs[2]);

    let mut changes = vec![(source.position, vec![first_half]), (site.position(), Vec::new())];
    for mut reader in readers {
        reader.op.prologue = Some(Prologue::Rescale { eps: norm.eps });
        reader.inputs.x = gained;
        reader.inputs.squares = Some(squares);
        let outputs = site.node_at(reader.position).map(|node| node.outputs.clone()).unwrap_or_default();
        let second_half = site.replacement(ops::MATMUL, &reader.inputs.into_list(), reader.op, &outputs)?;
        changes.push((reader.position, vec![second_half]));
    }
    Ok(Some(Rewrite(changes)))
}
