//! Logits for a shortlist of the vocabulary.

use anyhow::Result;
use celer_core::{Call, ops};

use crate::provider::NAME;
use crate::{Address, Builder, KernelSource, Launcher, RowsArg, kernel_file, kernel_struct, provide};

provide!(ops::EXPAND_LOGITS, NAME, expand_logits);
provide!(ops::TOP_CLUSTERS, NAME, top_clusters);

const THREADS: usize = 128;

kernel_struct! {
    struct ShortlistArgs {
        logits: RowsArg as "Rows<float>",
        /// Each cluster's, if there are clusters.
        scores: RowsArg as "Rows<float>",
        table: Address as "const float*",
        top_k: i32,
        unlisted: f32,
        y: RowsArg as "Rows<float>",
    }
}

fn expand_logits(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::EXPAND_LOGITS)?;
    let args = args(builder, call, &op.sources(&builder.plan.module)?)?;
    Ok(launcher("expand_logits", call, op.vocab.div_ceil(THREADS), args))
}

fn top_clusters(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let op = call.node.expect(ops::TOP_CLUSTERS)?;
    let args = args(builder, call, &op.checked_tokens(&builder.plan.module)?)?;
    Ok(launcher("top_clusters", call, call.inputs[1].width, ShortlistArgs { top_k: op.top_k as i32, ..args }))
}

fn args(builder: &mut Builder, call: &Call, table: &[f32]) -> Result<ShortlistArgs> {
    let [logits, scores] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    Ok(ShortlistArgs {
        logits: logits.arg(),
        scores: scores.arg(),
        table: builder.floats(table)?,
        top_k: 0,
        unlisted: ops::UNLISTED_LOGIT,
        y: y.arg(),
    })
}

fn launcher(entry: &'static str, call: &Call, blocks_per_row: usize, args: ShortlistArgs) -> Launcher {
    let kernel = KernelSource::new(kernel_file!("shortlist.cu"), entry).define("THREADS", THREADS);
    let rows = call.outputs[0].rows;
    Box::new(move |step, out| {
        out.push(kernel.launch([step.count(rows), blocks_per_row, 1], THREADS).args(args))
    })
}
