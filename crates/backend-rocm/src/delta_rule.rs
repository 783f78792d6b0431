//! The gated delta rule in chunks on the matrix cores for long spans, beside the portable kernel for short ones.
//!
//! A chunk has as many tokens as the side of a matrix instruction, and a wave takes as many channels.

use anyhow::Result;
use celer_core::{
    Call, KernelChoice, Provider, Query, Rows, Support, inventory, ops, require, require_device,
};
use celer_gpu_kernels::{
    Address, Build, Builder, DeltaRuleArgs, Launcher, QUERY_RUN, RowsArg, SequentialDeltaRule, Tensor,
    kernel_file, kernel_struct,
};

use crate::TUNED;
use crate::target::{self, MATRIX_CORES, MMA_DIM};

/// With wider keys, a wave's state would not fit its registers.
const MAX_KEY_DIM: usize = 128;
/// The size of the kernels' `TokenTerms`.
const TERMS_BYTES: usize = 96;

kernel_struct! {
    struct ChunkedDeltaRuleArgs {
        rule: DeltaRuleArgs,
        runs: Address as "const QueryRun*",
        /// One for each row and head.
        terms: RowsArg as "Rows<TokenTerms>",
    }
}

inventory::submit!(Provider {
    set: TUNED,
    op: ops::DELTA_RULE.name,
    name: "rocm-matrix-core",
    priority: 10,
    supports,
    build: &(build as Build),
});

fn supports(query: &Query) -> Support {
    require_device(query.abilities.has(MATRIX_CORES), "a device with matrix cores")?;
    let op = query.node.expect(ops::DELTA_RULE)?;
    let fits = op.key_dim.is_multiple_of(MMA_DIM)
        && op.value_dim.is_multiple_of(MMA_DIM)
        && op.key_dim <= MAX_KEY_DIM;
    require(fits, "its sizes are not multiples of 16, or the key size is over 128")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let [q, k, v, a, _] = builder.tensors(&call.inputs);
    let (heads, threads) = (a.width, target::wave_size(builder.abilities()));
    let has_operands = [q, k].iter().all(Tensor::is_aligned_bf16);
    builder.need_workspace(builder.max_rows(Rows::Tokens) * heads * TERMS_BYTES);
    let sequential = SequentialDeltaRule::new(builder, call)?;
    let [terms_kernel, chunks_kernel] = ["delta_terms", "chunked_delta_rule"].map(|entry| {
        sequential.sibling(kernel_file!("delta_chunks.hip"), entry).define("TERMS_BYTES", TERMS_BYTES)
    });

    Ok(Box::new(move |step, out| {
        let runs = step.shape.runs;
        // A chunk rounds in its own way, so the results depend on where a step cuts a prompt.
        if runs == 0 || !has_operands || step.shape.kernel_choice != KernelChoice::BySize {
            return out.push(sequential.launch(step, runs));
        }
        let terms = RowsArg { data: step.workspace, stride: heads as i32, width: heads as i32 };
        let args = ChunkedDeltaRuleArgs { rule: sequential.args(step), runs: step.runs, terms };
        out.push(terms_kernel.launch([heads, runs, QUERY_RUN / MMA_DIM], threads).args(args));
        out.push(chunks_kernel.launch([v.width / MMA_DIM, runs, 1], threads).args(args));
        if step.shape.short_rows > 0 {
            out.push(sequential.launch(step, 0));
        }
    }))
}
