//! Embeddings and matmuls, in every weight format.

use celer_core::ops::{self, Epilogue, Matmul, Prologue, Stack};
use celer_core::{DType, Format, Kind, Slab};

use super::Cases;
use super::elementwise::ACTIVATIONS;
use crate::builder::{CaseBuilder, Form, TOKENS};
use crate::compare::Tolerance::{Compound, Exact, Sum};
use crate::random::{QUICK_FORMATS, formats, label};

pub(super) const Q4: Format = Format::affine(4, 64, DType::Bf16);
pub(super) const Q8: Format = Format::affine(8, 64, DType::Bf16);
pub(super) const BF16: Format = Format::Dense(DType::Bf16);

pub(super) fn every_format(cases: &Cases) -> Vec<Format> {
    let formats = formats();
    cases.pick(&formats[..QUICK_FORMATS], &formats[QUICK_FORMATS..])
}

pub(super) fn add(cases: &mut Cases) {
    for (index, format) in every_format(cases).into_iter().enumerate() {
        embed(cases, format, 256);
        plain(cases, format, [80, 75][index % 2], 384, Form::USUAL[index % 3], index);
    }
    // As many inputs as real models have, and then as many outputs too.
    for (index, cols) in cases.pick(&[], &[576, 960, 2048, 2880, 3584, 4096, 14336]).into_iter().enumerate() {
        plain(cases, Q4, 208, cols, Form::USUAL[index % 3], index);
        plain(cases, [BF16, Q8, Format::MXFP4][index % 3], 144, cols, Form::Narrow, index + 1);
    }
    let tall = [(Q4, 6144, 1024), (BF16, 4096, 576), (Q4, 20_011, 128), (Q4, 16_480, 704), (Q4, 34_816, 576)];
    for (format, rows, cols) in cases.pick(&[(Q4, 528, 64)], &tall) {
        plain(cases, format, rows, cols, Form::Narrow, rows % 4);
    }
    // An adapter's two halves, a single gate, and sizes that no model has.
    for (rows, cols) in [(4, 96), (96, 4), (1, 64), (40, 72)] {
        plain(cases, Format::Dense(DType::F32), rows, cols, Form::Narrow, 0);
    }
    plain(cases, BF16, 33, 45, Form::Unaligned, 1);
    plain(cases, Q4, 17, 192, Form::Unaligned, 3);
    outliers(cases);
    heads(cases);
    fused(cases);
    ggml(cases);
}

/// The formats of GGUF files. The first few have between them every kind of code and of multiplier.
pub(super) fn ggml_formats(cases: &Cases) -> Vec<Format> {
    const QUICK: usize = 6;
    let formats = Format::GGML.map(|(_, format)| format);
    cases.pick(&formats[..QUICK], &formats[QUICK..])
}

fn ggml(cases: &mut Cases) {
    for (index, format) in ggml_formats(cases).into_iter().enumerate() {
        embed(cases, format, 512);
        plain(cases, format, [80, 75][index % 2], 768, Form::USUAL[index % 3], index);
    }
    let large = [
        (Format::Q4_K, 6144, 1024),
        (Format::Q4_K, 208, 14336),
        (Format::Q6_K, 16_480, 256),
        (Format::Q6_K, 208, 2816),
        (Format::Q2_K, 1040, 2304),
        (Format::Q5_0, 208, 576),
    ];
    for (index, (format, rows, cols)) in cases.pick(&[], &large).into_iter().enumerate() {
        plain(cases, format, rows, cols, Form::Narrow, index);
    }
    let fused = [(Format::Q4_K, NORM_AND_GATE), (Format::Q6_K, RESIDUAL)];
    for (index, (format, stages)) in cases.pick(&[], &fused).into_iter().enumerate() {
        add_fused(cases, Fused { format, rows: 768, cols: 4096, stages }, index);
    }
}

fn embed(cases: &mut Cases, format: Format, cols: usize) {
    cases.add(ops::EMBED, label(format), Exact, move |b| {
        let table = b.matrix(TOKENS + 1, cols, format);
        b.embed(table, 11.3)
    });
}

/// The low two bits of `variant` choose a bias and an exact result.
fn plain(cases: &mut Cases, format: Format, rows: usize, cols: usize, form: Form, variant: usize) {
    let (bias, kind) = (variant & 1 == 1, if variant & 2 == 0 { Kind::Activation } else { Kind::Exact });
    let case = cases.add_matmul(
        "matmul",
        format!("{}/{rows}x{cols}/{}", label(format), form.label()),
        Sum,
        move |b| {
            let (x, matmul) = (b.input(cols, form)?, b.matmul(rows, cols, format, bias));
            b.graph.op(ops::MATMUL, [x], Matmul { kind, ..matmul })
        },
    );
    case.optional(form == Form::Unaligned);
}

/// Gemma and Qwen carry a few channels that are thousands of times the rest, and that most weights ignore.
/// A kernel that rounds its inputs by group is apt to lose those channels' neighbours.
fn outliers(cases: &mut Cases) {
    const COLS: usize = 512;
    const HUGE: [usize; 3] = [70, 71, 301];
    let quick = [(Q4, true), (Q4, false), (Format::MXFP4, true), (BF16, true)];
    for (format, ignored) in
        cases.pick(&quick, &[(Format::Q4_K, false), (Format::Q6_K, false), (Format::IQ2_XS, false)])
    {
        let detail = format!("{}/outliers{}", label(format), if ignored { "/ignored" } else { "" });
        cases.add_matmul("matmul", detail, Sum, move |b| {
            let mut values = b.random.values(TOKENS * COLS, 1.0);
            values.chunks_mut(COLS).for_each(|row| HUGE.iter().for_each(|&col| row[col] *= 2048.0));
            let mut slab = b.random.matrix(48, COLS, format);
            HUGE.iter().filter(|_| ignored).for_each(|&col| clear_column(&mut slab, col));
            let (x, weight) = (b.input_of(values, Form::Narrow)?, b.weight(slab));
            b.graph.op(ops::MATMUL, [x], Matmul::new(weight))
        });
    }
}

/// Makes a column of weights zero, which in an affine format takes a zero bias for its group too.
fn clear_column(slab: &mut Slab, col: usize) {
    let [code_bytes, _, bias_bytes] = slab.format.row_parts(slab.cols);
    let bits = 8 * code_bytes / slab.cols;
    for codes in slab.codes.chunks_mut(code_bytes) {
        (col * bits..(col + 1) * bits).for_each(|bit| codes[bit / 8] &= !(1 << (bit % 8)));
    }
    if let (Format::Quantized(q), 1..) = (slab.format, bias_bytes) {
        let start = col / q.group * q.scale.bytes();
        slab.biases.chunks_mut(bias_bytes).for_each(|biases| biases[start..][..q.scale.bytes()].fill(0));
    }
}

fn heads(cases: &mut Cases) {
    let shapes = cases.pick(
        &[(BF16, 3, 40, 24), (Q4, 4, 32, 64)],
        &[(BF16, 16, 512, 128), (Q4, 16, 128, 512), (Q8, 5, 1, 64), (Format::Q4_K, 4, 128, 512)],
    );
    for ((format, heads, rows, cols), bias) in shapes.into_iter().zip([false, true].into_iter().cycle()) {
        cases.add_matmul("head_matmul", format!("{}/{heads}x{rows}x{cols}", label(format)), Sum, move |b| {
            let (x, matmul) =
                (b.input(heads * cols, Form::Sliced)?, b.matmul(heads * rows, cols, format, bias));
            b.graph.op(ops::MATMUL, [x], Matmul { stack: Stack::PerHead(heads), ..matmul })
        });
    }
}

/// The stages that are fused into a matmul.
#[derive(Clone, Copy)]
struct Stages {
    norm: bool,
    gate: bool,
    residual: bool,
}

const NORM: Stages = Stages { norm: true, gate: false, residual: false };
const GATE: Stages = Stages { norm: false, gate: true, residual: false };
const RESIDUAL: Stages = Stages { norm: false, gate: false, residual: true };
const NORM_AND_GATE: Stages = Stages { gate: true, ..NORM };
const NORM_AND_RESIDUAL: Stages = Stages { residual: true, ..NORM };

#[derive(Clone, Copy)]
struct Fused {
    format: Format,
    rows: usize,
    cols: usize,
    stages: Stages,
}

fn fused(cases: &mut Cases) {
    let shape = |format, rows, cols, stages| Fused { format, rows, cols, stages };
    let every_combination = [
        NORM,
        GATE,
        NORM_AND_GATE,
        RESIDUAL,
        NORM_AND_RESIDUAL,
        Stages { residual: true, ..GATE },
        Stages { residual: true, ..NORM_AND_GATE },
    ];
    let mut quick: Vec<_> = every_combination.into_iter().map(|stages| shape(Q4, 112, 192, stages)).collect();
    let other_formats = every_format(cases).into_iter().filter(|&format| format != Q4);
    for (format, stages) in other_formats.zip([NORM_AND_GATE, RESIDUAL, NORM].into_iter().cycle()) {
        quick.push(shape(format, 96, 256, stages));
    }
    quick.extend([shape(Q4, 75, 128, NORM_AND_RESIDUAL), shape(BF16, 48, 72, NORM_AND_GATE)]);
    let full = [
        shape(Q4, 3072, 576, NORM_AND_GATE),
        shape(BF16, 1600, 960, NORM),
        shape(Q4, 768, 4096, NORM_AND_GATE),
        shape(Q4, 384, 3584, NORM),
        shape(Q4, 256, 14336, RESIDUAL),
        shape(BF16, 256, 2880, RESIDUAL),
    ];
    for (index, fused) in cases.pick(&quick, &full).into_iter().enumerate() {
        add_fused(cases, fused, index);
    }
}

/// `index` varies the activation, the residual's factor, the norm's offset and the bias from case to case.
fn add_fused(cases: &mut Cases, Fused { format, rows, cols, stages }: Fused, index: usize) {
    let (activation_name, activation) = ACTIVATIONS[index % ACTIVATIONS.len()];
    let named_stages = [(stages.norm, "norm"), (stages.gate, activation_name), (stages.residual, "residual")];
    let names: Vec<_> = named_stages.into_iter().filter(|&(is_on, _)| is_on).map(|(_, name)| name).collect();
    let detail = format!("{}/{rows}x{cols}/{}", label(format), names.join("+"));
    let tolerance = if stages.gate { Compound } else { Sum };

    let describe = move |b: &mut CaseBuilder| {
        let x =
            if stages.norm { b.scaled_input(cols, 3.0, Form::Exact)? } else { b.input(cols, Form::Narrow)? };
        let mut inputs = vec![x];
        let mut epilogue = Epilogue::default();
        if stages.gate {
            epilogue.gate = Some(activation);
        }
        if stages.residual {
            epilogue.residual = Some([1.0, 0.4][index % 2]);
            inputs.push(b.input(if stages.gate { rows / 2 } else { rows }, Form::Exact)?);
        }
        let prologue = stages.norm.then(|| Prologue::RmsNorm(b.norm(cols, (index % 2) as f32)));
        let matmul = b.matmul(rows, cols, format, index.is_multiple_of(3));
        b.graph.op(ops::MATMUL, inputs, Matmul { prologue, epilogue, ..matmul })
    };
    cases.add_matmul("fused_matmul", detail, tolerance, describe).optional(true);
}
