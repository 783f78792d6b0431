//! The rule that adds routed and shared experts to the residual stream one after the other.
//!
//! `x + (routed + shared)` takes two sums that nothing can absorb. In `(x + routed) + shared`, the first joins the sum
//! over the experts, and the second joins the shared experts' last matmul.

use anyhow::Result;

use crate::{FusionRule, Rewrite, Site, ops};

// It runs before the rule that folds a residual into its matmul.
inventory::submit!(FusionRule { name: "add_experts_in_turn", priority: 25, switch: None, propose });

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let outer = site.node().clone();
    let Some(&factor) = outer.attrs(ops::ADD) else { return Ok(None) };
    let Some((position, inner)) = site.sole_producer(outer.inputs[1]) else { return Ok(None) };
    let Some(&shared_factor) = inner.attrs(ops::ADD) else { return Ok(None) };
    let (routed, shared) = (inner.inputs[0], inner.inputs[1]);
    let is_given_by = |value, op| site.sole_producer(value).is_some_and(|(_, node)| node.op == op);
    let can_absorb_both = is_given_by(routed, ops::EXPERT_SUM.name) && is_given_by(shared, ops::MATMUL.name);
    // The first sum takes the inner one's place, so the stream must exist by then.
    let stream_is_ready = site.producer(outer.inputs[0]).is_some_and(|(at, _)| at < position);
    if !can_absorb_both || !stream_is_ready {
        return Ok(None);
    }
    let first = site.module.node(ops::ADD, [outer.inputs[0], routed], factor)?;
    let second =
        site.replacement(ops::ADD, &[first.outputs[0], shared], factor * shared_factor, &outer.outputs)?;
    Ok(Some(Rewrite(vec![(position, vec![first]), (site.position(), vec![second])])))
}
