//! The provider of Mamba-2's selective scan, which takes long spans in chunks on the tensor cores.

use anyhow::Result;
use celer_core::ops::{self, SelectiveScan};
use celer_core::{Call, Provider, Query, Support, inventory, require};
use celer_gpu_kernels::{
    Address, Build, Builder, Launcher, ScanArgs, SequentialScan, kernel_file, kernel_struct,
};

use super::{CHUNK_TOKENS, ChunkKernel, TILE, can_copy_to_tiles, fits_tiles, should_chunk, tile_bytes};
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
    }
}

fn supports(query: &Query) -> Support {
    let scan = query.node.expect(ops::SELECTIVE_SCAN)?;
    let fits = fits_tiles(scan.head_dim) && fits_tiles(scan.state_dim);
    require(fits, "the head and state sizes are not 16, 32, ... 128")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = *call.node.expect(ops::SELECTIVE_SCAN)?;
    let [x, b, c, dt, z] = builder.tensors(&call.inputs);
    let can_chunk = can_copy_to_tiles(&[x, b, c]) && z.is_aligned();

    let sequential = SequentialScan::new(builder, call)?;
    let source = sequential.sibling(kernel_file!("chunked_scan.cu"), "chunked_scan");
    let chunked = ChunkKernel::new(source, op.head_dim / TILE, shared_bytes(&op));
    Ok(Box::new(move |step, out| {
        let runs = step.shape.runs;
        if !can_chunk || !should_chunk(step) {
            return out.push(sequential.launch(step, runs));
        }
        let args = ChunkedScanArgs { scan: sequential.args(step), runs: step.runs };
        out.push(chunked.launch([dt.width, runs, 1]).args(args));
        if step.shape.short_rows > 0 {
            out.push(sequential.launch(step, 0));
        }
    }))
}

fn shared_bytes(op: &SelectiveScan) -> usize {
    let decays = op.head_dim / TILE * 2 * CHUNK_TOKENS * size_of::<f32>();
    3 * tile_bytes(op.state_dim) + tile_bytes(op.head_dim) + tile_bytes(CHUNK_TOKENS) + decays
}
