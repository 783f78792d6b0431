//! A safetensors file of tokens and their logits.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, SafeTensors};

/// Tokens, and the logits that follow each: what `logit-trace --dump` writes and the reference cases hold.
pub struct Logits {
    pub tokens: Vec<u32>,
    /// One row for each token. There is at least one.
    pub rows: Vec<Vec<f32>>,
}

impl Logits {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_tensors(path).with_context(|| format!("cannot read logits from {}", path.display()))
    }

    fn read_tensors(path: &Path) -> Result<Self> {
        let bytes = fs::read(path)?;
        let file = SafeTensors::deserialize(&bytes)?;
        let tokens = file.tensor("tokens")?;
        let logits = file.tensor("logits")?;
        let has_shapes =
            matches!((tokens.shape(), logits.shape()), ([count], [rows @ (1..), (1..)]) if count == rows);
        ensure!(
            has_shapes && tokens.dtype() == Dtype::I32 && logits.dtype() == Dtype::F32,
            "`tokens` must be int32 [positions], and `logits` float32 [positions, vocab]"
        );
        let vocab = logits.shape()[1];
        let rows = logits.data().as_chunks().0.chunks(vocab);
        Ok(Self {
            tokens: tokens.data().as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
            rows: rows.map(|row| row.iter().copied().map(f32::from_le_bytes).collect()).collect(),
        })
    }
}
