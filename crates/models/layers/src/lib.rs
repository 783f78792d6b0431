//! The blocks that model families share.
//!
//! Each block reads its usual keys from the config, and has public fields for what a family does
//! differently. A [`Decoder`] puts them in order. An encoder starts from its [`Embeddings`].

mod attention;
mod conv;
mod decoder;
mod delta_net;
mod encoder;
mod experts;
mod indexer;
mod latent;
mod layer_types;
mod linear;
mod mamba;
mod mlp;
mod mtp;
mod norm;
mod rope;
mod vision;

use celer_core::{Graph, Value, Weights};

pub use anyhow::Result;
pub use attention::{Attention, Qkv, QkvNorms};
pub use conv::Convolution;
pub use decoder::Decoder;
pub use delta_net::{DeltaNet, DeltaProjections};
pub use encoder::{Embeddings, LayerNorm, Stream, first_token_head};
pub use experts::{Experts, Projection, SharedExperts};
pub use indexer::Indexer;
pub use latent::LatentAttention;
pub use layer_types::{current_name, layer_types, per_layer, sparse_layers, stepped_sparse_layers, windows};
pub use linear::{linear, linear_part, repeat, score};
pub use mamba::Mamba2;
pub use mlp::{Mlp, MlpProjection};
pub use mtp::Mtp;
pub use norm::Norm;
pub use rope::Rotary;
pub use vision::{Siglip, VitLayer, embed_patches, learned_positions, merge_patches};

/// One half of a decoder layer: either its attention or its MLP, or whatever a family has in their place.
pub trait Block {
    /// Transforms the normalised `x`, with the weights under `layer`.
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value>;
}
