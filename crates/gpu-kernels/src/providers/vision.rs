//! Pixels, the merging of patches, and the feature store.

use anyhow::Result;
use celer_core::ops::{self, MergeRows, Merging, Normalization, Splice};
use celer_core::{Call, DType};

use super::elementwise::{THREADS, fill_launcher};
use crate::provider::NAME;
use crate::{Address, Builder, KernelSource, Launcher, RowsArg, kernel_file, kernel_struct, provide};

provide!(ops::UNPACK_PIXELS, NAME, unpack_pixels);
provide!(ops::MERGE_ROWS, NAME, merge_rows);
provide!(ops::STORE_FEATURES, NAME, store_features);
provide!(ops::SPLICE_FEATURES, NAME, splice_features);

kernel_struct! {
    struct UnpackPixelsArgs {
        words: RowsArg as "Rows<u32>",
        y: RowsArg as "Rows<Y>",
        mean: [f32; 3],
        deviation: [f32; 3],
    }

    struct MergeRowsArgs {
        x: RowsArg as "Rows<X>",
        y: RowsArg as "Rows<Y>",
        group: i32,
    }

    struct StoreFeaturesArgs {
        rows: Address as "const Row*",
        x: RowsArg as "Rows<X>",
        store: RowsArg as "Rows<FEATURE>",
        /// The rows of the step for each row of `x`.
        group: i32,
    }

    struct SpliceFeaturesArgs {
        rows: Address as "const Row*",
        x: RowsArg as "Rows<X>",
        store: RowsArg as "Rows<FEATURE>",
        y: RowsArg as "Rows<Y>",
        adds: i32,
    }
}

fn unpack_pixels(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let Normalization { mean, deviation } = call.node.expect(ops::UNPACK_PIXELS)?.normalization;
    let ([words], [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let args = UnpackPixelsArgs { words: words.arg(), y: y.arg(), mean, deviation };
    Ok(fill_launcher(kernel(builder, "unpack_pixels", DType::F32, None), y, move |_| args))
}

fn merge_rows(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let MergeRows { group, merging } = *call.node.expect(ops::MERGE_ROWS)?;
    let ([x], [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    let args = MergeRowsArgs { x: x.arg(), y: y.arg(), group: group as i32 };
    Ok(fill_launcher(kernel(builder, "merge_rows", x.dtype, Some(merging)), y, move |_| args))
}

fn store_features(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let store = builder.tensor(&builder.plan.feature_level(*call.node.expect(ops::STORE_FEATURES)?)?).arg();
    let [x] = builder.tensors(&call.inputs);
    let group = x.rows.group().unwrap_or(1) as i32;
    let kernel = kernel(builder, "store_features", x.dtype, None)
        .define("Y", x.dtype)
        .define("THREADS", THREADS)
        .define("EACH", 1);
    Ok(Box::new(move |step, out| {
        let args = StoreFeaturesArgs { rows: step.rows, x: x.arg(), store, group };
        out.push(kernel.launch([step.count(x.rows), 1, 1], THREADS).args(args));
    }))
}

fn splice_features(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let Splice { level, adds } = *call.node.expect(ops::SPLICE_FEATURES)?;
    let store = builder.tensor(&builder.plan.feature_level(level)?).arg();
    let ([x], [y]) = (builder.tensors(&call.inputs), builder.tensors(&call.outputs));
    Ok(fill_launcher(kernel(builder, "splice_features", x.dtype, None), y, move |step| SpliceFeaturesArgs {
        rows: step.rows,
        x: x.arg(),
        store,
        y: y.arg(),
        adds: adds.into(),
    }))
}

/// A kernel of vision.cu, with all its macros but those of fill.cuh.
fn kernel(builder: &Builder, entry: &'static str, input: DType, merging: Option<Merging>) -> KernelSource {
    KernelSource::new(kernel_file!("vision.cu"), entry)
        .define("X", input)
        .define("FEATURE", builder.abilities().activation)
        .define("IS_MEAN", merging == Some(Merging::Mean))
        .define("IS_INTERLEAVED", merging == Some(Merging::Interleaved))
        // The whole file is compiled, whichever of its kernels is wanted.
        .declare::<UnpackPixelsArgs>()
        .declare::<MergeRowsArgs>()
        .declare::<StoreFeaturesArgs>()
        .declare::<SpliceFeaturesArgs>()
}
