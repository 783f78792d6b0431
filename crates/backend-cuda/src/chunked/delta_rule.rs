//! The provider of the gated delta rule. delta_chunks.cuh says how it takes long spans.

use anyhow::Result;
use celer_core::{Call, Provider, Query, Support, inventory, ops, require};
use celer_gpu_kernels::{
    Address, Build, Builder, DeltaRuleArgs, Launcher, SequentialDeltaRule, kernel_file, kernel_struct,
};

use super::{CHUNK_TOKENS, ChunkKernels, ChunkTerms, Sizes, fits_tiles};
use crate::KERNEL_SET;

inventory::submit!(Provider {
    set: KERNEL_SET,
    op: ops::DELTA_RULE.name,
    name: "cuda-chunked",
    priority: 10,
    supports,
    build: &(build as Build),
});

kernel_struct! {
    struct ChunkedDeltaRuleArgs {
        rule: DeltaRuleArgs,
        runs: Address as "const QueryRun*",
        terms: ChunkTerms,
    }
}

fn supports(query: &Query) -> Support {
    let op = query.node.expect(ops::DELTA_RULE)?;
    require(
        fits_tiles(op.value_dim, op.key_dim),
        "its sizes are not multiples of 16, or the key size is over 128",
    )
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = *call.node.expect(ops::DELTA_RULE)?;
    let [q, k, v, a, _] = builder.tensors(&call.inputs);
    let sizes = Sizes {
        heads: a.width,
        head_channels: op.value_dim,
        state_width: op.key_dim,
        channel_inputs: 1,
        terms: 2 * CHUNK_TOKENS,
        // A padded row of A, and four factors.
        token_floats: CHUNK_TOKENS + 8,
    };
    let sequential = SequentialDeltaRule::new(builder, call)?;
    let terms = sequential.sibling(kernel_file!("delta_terms.cu"), "delta_terms");
    let pipeline = sequential.sibling(kernel_file!("chunked_delta_rule.cu"), "chunked_delta_rule");
    let chunked = ChunkKernels::new(builder, sizes, &[q, k, v], terms, pipeline);

    Ok(Box::new(move |step, out| {
        let args =
            ChunkedDeltaRuleArgs { rule: sequential.args(step), runs: step.runs, terms: chunked.terms(step) };
        out.extend(chunked.launches(step, args, |runs| sequential.launch(step, runs)));
    }))
}
