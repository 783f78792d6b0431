//! The provider of Mamba-2's selective scan, which takes long spans in chunks on the tensor cores.

use anyhow::Result;
use celer_core::ops::{self, SelectiveScan};
use celer_core::{Call, DType, KernelChoice, Provider, Query, Support, inventory, require};
use celer_gpu_kernels::{
    Address, Build, Builder, Launcher, ScanArgs, SequentialScan, WARP_SIZE, kernel_file, kernel_struct,
};

use crate::KERNEL_SET;
use crate::hardware::ROW_PADDING_BYTES;

inventory::submit!(Provider {
    set: KERNEL_SET,
    op: ops::SELECTIVE_SCAN.name,
    name: "cuda-chunked",
    priority: 10,
    supports,
    build: &(build as Build),
});

const CHUNK_TOKENS: usize = 64;
/// The side of the squares that the kernel multiplies. Each warp takes this many of a head's channels.
const TILE: usize = 16;
/// With a larger head or state, the tiles would not fit the shared memory of every GPU.
const MAX_DIM: usize = 128;

kernel_struct! {
    struct ChunkedScanArgs {
        scan: ScanArgs,
        runs: Address as "const QueryRun*",
    }
}

fn supports(query: &Query) -> Support {
    let scan = query.node.expect(ops::SELECTIVE_SCAN)?;
    let fits = |dim: usize| dim.is_multiple_of(TILE) && dim <= MAX_DIM;
    require(fits(scan.head_dim) && fits(scan.state_dim), "the head and state sizes are not 16, 32, ... 128")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = *call.node.expect(ops::SELECTIVE_SCAN)?;
    let [x, b, c, dt, z] = builder.tensors(&call.inputs);
    let can_copy = [x, b, c].iter().all(|input| input.dtype == DType::Bf16 && input.is_aligned());
    let can_chunk = can_copy && z.is_aligned();

    let sequential = SequentialScan::new(builder, call)?;
    let shared_bytes = shared_bytes(&op);
    let chunked = sequential
        .sibling(kernel_file!("chunked_scan.cu"), "chunked_scan")
        .define("CHUNK_TOKENS", CHUNK_TOKENS)
        .define("SHARED_BYTES", shared_bytes);
    let threads = op.head_dim / TILE * WARP_SIZE;
    Ok(Box::new(move |step, out| {
        let runs = step.shape.runs;
        // A chunk rounds in its own way, so the results would depend on where the step cuts a prompt.
        if runs == 0 || !can_chunk || step.shape.kernel_choice != KernelChoice::BySize {
            return out.push(sequential.launch(step, runs));
        }
        let args = ChunkedScanArgs { scan: sequential.args(step), runs: step.runs };
        out.push(chunked.launch([dt.width, runs, 1], threads).shared(shared_bytes).args(args));
        if step.shape.short_rows > 0 {
            out.push(sequential.launch(step, 0));
        }
    }))
}

/// The size of the kernel's `SharedMemory`, which checks that this is enough.
fn shared_bytes(op: &SelectiveScan) -> usize {
    let tile = |width: usize| CHUNK_TOKENS * (width * DType::Bf16.bytes() + ROW_PADDING_BYTES);
    let decays = op.head_dim / TILE * 2 * CHUNK_TOKENS * size_of::<f32>();
    3 * tile(op.state_dim) + tile(op.head_dim) + tile(CHUNK_TOKENS) + decays
}
