//! Weights: declared by a model from its config, and bound to data afterwards.

mod declared;
mod format;
mod slab;
mod weight;

pub use declared::{Declared, Origin, Param, Role, Weights};
pub use format::{Code, Format, Quantized, ScaleType, e2m1_to_f32, e4m3_to_f32};
pub use slab::Slab;
pub use weight::{RowSource, Weight};
