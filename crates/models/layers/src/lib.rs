//! The blocks that model families share.
//!
//! Each block reads its usual keys from the config, and has public fields for what a family does
//! differently. A [`Decoder`] puts them in order.

mod attention;
mod decoder;
mod experts;
mod linear;
mod mlp;
mod norm;
mod rope;

use celer_core::{Graph, Value, Weights};

pub use anyhow::Result;
pub use attention::{Attention, Qkv, layer_types, windows};
pub use decoder::Decoder;
pub use experts::{Experts, Projection, SharedExperts};
pub use linear::{linear, linear_part};
pub use mlp::Mlp;
pub use norm::Norm;
pub use rope::Rotary;

/// One half of a decoder layer: either its attention or its MLP, or whatever a family has in their place.
pub trait Block {
    /// Transforms the normalised `x`, with the weights under `layer`.
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value>;
}
