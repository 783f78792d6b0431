//! The provider of bidirectional_flash.cu, which is the attention of an encoder or a vision tower.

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

const BLOCK_WARPS: usize = 4;
/// A head is copied in vectors of this many values.
const VECTOR_LEN: usize = 8;
/// With larger heads, a warp's registers hold only one tile of queries.
const MAX_TWO_TILE_DIM: usize = 96;
/// The most elements in a tile of keys, and the most keys.
const MAX_TILE_ELEMENTS: usize = 8192;
const MAX_TILE_KEYS: usize = 64;

fn supports(query: &Query) -> Support {
    let attention = query.node.expect(ops::BIDIRECTIONAL_ATTENTION)?;
    let head_dim = attention.head_dim;
    let fits_a_warp = head_dim.is_multiple_of(VECTOR_LEN) && head_dim <= MAX_WARP_OUTPUT_DIM;
    require(fits_a_warp, "the head size is not 8, 16, ... 256")?;
    // The kernel finds the greatest score before it scales it.
    require(attention.scale > 0.0, "the scale is not positive")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let attention = Bidirectional::new(builder, call)?;
    if !attention.inputs.iter().all(Tensor::is_aligned_bf16) {
        return Ok(attention.into_portable_launcher());
    }
    let padded_dim = attention.head_dim.next_multiple_of(HEAD_DIM_STEP);
    let tile_keys = (MAX_TILE_ELEMENTS / padded_dim.next_power_of_two()).min(MAX_TILE_KEYS);
    // A window would start the tiles of keys elsewhere for a larger block, and so change a text's bits.
    let has_window = call.node.expect(ops::BIDIRECTIONAL_ATTENTION)?.radius.is_some();
    let may_double = padded_dim <= MAX_TWO_TILE_DIM && !has_window;
    let [single, double] = [1, 2].map(|warp_tiles| {
        let block_queries = BLOCK_WARPS * warp_tiles * TILE_QUERIES;
        let kernel = attention
            .kernel(kernel_file!("bidirectional_flash.cu"), "bidirectional_flash", block_queries)
            .define("KEY_DIM", padded_dim)
            .define("KV", DType::Bf16)
            .define("KV_TILE_KEYS", tile_keys)
            .define("WARP_TILES", warp_tiles);
        (kernel, block_queries)
    });
    Ok(Box::new(move |step, out| {
        // Two tiles of queries share each load of the keys and values. Short texts would leave warps idle with them.
        let is_one_long_span = step.shape.sequences == 1 && step.shape.runs > 1;
        let &(ref kernel, block_queries) = if may_double && is_one_long_span { &double } else { &single };
        let shared_bytes = (block_queries + 2 * tile_keys) * padded_row_bytes(padded_dim);
        out.push(attention.launch(kernel, block_queries, BLOCK_WARPS * WARP_SIZE, step).shared(shared_bytes));
    }))
}
