//! The short causal convolution over time that recurrent layers put before their state.

use anyhow::Result;
use celer_core::ops::{self, CausalConv};
use celer_core::{Declared, Graph, Role, Value, Weights};

#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub taps: usize,
    pub bias: bool,
    pub silu: bool,
}

impl Convolution {
    /// The shape of its weight in MLX. PyTorch has the last two axes the other way round, with the same elements.
    pub fn mlx_shape(&self, channels: usize) -> [usize; 3] {
        [channels, self.taps, 1]
    }

    pub fn apply(&self, g: &mut Graph, x: Value, module: Weights) -> Result<Value> {
        self.dilated(g, x, module, 1)
    }

    /// The same, with its taps `dilation` tokens apart.
    pub fn dilated(&self, g: &mut Graph, x: Value, module: Weights, dilation: usize) -> Result<Value> {
        let channels = g.shape(x).width;
        let taps = Declared::matrix(channels, self.taps, module.weight(&self.mlx_shape(channels)));
        let taps = g.declare(taps.with_role(Role::Small));
        let bias = self.bias.then(|| g.declare(module.at("bias").vector(channels)));
        let state = g.states.add_recurrent(channels * (self.taps - 1) * dilation);
        g.op(ops::CAUSAL_CONV, [x], CausalConv { taps, bias, silu: self.silu, dilation, state })
    }
}
