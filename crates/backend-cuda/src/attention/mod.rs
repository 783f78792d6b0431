//! The provider of attention on the tensor cores.
//!
//! A step may mix long spans, which are being prefilled, with short ones, which are decoding. Each kind has a
//! kernel of its own.

mod bidirectional;
mod decode;
mod fusion;
mod latent;
mod prefill;
mod problem;
mod splitting;

use anyhow::Result;
use celer_core::{Call, Provider, Query, Support, Values, inventory, ops, require};
use celer_gpu_kernels::{Build, Builder, Launcher};

use self::decode::Decode;
use self::fusion::{ROPE_ATTENTION, RopeAttention};
use self::prefill::Prefill;
use self::problem::{MAX_WARP_OUTPUT_DIM, Problem};
use crate::KERNEL_SET;

/// The kernels step through a head by the K of an `mma`.
const HEAD_DIM_STEP: usize = 16;
/// The queries in one `mma` tile.
const TILE_QUERIES: usize = 16;

const fn provider(op: &'static str) -> Provider {
    Provider { set: KERNEL_SET, op, name: "cuda-flash", priority: 10, supports, build: &(build as Build) }
}

inventory::submit!(provider(ops::ATTENTION.name));
inventory::submit!(provider(ROPE_ATTENTION.name));

fn supports(query: &Query) -> Support {
    let attention = RopeAttention::of(query.node)?.attention;
    let layout = attention.cache.layout;
    require(layout.values == Values::Own(layout.key_dim), "the values are not the keys' size")?;
    let fits_a_warp = layout.key_dim.is_multiple_of(HEAD_DIM_STEP) && layout.key_dim <= MAX_WARP_OUTPUT_DIM;
    let fits_two = layout.key_dim == 2 * MAX_WARP_OUTPUT_DIM;
    require(fits_a_warp || fits_two, "the head size is not 16, 32, ... 256 or 512")?;
    // The kernels find the greatest score before they scale it.
    require(attention.scale > 0.0, "the scale is not positive")
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let problem = Problem::new(builder, call)?;
    let decode = Decode::new(builder, &problem)?;
    let prefill = Prefill::new(builder, &problem);
    Ok(Box::new(move |step, out| {
        if step.shape.runs > 0 {
            prefill.launch(&problem, step, out);
        }
        if step.shape.short_rows > 0 {
            out.push(decode.launch(&problem, step));
        }
    }))
}
