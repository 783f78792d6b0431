//! The provider of Mamba-2's selective scan. scan_chunks.cuh says how it takes long spans.

use anyhow::Result;
use celer_core::{Call, Provider, Query, Support, inventory, ops, require};
use celer_gpu_kernels::{
    Address, Build, Builder, Launcher, ScanArgs, SequentialScan, kernel_file, kernel_struct,
};

use super::{CHUNK_TOKENS, ChunkKernels, ChunkTerms, Sizes, fits_tiles};
use crate::KERNEL_SET;

inventory::submit!(Provider {
    set: KERNEL_SET,
    op: ops::SELECTIVE_SCAN.name,
    name: "cuda-chunked",
    priority: 10,
    supports,
    build: &(build as Build),
});

kernel_struct! {
    struct ChunkedScanArgs {
        scan: ScanArgs,
        runs: Address as "const QueryRun*",
        terms: ChunkTerms,
    }
}

fn supports(query: &Query) -> Support {
    let op = query.node.expect(ops::SELECTIVE_SCAN)?;
    require(
        fits_tiles(op.head_dim, op.state_dim),
        "its sizes are not multiples of 16, or the state size is over 128",
    )
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = *call.node.expect(ops::SELECTIVE_SCAN)?;
    let [x, b, c, dt, z] = builder.tensors(&call.inputs);
    let sizes = Sizes {
        heads: dt.width,
        head_channels: op.head_dim,
        state_width: op.state_dim,
        channel_inputs: 2,
        terms: CHUNK_TOKENS,
        token_floats: 2,
    };
    let sequential = SequentialScan::new(builder, call)?;
    let terms = sequential.sibling(kernel_file!("scan_terms.cu"), "scan_terms");
    let pipeline = sequential.sibling(kernel_file!("chunked_scan.cu"), "chunked_scan");
    let chunked = ChunkKernels::new(builder, sizes, &[x, b, c, z], terms, pipeline);

    Ok(Box::new(move |step, out| {
        let args =
            ChunkedScanArgs { scan: sequential.args(step), runs: step.runs, terms: chunked.terms(step) };
        out.extend(chunked.launches(step, args, |runs| sequential.launch(step, runs)));
    }))
}
