//! The provider of bidirectional_flash.cu, which is an encoder's attention.

use anyhow::Result;
use celer_core::{Call, DType, Provider, Query, Support, inventory, ops, require};
use celer_gpu_kernels::{Bidirectional, Build, Builder, Launcher, Tensor, WARP_SIZE, kernel_file};

use super::problem::MAX_WARP_OUTPUT_DIM;
use super::{HEAD_DIM_STEP, TILE_QUERIES};
use crate::KERNEL_SET;
use crate::hardware::padded_row_bytes;

inventory::submit!(Provider {
    set: KERNEL_SET,
    op: ops::BIDIRECTIONAL_ATTENTION.name,
    name: "cuda-flash",
    priority: 10,
    supports,
    build: &(build as Build),
});

/// Most texts are short, so a larger block would have many idle warps.
const BLOCK_QUERIES: usize = 64;
/// The most elements in a tile of keys, and the most keys.
const MAX_TILE_ELEMENTS: usize = 8192;
const MAX_TILE_KEYS: usize = 64;

fn supports(query: &Query) -> Support {
    let attention = query.node.expect(ops::BIDIRECTIONAL_ATTENTION)?;
    let head_dim = attention.head_dim;
    let fits_a_warp = head_dim.is_multiple_of(HEAD_DIM_STEP) && head_dim <= MAX_WARP_OUTPUT_DIM;
    require(fits_a_warp, "the head size is not 16, 32, ... 256")?;
    // The kernel finds the greatest score before it scales it.
    require(attention.scale > 0.0, "the scale is not positive")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let attention = Bidirectional::new(builder, call)?;
    if !attention.inputs.iter().all(Tensor::is_aligned_bf16) {
        return Ok(attention.into_portable_launcher());
    }
    let tile_keys = (MAX_TILE_ELEMENTS / attention.head_dim.next_power_of_two()).min(MAX_TILE_KEYS);
    let kernel = attention
        .kernel(kernel_file!("bidirectional_flash.cu"), "bidirectional_flash", BLOCK_QUERIES)
        .define("KEY_DIM", attention.head_dim)
        .define("KV", DType::Bf16)
        .define("KV_TILE_KEYS", tile_keys);
    let shared_bytes = (BLOCK_QUERIES + 2 * tile_keys) * padded_row_bytes(attention.head_dim);
    let threads = BLOCK_QUERIES / TILE_QUERIES * WARP_SIZE;
    Ok(Box::new(move |step, out| {
        out.push(attention.launch(&kernel, BLOCK_QUERIES, threads, step).shared(shared_bytes));
    }))
}
