//! Weights: declared by a model from its config, and bound to data afterwards.

mod codebook;
mod declared;
mod format;
mod ggml;
mod slab;
mod weight;

pub use codebook::{Codebook, Levels};
pub use declared::{Declared, Origin, Param, Role, Weights};
pub use format::{Code, Format, Multiplier, Quantized, ScaleType, e2m1_to_f32, e4m3_to_f32};
pub use slab::Slab;
pub use weight::{RowSource, Weight};
