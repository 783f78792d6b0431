//! [RMSNorm](https://arxiv.org/abs/1910.07467), over a whole row or over each head.

use anyhow::Result;
use celer_core::ops::{self, RmsNorm};
use celer_core::{Config, Declared, Graph, Value, Weights};

#[derive(Clone, Debug)]
pub struct Norm {
    pub eps: f32,
    /// Added to the stored weight. It is 1 for families that multiply by `1 + weight`, and otherwise 0.
    pub offset: f32,
    /// For a family whose checkpoints differ in whether the 1 has already been added to the weights: the name
    /// and shape of a tensor that is found only in the checkpoints where it has.
    pub whole_beside: Option<(Weights, Vec<usize>)>,
}

impl Norm {
    pub fn new(config: &Config) -> Result<Self> {
        let eps: f32 = config.get("rms_norm_eps")?;
        if !(0.0..=1.0).contains(&eps) {
            return Err(config.invalid("rms_norm_eps", "from 0 to 1"));
        }
        Ok(Self::with_eps(eps))
    }

    pub fn with_eps(eps: f32) -> Self {
        Self { eps, offset: 0.0, whole_beside: None }
    }

    /// Normalises the whole row.
    pub fn apply(&self, g: &mut Graph, x: Value, module: Weights) -> Result<Value> {
        self.per_head(g, x, module, g.shape(x).width)
    }

    /// Normalises each head separately. All the heads share one weight vector.
    pub fn per_head(&self, g: &mut Graph, x: Value, module: Weights, head_dim: usize) -> Result<Value> {
        let mut gain = module.gain(head_dim);
        if let Some((witness, shape)) = &self.whole_beside {
            let origin = gain.origin.clone().beside(witness, shape).or(gain.origin.plus_one());
            gain = Declared { origin, ..gain };
        }
        let gain = g.declare(gain);
        g.op(ops::RMS_NORM, [x], RmsNorm { gain, eps: self.eps, offset: self.offset })
    }
}
