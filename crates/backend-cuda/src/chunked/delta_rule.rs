//! The provider of the gated delta rule. delta_chunks.cuh says how its two kernels take long spans.

use anyhow::Result;
use celer_core::ops;
use celer_core::{Call, DType, Provider, Query, Rows, Support, inventory, require};
use celer_gpu_kernels::{
    Address, Build, Builder, DeltaRuleArgs, Launcher, QUERY_RUN, RowsArg, SequentialDeltaRule, kernel_file,
    kernel_struct,
};

use super::{CHUNK_TOKENS, ChunkKernel, TILE, can_copy_to_tiles, fits_tiles, should_chunk, tile_bytes};
use crate::KERNEL_SET;
use crate::hardware::ROW_PADDING_BYTES;

inventory::submit!(Provider {
    set: KERNEL_SET,
    op: ops::DELTA_RULE.name,
    name: "cuda-chunked",
    priority: 10,
    supports,
    build: &(build as Build),
});

/// The bf16 terms of one token and head.
const TERMS: usize = 2 * CHUNK_TOKENS;
/// The size of the kernels' `TokenFactors`.
const FACTORS_BYTES: usize = 4 * size_of::<f32>();
/// An SM has this many tensor cores. With more warps than that in a block, fewer SMs would do the same work.
const MAX_BLOCK_WARPS: usize = 4;

kernel_struct! {
    struct ChunkedDeltaRuleArgs {
        rule: DeltaRuleArgs,
        runs: Address as "const QueryRun*",
        /// What the first kernel leaves for the second, for each row and head.
        terms: RowsArg as "Rows<bf16>",
        factors: RowsArg as "Rows<TokenFactors>",
    }
}

fn supports(query: &Query) -> Support {
    let rule = query.node.expect(ops::DELTA_RULE)?;
    require(fits_tiles(rule.key_dim), "the key size is not 16, 32, ... 128")?;
    require(rule.value_dim.is_multiple_of(TILE), "the value size is not a multiple of 16")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = *call.node.expect(ops::DELTA_RULE)?;
    let [q, k, v, a, _] = builder.tensors(&call.inputs);
    let can_chunk = can_copy_to_tiles(&[q, k, v]);
    let heads = a.width;
    let terms_row_bytes = heads * TERMS * DType::Bf16.bytes();
    builder.need_workspace(builder.max_rows(Rows::Tokens) * (terms_row_bytes + heads * FACTORS_BYTES));

    let sequential = SequentialDeltaRule::new(builder, call)?;
    let source = sequential.sibling(kernel_file!("solve_chunks.cu"), "solve_chunks");
    let solve = ChunkKernel::new(source, CHUNK_TOKENS / TILE, solve_shared_bytes(op.key_dim));
    let warps = (1..=MAX_BLOCK_WARPS).rfind(|warps| op.value_dim.is_multiple_of(warps * TILE)).unwrap_or(1);
    let channels = warps * TILE;
    let source = sequential.sibling(kernel_file!("chunked_delta_rule.cu"), "chunked_delta_rule");
    let recurrence = ChunkKernel::new(source, warps, recurrence_shared_bytes(op.key_dim, channels));

    Ok(Box::new(move |step, out| {
        let runs = step.shape.runs;
        if !can_chunk || !should_chunk(step) {
            return out.push(sequential.launch(step, runs));
        }
        let packed = |data, width: usize| RowsArg { data, stride: width as i32, width: width as i32 };
        let args = ChunkedDeltaRuleArgs {
            rule: sequential.args(step),
            runs: step.runs,
            terms: packed(step.workspace, heads * TERMS),
            factors: packed(step.workspace.plus(step.shape.rows * terms_row_bytes), heads),
        };
        out.push(solve.launch([heads, runs, QUERY_RUN / CHUNK_TOKENS]).args(args));
        out.push(recurrence.launch([v.width / channels, runs, 1]).args(args));
        if step.shape.short_rows > 0 {
            out.push(sequential.launch(step, 0));
        }
    }))
}

fn solve_shared_bytes(key_dim: usize) -> usize {
    const FLOATS_PER_TOKEN: usize = CHUNK_TOKENS + 4;
    2 * tile_bytes(key_dim) + CHUNK_TOKENS * (FLOATS_PER_TOKEN * size_of::<f32>() + ROW_PADDING_BYTES)
}

fn recurrence_shared_bytes(key_dim: usize, channels: usize) -> usize {
    3 * tile_bytes(key_dim) + tile_bytes(channels) + tile_bytes(TERMS) + CHUNK_TOKENS * FACTORS_BYTES
}
