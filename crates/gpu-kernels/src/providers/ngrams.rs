//! The hashes of each token's n-grams.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, NgramHead};

use crate::provider::NAME;
use crate::{Address, Builder, KernelSource, Launcher, RowsArg, kernel_file, kernel_struct, provide};

provide!(ops::NGRAM_IDS, NAME, build);

const THREADS: usize = 256;

kernel_struct! {
    struct NgramIdsArgs {
        rows: Address as "const Row*",
        /// The tokens that the step before chose.
        chosen: Address as "const u32*",
        /// A state for each slot.
        states: Address as "u32*",
        boundary: u32,
        ids: RowsArg as "Rows<u32>",
    }
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let ngrams = call.node.expect(ops::NGRAM_IDS)?;
    let [ids] = builder.tensors(&call.outputs);
    let multipliers = Vec::from_iter(ngrams.multipliers.iter().map(|factor| format!("{factor}ull")));
    let head = |NgramHead { length, size, offset }: &NgramHead| format!("{{{length}, {size}, {offset}}}");
    let kernel = KernelSource::new(kernel_file!("ngram_ids.cu"), "ngram_ids")
        .define("MULTIPLIERS", multipliers.join(", "))
        .define("HEADS", Vec::from_iter(ngrams.heads.iter().map(head)).join(", "))
        .define("HISTORY", ngrams.state.len)
        .define("THREADS", THREADS);
    let (states, boundary) = (builder.recurrent(ngrams.state)?, ngrams.boundary);
    Ok(Box::new(move |step, out| {
        let args = NgramIdsArgs { rows: step.rows, chosen: step.chosen, states, boundary, ids: ids.arg() };
        out.push(kernel.launch([step.shape.rows, 1, 1], THREADS).args(args));
    }))
}
