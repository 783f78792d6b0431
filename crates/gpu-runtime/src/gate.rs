//! A gated activation, in the form that kernels take it.

use celer_core::ops::Activation;

/// An activation as the name of a kernel's constant, with the two arguments that only `CLAMPED_SILU` reads.
#[derive(Clone, Copy, Debug)]
pub struct Gate {
    pub name: &'static str,
    pub alpha: f32,
    pub limit: f32,
}

impl Gate {
    pub fn new(activation: Option<Activation>) -> Self {
        let name = match activation {
            None => "UNGATED",
            Some(Activation::Silu) => "SILU",
            Some(Activation::Gelu) => "GELU",
            Some(Activation::GeluTanh) => "GELU_TANH",
            Some(Activation::Sigmoid) => "SIGMOID",
            Some(Activation::Relu) => "RELU",
            Some(Activation::Identity) => "IDENTITY",
            Some(Activation::ClampedSilu { alpha, limit }) => {
                return Self { name: "CLAMPED_SILU", alpha, limit };
            }
        };
        Self { name, alpha: 0.0, limit: 0.0 }
    }
}
