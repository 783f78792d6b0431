//! Pixels, the merging of patches, and the feature store.

use anyhow::Result;
use celer_core::ops::{self, MergeRows, Merging, Normalization, Splice};
use celer_core::{Call, View};

use super::{PORTABLE, THREADS};
use crate::{Builder, Shader, kernels, provide};

provide!(ops::UNPACK_PIXELS, PORTABLE, unpack_pixels);
provide!(ops::MERGE_ROWS, PORTABLE, merge_rows);
provide!(ops::STORE_FEATURES, PORTABLE, store_features);
provide!(ops::SPLICE_FEATURES, PORTABLE, splice_features);

fn unpack_pixels(builder: &mut Builder, call: &Call) -> Result<()> {
    let normalization = Some(call.node.expect(ops::UNPACK_PIXELS)?.normalization);
    VisionOp { normalization, ..VisionOp::new("UNPACK_PIXELS") }.dispatch(builder, call)
}

fn merge_rows(builder: &mut Builder, call: &Call) -> Result<()> {
    let MergeRows { group, merging } = *call.node.expect(ops::MERGE_ROWS)?;
    let op = match merging {
        Merging::SideBySide => "MERGE_SIDE_BY_SIDE",
        Merging::Interleaved => "MERGE_INTERLEAVED",
        Merging::Mean => "MERGE_MEAN",
    };
    VisionOp { group, ..VisionOp::new(op) }.dispatch(builder, call)
}

fn store_features(builder: &mut Builder, call: &Call) -> Result<()> {
    let store = Some(builder.plan.feature_level(*call.node.expect(ops::STORE_FEATURES)?)?);
    let group = call.inputs[0].rows.group().unwrap_or(1);
    VisionOp { store, group, ..VisionOp::new("STORE_FEATURES") }.dispatch(builder, call)
}

fn splice_features(builder: &mut Builder, call: &Call) -> Result<()> {
    let Splice { level, adds } = *call.node.expect(ops::SPLICE_FEATURES)?;
    let op = if adds { "ADD_FEATURES" } else { "REPLACE_WITH_FEATURES" };
    VisionOp { store: Some(builder.plan.feature_level(level)?), ..VisionOp::new(op) }.dispatch(builder, call)
}

/// The settings of vision.wgsl. Each op reads only some of them.
struct VisionOp {
    /// The op's constant in that file.
    op: &'static str,
    /// With this, the input is words.
    normalization: Option<Normalization>,
    store: Option<View>,
    /// The rows of the step for each row of the op.
    group: usize,
}

impl VisionOp {
    fn new(op: &'static str) -> Self {
        Self { op, normalization: None, store: None, group: 1 }
    }

    fn dispatch(self, builder: &mut Builder, call: &Call) -> Result<()> {
        let (input, y) = (&call.inputs[0], call.outputs.first());
        let table = self.normalization.map(|by| builder.table(&[by.mean, by.deviation].concat()));
        let shader = Shader::new(kernels::VISION, THREADS)
            .step_table()
            .define("OP", self.op)
            .u32_arg("group", self.group)
            .table("normalization", table)
            .indices("words", table.and(Some(input)))
            .value("x", table.is_none().then_some(input))
            .value("store", self.store.as_ref())
            .value("y", y);
        let width = y.unwrap_or(input).width;
        builder.dispatch(shader, move |step| [step.rows, width.div_ceil(THREADS), 1])
    }
}
