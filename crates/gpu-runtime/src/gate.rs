//! Gated activations and the scorings of routers, in the form that kernels take them.

use celer_core::ops::{Activation, Scoring};

/// An activation as the name of a kernel's constant, with the two arguments that only the clamped ones read.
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
            Some(Activation::Step) => "STEP",
            Some(Activation::NormalCdf) => "NORMAL_CDF",
            Some(Activation::NormalCdfTanh) => "NORMAL_CDF_TANH",
            Some(Activation::Identity) => "IDENTITY",
            Some(Activation::RootSigmoid) => "ROOT_SIGMOID",
            Some(Activation::LimitedSilu { limit }) => {
                return Self { name: "LIMITED_SILU", alpha: 0.0, limit };
            }
            Some(Activation::ClampedSilu { alpha, limit }) => {
                return Self { name: "CLAMPED_SILU", alpha, limit };
            }
        };
        Self { name, alpha: 0.0, limit: 0.0 }
    }
}

/// A router's scoring, as the name of a kernel's constant.
pub fn scoring_name(scoring: Scoring) -> &'static str {
    match scoring {
        Scoring::Softmax => "SOFTMAX_SCORES",
        Scoring::Sigmoid => "SIGMOID_SCORES",
        Scoring::SqrtSoftplus => "SQRT_SOFTPLUS_SCORES",
    }
}
