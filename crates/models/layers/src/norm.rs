//! [RMSNorm](https://arxiv.org/abs/1910.07467), over a whole row or over each head.

use anyhow::Result;
use celer_core::ops::{self, GroupRmsNorm, RmsNorm};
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
        Self::read(config, "rms_norm_eps")
    }

    /// A norm whose epsilon is under `key`.
    pub fn read(config: &Config, key: &str) -> Result<Self> {
        let eps: f32 = config.get(key)?;
        if !(0.0..=1.0).contains(&eps) {
            return Err(config.invalid(key, "from 0 to 1"));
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
        let norm = self.declare(g, module, head_dim);
        g.op(ops::RMS_NORM, [x], norm)
    }

    /// Normalises each of some equal groups separately. The weight vector is as long as the row.
    pub fn per_group(&self, g: &mut Graph, x: Value, module: Weights, groups: usize) -> Result<Value> {
        let norm = self.declare(g, module, g.shape(x).width);
        match groups {
            1 => g.op(ops::RMS_NORM, [x], norm),
            _ => g.op(ops::GROUP_RMS_NORM, [x], GroupRmsNorm { norm, groups }),
        }
    }

    /// Normalises each run of `len` elements, with a gain of one.
    pub fn weightless(&self, g: &mut Graph, x: Value, len: usize) -> Result<Value> {
        let gain = g.constant(len, 1, 1.0);
        g.op(ops::RMS_NORM, [x], RmsNorm { gain, eps: self.eps, offset: 0.0 })
    }

    fn declare(&self, g: &mut Graph, module: Weights, len: usize) -> RmsNorm {
        let mut gain = module.gain(len);
        if let Some((witness, shape)) = &self.whole_beside {
            let origin = gain.origin.clone().beside(witness, shape).or(gain.origin.plus_one());
            gain = Declared { origin, ..gain };
        }
        RmsNorm { gain: g.declare(gain), eps: self.eps, offset: self.offset }
    }
}
