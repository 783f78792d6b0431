//! Norms, sums and activations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, Activation, GroupRmsNorm, PositionScale, RmsNorm, Scale};

use super::{NAME, dot, sigmoid, soft_cap};
use crate::{Kernel, Loader, provide};

provide!(ops::RMS_NORM, NAME, rms_norm);
provide!(ops::GROUP_RMS_NORM, NAME, group_rms_norm);
provide!(ops::LAYER_NORM, NAME, layer_norm);
provide!(ops::ADD, NAME, add);
provide!(ops::FUSED_ADD_RMS_NORM, NAME, add_rms_norm);
provide!(ops::SCALE, NAME, scale);
provide!(ops::LEARNED_SCALE, NAME, learned_scale);
provide!(ops::CLAMP, NAME, clamp);
provide!(ops::STANDARDIZE, NAME, standardize);
provide!(ops::POSITION_SCALE, NAME, position_scale);
provide!(ops::GATED, NAME, gated);

/// An [`RmsNorm`] with its gain loaded.
pub(crate) struct Norm {
    /// The offset is already added.
    gain: Vec<f32>,
    eps: f32,
}

impl Norm {
    pub(crate) fn load(loader: &Loader, norm: &RmsNorm) -> Result<Self> {
        let gain = loader.values(norm.gain)?.iter().map(|gain| norm.offset + gain).collect();
        Ok(Self { gain, eps: norm.eps })
    }

    #[inline(always)]
    pub(crate) fn apply(&self, x: &[f32], out: &mut [f32]) {
        for (x, out) in x.chunks(self.gain.len()).zip(out.chunks_mut(self.gain.len())) {
            normalise(x, &self.gain, self.eps, out);
        }
    }
}

#[inline(always)]
fn normalise(x: &[f32], gain: &[f32], eps: f32, out: &mut [f32]) {
    let factor = 1.0 / (dot(x, x) / x.len() as f32 + eps).sqrt();
    for ((out, x), gain) in out.iter_mut().zip(x).zip(gain) {
        *out = x * factor * gain;
    }
}

fn rms_norm(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let norm = Norm::load(loader, call.node.expect(ops::RMS_NORM)?)?;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| norm.apply(inputs[0].row(row), out));
    }))
}

fn group_rms_norm(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let GroupRmsNorm { norm, groups } = call.node.expect(ops::GROUP_RMS_NORM)?;
    let Norm { gain, eps } = Norm::load(loader, norm)?;
    let len = gain.len() / groups;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            for ((x, gain), out) in
                inputs[0].row(row).chunks(len).zip(gain.chunks(len)).zip(out.chunks_mut(len))
            {
                normalise(x, gain, eps, out);
            }
        });
    }))
}

fn layer_norm(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::LAYER_NORM)?;
    let (gain, bias) = (loader.values(op.gain)?, loader.values(op.bias)?);
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            let x = inputs[0].row(row);
            let mean = x.iter().sum::<f32>() / x.len() as f32;
            out.iter_mut().zip(x).for_each(|(out, x)| *out = x - mean);
            let factor = 1.0 / (dot(out, out) / x.len() as f32 + op.eps).sqrt();
            for ((out, gain), bias) in out.iter_mut().zip(&gain).zip(&bias) {
                *out = *out * factor * gain + bias;
            }
        });
        if let [normed, exact] = outputs {
            (0..exact.rows()).for_each(|row| exact.row(row).copy_from_slice(normed.row(row)));
        }
    }))
}

fn add_scaled(a: &[f32], factor: f32, b: &[f32], out: &mut [f32]) {
    out.iter_mut().zip(a).zip(b).for_each(|((out, a), b)| *out = a + factor * b);
}

fn add(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let factor = *call.node.expect(ops::ADD)?;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            add_scaled(inputs[0].row(row), factor, inputs[1].row(row), out)
        });
    }))
}

fn add_rms_norm(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::FUSED_ADD_RMS_NORM)?;
    let norm = Norm::load(loader, &op.norm)?;
    Ok(Box::new(move |step, inputs, outputs| {
        let (sums, normed) = outputs.split_at_mut(1);
        step.each_row(&mut normed[0], |row, out| {
            // SAFETY: each task takes a different row.
            let sum = unsafe { sums[0].part(row, 0..out.len()) };
            add_scaled(inputs[0].row(row), op.factor, inputs[1].row(row), sum);
            norm.apply(sum, out);
        });
    }))
}

fn scale(_: &mut Loader, call: &Call) -> Result<Kernel> {
    Ok(scale_by(*call.node.expect(ops::SCALE)?))
}

fn learned_scale(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let factor = loader.module.scalar(*call.node.expect(ops::LEARNED_SCALE)?)?;
    Ok(scale_by(Scale { factor, cap: None }))
}

fn scale_by(Scale { factor, cap }: Scale) -> Kernel {
    Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            out.iter_mut().zip(inputs[0].row(row)).for_each(|(out, x)| *out = soft_cap(x * factor, cap));
        });
    })
}

fn clamp(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let [least, most] = *call.node.expect(ops::CLAMP)?;
    let (least, most) = (loader.module.scalar(least)?, loader.module.scalar(most)?);
    // Unlike `f32::clamp`, this takes any bounds, and unlike `f32::max`, it keeps a NaN.
    let clamped = move |x: f32| {
        if x > most {
            most
        } else if x < least {
            least
        } else {
            x
        }
    };
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            out.iter_mut().zip(inputs[0].row(row)).for_each(|(out, &x)| *out = clamped(x));
        });
    }))
}

fn standardize(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = call.node.expect(ops::STANDARDIZE)?;
    let (bias, gain) = (loader.values(op.bias)?, loader.values(op.gain)?);
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            for (col, (out, x)) in out.iter_mut().zip(inputs[0].row(row)).enumerate() {
                *out = (x - bias[col]) * gain[col];
            }
        });
    }))
}

fn position_scale(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let PositionScale { beta, period } = *call.node.expect(ops::POSITION_SCALE)?;
    Ok(Box::new(move |step, inputs, outputs| {
        let rows = step.rows;
        step.each_row(&mut outputs[0], |row, out| {
            let factor = 1.0 + beta * ((rows[row].position / period) as f32).ln_1p();
            out.iter_mut().zip(inputs[0].row(row)).for_each(|(out, x)| *out = x * factor);
        });
    }))
}

pub(crate) fn activate(activation: Activation, gate: f32, up: f32) -> f32 {
    match activation {
        Activation::Silu => gate * sigmoid(gate) * up,
        Activation::Gelu => activate(Activation::NormalCdf, gate, gate) * up,
        Activation::GeluTanh => activate(Activation::NormalCdfTanh, gate, gate) * up,
        Activation::NormalCdf => 0.5 * up * (1.0 + libm::erff(gate * FRAC_1_SQRT_2)),
        Activation::NormalCdfTanh => {
            let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (gate + 0.044715 * gate.powi(3));
            0.5 * up * (1.0 + inner.tanh())
        }
        Activation::Step => f32::from(gate > 0.0) * up,
        Activation::Sigmoid => sigmoid(gate) * up,
        // Unlike `f32::max`, `clamp` keeps a NaN.
        Activation::Relu => gate.clamp(0.0, f32::INFINITY) * up,
        Activation::Identity => gate * up,
        Activation::RootSigmoid if gate == 0.0 => 0.5 * up,
        Activation::RootSigmoid => sigmoid(gate.abs().max(1e-6).sqrt() * gate.signum()) * up,
        Activation::LimitedSilu { limit } => {
            activate(Activation::Silu, gate.clamp(f32::NEG_INFINITY, limit), up.clamp(-limit, limit))
        }
        Activation::ClampedSilu { alpha, limit } => {
            // Unlike `f32::min`, this keeps a NaN.
            let at_most = |x: f32| if x > limit { limit } else { x };
            let gate = at_most(gate);
            gate * sigmoid(alpha * gate) * (1.0 - at_most(-at_most(up)))
        }
    }
}

fn gated(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let activation = *call.node.expect(ops::GATED)?;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            let (gate, up) = (inputs[0].row(row), inputs[1].row(row));
            let run = up.len() / gate.len();
            out.iter_mut().enumerate().for_each(|(i, out)| *out = activate(activation, gate[i / run], up[i]));
        });
    }))
}
