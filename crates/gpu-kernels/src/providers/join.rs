//! The op and the rule that fuse the end of a residual branch into one launch of norm.cu.

use anyhow::Result;
use celer_core::ops::{self, RmsNorm};
use celer_core::{FusionRule, Node, Op, Param, Rewrite, Site, Value, inventory};

inventory::submit!(FusionRule { name: JOIN.name, priority: 5, switch: None, propose });

/// Adds a branch to the residual stream.
///
/// Its inputs are `[residual, branch]`, and then the experts' shares if the branch is their results. It gives
/// `[sum]`, and then the norm of the sum if it has one.
pub(super) const JOIN: Op<Stages> = Op {
    name: "join",
    shapes: |stages, inputs| {
        let mut outputs = (ops::ADD.shapes)(&stages.factor, &[inputs[0], inputs[0]])?;
        if let Some(norm) = &stages.norm {
            outputs.extend((ops::RMS_NORM.shapes)(norm, &outputs)?);
        }
        Ok(outputs)
    },
};

/// The stages of norm.cu, in the order that they run.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stages {
    pub(super) branch_norm: Option<RmsNorm>,
    /// What the branch is multiplied by before it is added.
    pub(super) factor: f32,
    /// The weight that the sum is multiplied by.
    pub(super) sum_scale: Option<Param>,
    pub(super) norm: Option<RmsNorm>,
}

/// The fused op so far, as the rule works outwards from an `add`.
struct Join {
    stages: Stages,
    residual: Value,
    branch: Vec<Value>,
    sum: Value,
    normed: Option<Value>,
    /// The positions of the nodes other than the `add`.
    absorbed: Vec<usize>,
}

impl Join {
    fn at_add(site: &Site) -> Option<Self> {
        let add = site.node();
        Some(Self {
            stages: Stages { factor: *add.attrs(ops::ADD)?, ..Stages::default() },
            residual: add.inputs[0],
            branch: vec![add.inputs[1]],
            sum: add.outputs[0],
            normed: None,
            absorbed: Vec::new(),
        })
    }

    fn absorb_branch_norm(&mut self, site: &Site) {
        if let Some((at, node)) = site.sole_producer(self.branch[0])
            && let Some(norm) = whole_row_norm(site, node)
        {
            (self.stages.branch_norm, self.branch) = (Some(norm), node.inputs.clone());
            self.absorbed.push(at);
        }
    }

    fn absorb_expert_sum(&mut self, site: &Site) {
        if let Some((at, node)) = site.sole_producer(self.branch[0])
            && node.op == ops::EXPERT_SUM.name
        {
            self.branch = node.inputs.clone();
            self.absorbed.push(at);
        }
    }

    fn absorb_sum_scale(&mut self, site: &Site) {
        if let Some((at, node)) = site.sole_reader(self.sum)
            && let Some(&scale) = node.attrs(ops::LEARNED_SCALE)
        {
            (self.stages.sum_scale, self.sum) = (Some(scale), node.outputs[0]);
            self.absorbed.push(at);
        }
    }

    fn absorb_next_norm(&mut self, site: &Site) {
        for &at in site.readers(self.sum) {
            if let Some(node) = site.node_at(at)
                && let Some(norm) = whole_row_norm(site, node)
            {
                (self.stages.norm, self.normed) = (Some(norm), Some(node.outputs[0]));
                self.absorbed.push(at);
                return;
            }
        }
    }
}

/// The node's norm, if it is one of whole rows rather than of each head.
fn whole_row_norm(site: &Site, node: &Node) -> Option<RmsNorm> {
    node.attrs(ops::RMS_NORM)
        .copied()
        .filter(|norm| norm.gain.rows == site.module.shape(node.inputs[0]).width)
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(mut join) = Join::at_add(site) else { return Ok(None) };
    join.absorb_branch_norm(site);
    join.absorb_expert_sum(site);
    join.absorb_sum_scale(site);
    // A sum with nothing but a norm after it is left to `fused_add_rms_norm`, which has a switch of its own.
    if join.absorbed.is_empty() {
        return Ok(None);
    }
    join.absorb_next_norm(site);

    let inputs = [&[join.residual], &join.branch[..]].concat();
    let outputs: Vec<_> = [join.sum].into_iter().chain(join.normed).collect();
    let fused = site.replacement(JOIN, &inputs, join.stages, &outputs)?;
    Ok(site.rewrite(vec![fused], join.absorbed))
}
