//! A model's sizes, from its config or the header of its GGUF file alone.

use anyhow::Result;
use celer_core::{DType, Role};
use serde::Serialize;

use crate::checkpoint::Checkpoint;
use crate::quantization::Quantization;

/// The sizes of the text model, with a tied head counted once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Summary {
    pub model_type: String,
    pub parameters: u64,
    pub weight_bytes: u64,
    /// The bytes that each token takes in a 16-bit KV cache, over all layers. A layer with a window stops
    /// growing once that is full.
    pub kv_bytes_per_token: u64,
    pub context: usize,
}

impl Checkpoint {
    /// The sizes of the model as its config describes it, or as it would be after `quantize`.
    pub fn summary(&self, quantize: Option<Quantization>) -> Result<Summary> {
        let module = self.describe()?;
        let format = self.source().formats(&module, quantize)?;
        let mut parameters = 0;
        let mut weight_bytes = 0;
        for (_, declared) in module.declared() {
            if !matches!(declared.role, Role::Buffer | Role::Ids { .. }) {
                parameters += (declared.rows * declared.cols) as u64;
            }
            weight_bytes += (declared.rows * format(declared)?.row_bytes(declared.cols)) as u64;
        }
        Ok(Summary {
            model_type: self.model_type().to_owned(),
            parameters,
            weight_bytes,
            kv_bytes_per_token: module.states.bytes_per_token(DType::Bf16) as u64,
            context: self.context(),
        })
    }
}
