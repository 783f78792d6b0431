//! The rule that gathers the ops around a residual sum into a [`JOIN`].

use anyhow::Result;
use celer_core::ops::{self, Activation, RmsNorm};
use celer_core::{FusionRule, Node, Rewrite, Site, Value, inventory};

use super::{JOIN, MAX_READERS, Stages};

inventory::submit!(FusionRule { name: JOIN.name, priority: 5, switch: None, propose });

/// The fused op so far, as the rule works outwards from an `add`.
struct Join {
    stages: Stages,
    residual: Value,
    branch: Value,
    shares: Option<Value>,
    side: Option<Value>,
    side_gate: Option<Value>,
    sum: Value,
    normed: Vec<Value>,
    /// The positions of the nodes other than the `add`.
    absorbed: Vec<usize>,
}

/// A norm of whole rows, rather than of each head.
struct RowNorm {
    position: usize,
    op: RmsNorm,
    input: Value,
    result: Value,
}

impl RowNorm {
    fn at(site: &Site, position: usize) -> Option<Self> {
        let node = site.node_at(position)?;
        let (op, input) = (*node.attrs(ops::RMS_NORM)?, node.inputs[0]);
        let is_whole_row = op.gain.rows == site.module.shape(input).width;
        is_whole_row.then_some(Self { position, op, input, result: node.outputs[0] })
    }

    /// The one that gives `value`, if only one node reads that value.
    fn giving(site: &Site, value: Value) -> Option<Self> {
        Self::at(site, site.sole_producer(value)?.0)
    }

    /// The norms of two parallel branches, if `add` is their plain sum.
    fn pair_in(site: &Site, add: &Node) -> Option<[Self; 2]> {
        add.attrs(ops::ADD).filter(|&&factor| factor == 1.0)?;
        Some([Self::giving(site, add.inputs[0])?, Self::giving(site, add.inputs[1])?])
    }
}

impl Join {
    fn at_add(site: &Site) -> Option<Self> {
        let add = site.node();
        Some(Self {
            stages: Stages { factor: *add.attrs(ops::ADD)?, ..Stages::default() },
            residual: add.inputs[0],
            branch: add.inputs[1],
            shares: None,
            side: None,
            side_gate: None,
            sum: add.outputs[0],
            normed: Vec::new(),
            absorbed: Vec::new(),
        })
    }

    fn absorb_branch_norm(&mut self, site: &Site) {
        if let Some(norm) = RowNorm::giving(site, self.branch) {
            (self.stages.branch_norm, self.branch) = (Some(norm.op), norm.input);
            self.absorbed.push(norm.position);
        }
    }

    fn absorb_parallel_branches(&mut self, site: &Site) {
        if let Some((at, add)) = site.sole_producer(self.branch)
            && let Some([side, main]) = RowNorm::pair_in(site, add)
        {
            self.stages.parallel_norms = Some([main.op, side.op]);
            (self.branch, self.side) = (main.input, Some(side.input));
            self.absorbed.extend([at, side.position, main.position]);
        }
    }

    fn absorb_gated_side(&mut self, site: &Site) {
        if let Some((at, add)) = site.sole_producer(self.branch)
            && self.side.is_none()
            && add.attrs(ops::ADD) == Some(&1.0)
            && let Some((gating_at, gating)) = site.sole_producer(add.inputs[1])
            && gating.attrs(ops::GATED) == Some(&Activation::Sigmoid)
            && site.module.shape(gating.inputs[0]).width == 1
        {
            (self.stages.gates_side, self.branch) = (true, add.inputs[0]);
            (self.side_gate, self.side) = (Some(gating.inputs[0]), Some(gating.inputs[1]));
            self.absorbed.extend([at, gating_at]);
        }
    }

    fn absorb_expert_sum(&mut self, site: &Site) {
        if let Some((at, node)) = site.sole_producer(self.branch)
            && node.op == ops::EXPERT_SUM.name
        {
            (self.stages.sums_experts, self.branch, self.shares) =
                (true, node.inputs[0], Some(node.inputs[1]));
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

    fn absorb_sum_norms(&mut self, site: &Site) {
        for norm in site.readers(self.sum).iter().filter_map(|&at| RowNorm::at(site, at)).take(MAX_READERS) {
            self.stages.sum_norms.push(norm.op);
            self.normed.push(norm.result);
            self.absorbed.push(norm.position);
        }
    }

    /// The matmuls whose input is the sum itself, with their positions.
    fn direct_readers(&self, site: &Site) -> Vec<(usize, Node)> {
        let readers = site.readers(self.sum).iter().filter_map(|&at| Some((at, site.node_at(at)?.clone())));
        readers.filter(|(_, node)| node.op == ops::MATMUL.name && node.inputs[0] == self.sum).collect()
    }
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(mut join) = Join::at_add(site) else { return Ok(None) };
    // The sum of two parallel branches is left for the residual sum that follows it.
    if RowNorm::pair_in(site, site.node()).is_some() {
        return Ok(None);
    }
    join.absorb_branch_norm(site);
    join.absorb_parallel_branches(site);
    join.absorb_gated_side(site);
    join.absorb_expert_sum(site);
    join.absorb_sum_scale(site);
    // A sum with nothing but a norm after it is left to `fused_add_rms_norm`, which has a switch of its own.
    if join.absorbed.is_empty() {
        return Ok(None);
    }
    join.absorb_sum_norms(site);
    let mut matmuls = if join.normed.is_empty() { join.direct_readers(site) } else { Vec::new() };
    join.stages.copies = !matmuls.is_empty();

    let inputs = [Some(join.residual), Some(join.branch), join.shares, join.side, join.side_gate];
    let mut fused = site.module.node(JOIN, Vec::from_iter(inputs.into_iter().flatten()), join.stages)?;
    for (output, existing) in fused.outputs.iter_mut().zip([join.sum].into_iter().chain(join.normed)) {
        *output = existing;
    }
    for (_, matmul) in &mut matmuls {
        matmul.inputs[0] = fused.outputs[1];
    }
    let gaps = join.absorbed.into_iter().map(|at| (at, Vec::new()));
    let changed = matmuls.into_iter().chain([(site.position(), fused)]).map(|(at, node)| (at, vec![node]));
    Ok(Some(Rewrite(gaps.chain(changed).collect())))
}
