//! Vision towers, whose results are seen through the text model that reads them.

use anyhow::Result;
use celer_core::ops::{self, Activation, Axis, Embed, MergeRows, Merging, Rope, Standardize};
use celer_core::{DType, Derived, Format, Tower, Value};

use super::Cases;
use super::attention::rope;
use crate::builder::{CaseBuilder, Form};
use crate::compare::Tolerance::{Compound, Exact, Rounded, Sum};
use crate::script::Steps;

pub(super) fn add(cases: &mut Cases) {
    // The bytes of a patch with an odd side end partway through a word.
    for patch in cases.pick(&[3], &[14, 16]) {
        let build = move |b: &mut CaseBuilder| seeing(b, patch, 1, |_, patches| Ok(vec![patches]));
        cases.add(ops::UNPACK_PIXELS, format!("{patch}x{patch}"), Rounded, build).steps(Steps::Pictures);
    }
    for (merge, merging) in [(2, Merging::SideBySide), (2, Merging::Interleaved), (3, Merging::Mean)] {
        let build = move |b: &mut CaseBuilder| {
            seeing(b, 3, merge, |b, patches| Ok(vec![merge_rows(b, patches, merge, merging)?]))
        };
        cases
            .add(ops::MERGE_ROWS, format!("{merging:?}").to_lowercase(), Rounded, build)
            .steps(Steps::Pictures);
    }
    let two_levels = |b: &mut CaseBuilder| {
        seeing(b, 4, 1, |b, patches| Ok(vec![patches, b.graph.op(ops::ADD, [patches, patches], 0.5)?]))
    };
    cases.add(ops::STORE_FEATURES, "two-levels", Rounded, two_levels).steps(Steps::Pictures);
    cases.add(ops::SPLICE_FEATURES, "two-levels", Rounded, two_levels).steps(Steps::Pictures);

    for (width, form) in cases.pick(&[(37, Form::Unaligned)], &[(1152, Form::Exact)]) {
        cases.add(ops::CLAMP, format!("{width}/{}", form.label()), Rounded, move |b| {
            let (x, bounds) = (b.input(width, form)?, b.bounds());
            b.graph.op(ops::CLAMP, [x], bounds)
        });
        cases.add(ops::STANDARDIZE, format!("{width}/{}", form.label()), Exact, move |b| {
            let (x, bias, gain) = (b.input(width, form)?, b.vector(width, 1.0), b.vector(width, 1.0));
            b.graph.op(ops::STANDARDIZE, [x], Standardize { bias, gain })
        });
    }
    // A backend may have kernels of its own for the matmuls of a graph that reads whole spans.
    for (patch, dtype) in cases.pick(&[(10, DType::Bf16)], &[(5, DType::F32), (16, DType::F16)]) {
        let build = move |b: &mut CaseBuilder| {
            seeing(b, patch, 1, |b, patches| {
                let matmul = b.matmul(40, 3 * patch * patch, Format::Dense(dtype), true);
                let x = b.graph.op(ops::MATMUL, [patches], matmul)?;
                // Each row sees only itself, so this changes nothing.
                let attention = b.bidirectional(5, 8, Some(0), None);
                Ok(vec![b.graph.op(ops::BIDIRECTIONAL_ATTENTION, [x, x, x], attention)?])
            })
        };
        cases
            .add(ops::MATMUL, format!("tower/{}/{dtype}", 3 * patch * patch), Sum, build)
            .steps(Steps::Pictures);
    }
    for head_dim in cases.pick(&[72], &[64]) {
        let build = move |b: &mut CaseBuilder| with_whole_tower(b, head_dim);
        cases.add_fusion(format!("tower/heads-of-{head_dim}"), Compound, build).steps(Steps::Pictures);
    }
}

/// A text model that only takes in every level of a tower's features. `describe` gives those, all of one width.
pub(crate) fn seeing(
    b: &mut CaseBuilder,
    patch: usize,
    merge: usize,
    describe: impl FnOnce(&mut CaseBuilder, Value) -> Result<Vec<Value>>,
) -> Result<Value> {
    let levels = b.tower(Tower::new(patch, merge, 0), describe)?;
    let embeddings = b.input(levels[0], Form::Exact)?;
    (0..levels.len()).try_fold(embeddings, |x, level| b.graph.splice_features(x, level))
}

pub(crate) fn merge_rows(b: &mut CaseBuilder, x: Value, merge: usize, merging: Merging) -> Result<Value> {
    b.graph.op(ops::MERGE_ROWS, [x], MergeRows { group: merge * merge, merging })
}

/// Adds the rows of a square table that is stretched over the picture.
pub(crate) fn add_positions(b: &mut CaseBuilder, x: Value) -> Result<Value> {
    const SIDE: usize = 6;
    let table = b.matrix(SIDE * SIDE, b.graph.shape(x).width, Format::Dense(DType::Bf16));
    let ids = b.graph.derived(Derived::CornerIds { side: SIDE });
    let corners = b.graph.op(ops::EMBED, [ids], Embed { table, scale: 8.0 })?;
    let shares = b.graph.derived(Derived::CornerShares { side: SIDE });
    let positions = b.graph.op(ops::EXPERT_SUM, [corners, shares], ())?;
    b.graph.op(ops::ADD, [positions, x], 1.0)
}

/// One layer as Qwen3-VL has it, with an MLP whose width is no multiple of 32.
fn with_whole_tower(b: &mut CaseBuilder, head_dim: usize) -> Result<Value> {
    const HEADS: usize = 2;
    const MLP_WIDTH: usize = 208;
    let hidden = HEADS * head_dim;
    let project = |b: &mut CaseBuilder, x: Value, rows: usize| {
        let matmul = b.matmul(rows, b.graph.shape(x).width, Format::Dense(DType::Bf16), true);
        b.graph.op(ops::MATMUL, [x], matmul)
    };
    let normalise = |b: &mut CaseBuilder, x: Value| {
        let norm = b.layer_norm(b.graph.shape(x).width, false);
        b.graph.op(ops::LAYER_NORM, [x], norm)
    };
    let mlp = |b: &mut CaseBuilder, x: Value| {
        let h = normalise(b, x)?;
        let h = project(b, h, MLP_WIDTH)?;
        let h = b.graph.op(ops::GATED, [h, h], Activation::NormalCdfTanh)?;
        project(b, h, hidden)
    };
    seeing(b, 4, 2, |b, patches| {
        let x = project(b, patches, hidden)?;
        let x = add_positions(b, x)?;

        let h = normalise(b, x)?;
        let [q, k, v] = [project(b, h, hidden)?, project(b, h, hidden)?, project(b, h, hidden)?];
        let axes = (0..head_dim / 2)
            .map(|pair| if pair < head_dim / 4 { Axis::Row } else { Axis::Column })
            .collect();
        let rope = Rope { axes: Some(axes), ..rope(head_dim, 0, head_dim / 2, false) };
        let qkv = [b.rope(q, rope.clone())?, b.rope(k, rope)?, v];
        let attention = b.bidirectional(HEADS, head_dim, None, None);
        let h = b.graph.op(ops::BIDIRECTIONAL_ATTENTION, qkv, attention)?;
        let h = project(b, h, hidden)?;
        let x = b.graph.op(ops::ADD, [x, h], 1.0)?;
        let h = mlp(b, x)?;
        let x = b.graph.op(ops::ADD, [x, h], 1.0)?;

        let merged = merge_rows(b, x, 2, Merging::SideBySide)?;
        Ok(vec![mlp(b, merged)?])
    })
}
