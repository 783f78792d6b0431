//! Norms, sums, activations and the ops that only move values.

use celer_core::ops::{self, Activation, AddRmsNorm, GroupRmsNorm, PositionScale, Scale};

use super::Cases;
use crate::builder::Form::{self, Narrow, Sliced, Unaligned};
use crate::compare::Tolerance::{Exact, Rounded, Sum};

pub(super) const ACTIVATIONS: [(&str, Activation); 12] = [
    ("silu", Activation::Silu),
    ("gelu", Activation::Gelu),
    ("gelu-tanh", Activation::GeluTanh),
    ("sigmoid", Activation::Sigmoid),
    ("clamped", Activation::ClampedSilu { alpha: 1.702, limit: 1.5 }),
    ("relu", Activation::Relu),
    ("identity", Activation::Identity),
    ("root-sigmoid", Activation::RootSigmoid),
    ("limited", Activation::LimitedSilu { limit: 1.5 }),
    ("step", Activation::Step),
    ("normal-cdf", Activation::NormalCdf),
    ("normal-cdf-tanh", Activation::NormalCdfTanh),
];

pub(super) fn add(cases: &mut Cases) {
    norms(cases);
    for (width, form) in cases.pick(&[(96, Form::Exact), (37, Unaligned)], &[(2880, Narrow), (4096, Sliced)])
    {
        let detail = format!("{width}/{}", form.label());
        cases.add(ops::SELECT_ROWS, &detail, Exact, move |b| b.input(width, form));
        cases.add(ops::ADD, &detail, Exact, move |b| {
            let inputs = [b.scaled_input(width, 3.0, Form::Exact)?, b.input(width, form)?];
            b.graph.op(ops::ADD, inputs, 0.22)
        });
        cases.add(ops::LEARNED_SCALE, &detail, Exact, move |b| {
            let (x, factor) = (b.input(width, form)?, b.vector(1, 1.0));
            b.graph.op(ops::LEARNED_SCALE, [x], factor)
        });
        cases.add(ops::POSITION_SCALE, &detail, Rounded, move |b| {
            let inputs = [b.input(width, form)?, b.graph.positions()];
            b.graph.op(ops::POSITION_SCALE, inputs, PositionScale { beta: 0.3, period: 7 })
        });
        for (name, cap) in [("plain", None), ("capped", Some(30.0))] {
            cases.add(ops::SCALE, format!("{detail}/{name}"), Exact, move |b| {
                let x = b.scaled_input(width, 100.0, form)?;
                b.graph.op(ops::SCALE, [x], Scale { factor: 0.3, cap })
            });
        }
    }
    cases.add(ops::ADD, "activations", Exact, |b| {
        let inputs = [b.input(80, Narrow)?, b.input(80, Sliced)?];
        b.graph.op(ops::ADD, inputs, 1.0)
    });
    for (heads, a, c) in cases.pick(&[(3, 16, 8), (1, 21, 5)], &[(16, 512, 64), (1, 512, 64)]) {
        cases.add(ops::CONCAT, format!("{heads}x({a}+{c})"), Rounded, move |b| {
            let inputs = [b.input(heads * a, Form::Exact)?, b.input(heads * c, Sliced)?];
            b.graph.op(ops::CONCAT, inputs, heads)
        });
    }
    gates(cases);
}

fn norms(cases: &mut Cases) {
    let shapes = cases.pick(
        &[(96, 96, Form::Exact), (72, 24, Sliced), (37, 37, Unaligned)],
        &[
            (576, 576, Form::Exact),
            (2880, 2880, Form::Exact),
            (4096, 4096, Narrow),
            (1024, 128, Sliced),
            (512, 256, Narrow),
        ],
    );
    for ((width, len, form), offset) in shapes.into_iter().zip([0.0, 1.0].into_iter().cycle()) {
        cases.add(ops::RMS_NORM, format!("{width}/{len}/{}", form.label()), Rounded, move |b| {
            let (x, norm) = (b.input(width, form)?, b.norm(len, offset));
            b.graph.op(ops::RMS_NORM, [x], norm)
        });
    }
    for (width, len, form) in cases.pick(&[(72, 24, Sliced)], &[(1280, 128, Sliced), (512, 256, Unaligned)]) {
        cases.add_fusion(format!("gated-norm/{width}/{len}"), Sum, move |b| {
            let (x, norm) = (b.input(width, Narrow)?, b.norm(len, 0.0));
            let inputs = [b.input(width, form)?, b.graph.op(ops::RMS_NORM, [x], norm)?];
            b.graph.op(ops::GATED, inputs, Activation::Silu)
        });
    }
    for (width, groups) in cases.pick(&[(72, 3)], &[(4096, 8)]) {
        cases.add(ops::GROUP_RMS_NORM, format!("{width}/{groups}"), Rounded, move |b| {
            let (x, norm) = (b.input(width, Narrow)?, b.norm(width, 0.0));
            b.graph.op(ops::GROUP_RMS_NORM, [x], GroupRmsNorm { norm, groups })
        });
    }
    for (width, form) in cases.pick(&[(37, Unaligned)], &[(128, Narrow), (1500, Form::Exact)]) {
        cases.add(ops::LAYER_NORM, format!("{width}/{}", form.label()), Rounded, move |b| {
            let (x, norm) = (b.input(width, form)?, b.layer_norm(width, false));
            b.graph.op(ops::LAYER_NORM, [x], norm)
        });
    }
    for (name, output, tolerance) in [("normed", 0, Rounded), ("stream", 1, Exact)] {
        cases.add(ops::LAYER_NORM, format!("384/{name}"), tolerance, move |b| {
            let (x, norm) = (b.input(384, Form::Exact)?, b.layer_norm(384, true));
            Ok(b.graph.op_n::<_, 2>(ops::LAYER_NORM, [x], norm)?[output])
        });
    }
    // Gemma's residual passes the range of f16.
    cases.add(ops::RMS_NORM, "huge", Rounded, |b| {
        let (x, norm) = (b.scaled_input(128, 2e5, Form::Exact)?, b.norm(128, 1.0));
        b.graph.op(ops::RMS_NORM, [x], norm)
    });
    for (width, form) in cases.pick(&[(96, Narrow), (37, Form::Exact)], &[(960, Sliced), (3584, Narrow)]) {
        for (name, output, tolerance) in [("sum", 0, Exact), ("normed", 1, Rounded)] {
            let case = cases.add(ops::FUSED_ADD_RMS_NORM, format!("{width}/{name}"), tolerance, move |b| {
                let (inputs, norm) =
                    ([b.input(width, Form::Exact)?, b.input(width, form)?], b.norm(width, 0.0));
                Ok(b.graph.op_n::<_, 2>(ops::FUSED_ADD_RMS_NORM, inputs, AddRmsNorm { factor: 0.7, norm })?
                    [output])
            });
            case.optional(true);
        }
    }
}

fn gates(cases: &mut Cases) {
    let shapes = [(200, Narrow), (96, Sliced), (45, Unaligned), (64, Form::Exact), (72, Narrow)];
    for ((name, activation), (width, form)) in ACTIVATIONS.into_iter().zip(shapes.into_iter().cycle()) {
        cases.add(ops::GATED, format!("{name}/{width}/{}", form.label()), Rounded, move |b| {
            let inputs = [b.scaled_input(width, 2.0, form)?, b.input(width, form)?];
            b.graph.op(ops::GATED, inputs, activation)
        });
        // A careless exponential overflows here.
        cases.add(ops::GATED, format!("{name}/huge"), Rounded, move |b| {
            let inputs = [b.scaled_input(48, 200.0, Narrow)?, b.input(48, Narrow)?];
            b.graph.op(ops::GATED, inputs, activation)
        });
    }
    for (gates, width) in cases.pick(&[(1, 80), (3, 72)], &[(1, 2048), (14336, 14336)]) {
        cases.add(ops::GATED, format!("{gates}-over-{width}"), Rounded, move |b| {
            let inputs = [b.input(gates, Narrow)?, b.input(width, Form::Exact)?];
            b.graph.op(ops::GATED, inputs, Activation::Sigmoid)
        });
    }
}
