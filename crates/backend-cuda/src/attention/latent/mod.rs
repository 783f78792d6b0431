//! Multi-head latent attention, with the matmuls on either side of it, in whichever form suits the step.
//!
//! A model describes the absorbed form, which reads each cached latent once for all the heads. That suits decoding. But
//! its dot products are three times as long as those of each head's own keys and values, so for a long span it is
//! quicker to expand those from the cache first.

mod absorbed;
mod expanded;

use anyhow::Result;
use celer_core::ops::{self, Matmul, Stack};
use celer_core::{
    Call, FusionRule, KernelChoice, Node, Op, Provider, Query, Rewrite, Shape, Site, Support, View,
    inventory, require,
};
use celer_gpu_kernels::{
    Build, Builder, LATENT_APPEND_NAME, Launcher, StepShape, supports_matmul_with_split_norm,
};

use self::absorbed::LatentAttention;
use self::expanded::{Expanded, OUTPUT_STEP};
use super::problem::MAX_WARP_OUTPUT_DIM;
use crate::{KERNEL_SET, matmul};

/// `[q_plain]`: the matmul that takes each head's query into the latent space, which only the absorbed form needs.
const ABSORB_QUERIES: Op<LatentLayer> =
    Op { name: "absorb_queries", shapes: |layer, inputs| (ops::MATMUL.shapes)(&layer.embed, inputs) };

/// `[q, q_plain]`: attention and the matmul out of the latent space. It gives that result, and has room for the one
/// between them.
const LATENT_ATTENTION: Op<LatentLayer> = Op { name: "latent_attention", shapes: LatentLayer::shapes };

// It runs after the rule that fuses the append, which looks for the plain attention.
inventory::submit!(FusionRule { name: LATENT_ATTENTION.name, priority: 17, switch: None, propose });
inventory::submit!(provider(ABSORB_QUERIES.name, &(build_absorb_queries as Build)));
inventory::submit!(provider(LATENT_ATTENTION.name, &(build_attention as Build)));

const fn provider(op: &'static str, build: &'static Build) -> Provider {
    Provider { set: KERNEL_SET, op, name: "cuda-latent", priority: 9, supports, build }
}

#[derive(Clone, Debug)]
struct LatentLayer {
    /// The nodes that it was fused from: the queries' matmul, the attention and the results' matmul.
    nodes: [Node; 3],
    embed: Matmul,
    attention: ops::Attention,
    unembed: Matmul,
}

impl LatentLayer {
    fn heads(&self) -> usize {
        self.embed.stack.matrices()
    }

    /// The size of the part of a head's key that is expanded from the latent.
    fn plain_dim(&self) -> usize {
        self.embed.weight.cols
    }

    fn key_dim(&self) -> usize {
        let layout = self.attention.cache.layout;
        self.plain_dim() + layout.key_dim - layout.value_dim()
    }

    fn value_dim(&self) -> usize {
        self.unembed.matrix_rows()
    }

    fn shapes(&self, inputs: &[Shape]) -> Result<Vec<Shape>> {
        let between = (ops::ATTENTION.shapes)(&self.attention, &inputs[..1])?;
        Ok([(ops::MATMUL.shapes)(&self.unembed, &between)?, between].concat())
    }

    /// Whether a step's long spans take the expanded form. Expanding a key costs about as much as this saves on as many
    /// queries as the key has outputs. Its windows round a result, so steps that must not depend on their neighbours
    /// don't.
    fn expands(&self, shape: &StepShape) -> bool {
        let long_spans = shape.sequences.saturating_sub(shape.short_spans).max(1);
        let least_rows = long_spans * (self.plain_dim() + self.value_dim());
        shape.kernel_choice == KernelChoice::BySize && shape.rows - shape.short_rows >= least_rows
    }

    fn absorbs(&self, shape: &StepShape) -> bool {
        shape.short_rows > 0 || !self.expands(shape)
    }
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some((layer, [embed_position, attention_position])) = find_layer(site) else { return Ok(None) };
    let [embed, attention, unembed] = layer.nodes.clone();
    let absorb_queries = site.replacement(ABSORB_QUERIES, &embed.inputs, layer.clone(), &embed.outputs)?;
    let (inputs, outputs) =
        ([attention.inputs[0], embed.inputs[0]], [unembed.outputs[0], attention.outputs[0]]);
    let fused = site.replacement(LATENT_ATTENTION, &inputs, layer, &outputs)?;
    Ok(Some(Rewrite(vec![
        (embed_position, vec![absorb_queries]),
        (attention_position, Vec::new()),
        (site.position(), vec![fused]),
    ])))
}

/// The layer whose results' matmul is under the cursor, and where its other two nodes are.
fn find_layer(site: &Site) -> Option<(LatentLayer, [usize; 2])> {
    let head_matmul = |node: &Node| {
        let matmul = *node.attrs(ops::MATMUL)?;
        (matches!(matmul.stack, Stack::PerHead(_)) && matmul.is_plain() && matmul.bias.is_none())
            .then_some(matmul)
    };
    let unembed = head_matmul(site.node())?;
    let (attention_position, attention_node) = site.sole_producer(site.node().inputs[0])?;
    let attention = *attention_node.attrs(ops::ATTENTION)?;
    let (_, join) = site.sole_producer(attention_node.inputs[0])?;
    let joins_heads =
        join.op == LATENT_APPEND_NAME || join.attrs(ops::CONCAT) == Some(&unembed.stack.matrices());
    let (embed_position, embed_node) = site.sole_producer(join.inputs[0]).filter(|_| joins_heads)?;
    let embed = head_matmul(embed_node)
        .filter(|embed| (embed.stack, embed.matrix_rows()) == (unembed.stack, unembed.weight.cols))?;
    let nodes = [embed_node.clone(), attention_node.clone(), site.node().clone()];
    Some((LatentLayer { nodes, embed, attention, unembed }, [embed_position, attention_position]))
}

fn supports(query: &Query) -> Support {
    let layer = query.node.attrs(ABSORB_QUERIES).map_or_else(|| query.node.expect(LATENT_ATTENTION), Ok)?;
    let [embed, attention, unembed] = &layer.nodes;
    absorbed::supports(&Query { node: attention, ..*query })?;
    for node in [embed, unembed] {
        supports_matmul_with_split_norm(&Query { node, ..*query })?;
    }
    let fill_warps = [layer.plain_dim(), layer.value_dim()].iter().all(|dim| dim.is_multiple_of(OUTPUT_STEP));
    require(fill_warps, "the heads' sizes are not multiples of 32")?;
    let fits = (layer.value_dim()..=MAX_WARP_OUTPUT_DIM).contains(&layer.key_dim());
    require(fits, "a head's key is larger than 256, or smaller than its value")
}

fn build_absorb_queries(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let layer = call.node.expect(ABSORB_QUERIES)?.clone();
    let is_needed_always = !can_expand(builder, &call.inputs);
    let embed = matmul::build(builder, &call.part(&layer.nodes[0], &call.inputs, &call.outputs))?;
    Ok(Box::new(move |step, out| {
        if is_needed_always || layer.absorbs(&step.shape) {
            embed(step, out);
        }
    }))
}

/// The expanded kernel copies the queries' plain parts as they are.
fn can_expand(builder: &Builder, q_plain: &[View]) -> bool {
    let [q_plain] = builder.tensors(q_plain);
    q_plain.is_aligned_bf16()
}

fn build_attention(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let layer = call.node.expect(LATENT_ATTENTION)?.clone();
    let (y, between) = call.outputs.split_at(1);
    let absorbed = LatentAttention::new(builder, &call.part(&layer.nodes[1], &call.inputs[..1], between))?;
    let unembed = matmul::build(builder, &call.part(&layer.nodes[2], between, y))?;
    let expanded =
        can_expand(builder, &call.inputs[1..]).then(|| Expanded::new(builder, &layer, call)).transpose()?;
    Ok(Box::new(move |step, out| {
        let expanded = expanded.as_ref().filter(|_| layer.expands(&step.shape));
        if step.shape.runs > 0 && expanded.is_none() {
            out.push(absorbed.prefill(step));
        }
        if step.shape.short_rows > 0 {
            absorbed.decode(step, out);
        }
        // The matmul takes every row, so it comes before the expanded form writes those that are its own.
        if expanded.is_none() || layer.absorbs(&step.shape) {
            unembed(step, out);
        }
        if let Some(expanded) = expanded {
            expanded.launch(step, out);
        }
    }))
}
