//! The lookup of each token's row in an embedding table.

use anyhow::Result;
use celer_core::{Call, Query, Support, ops};

use crate::launch::{MAX_THREADS, block_threads};
use crate::provider::NAME;
use crate::{Address, Builder, Launcher, RowsArg, TiledMatrixArg, kernel_file, kernel_struct, provide};

provide!(ops::EMBED, NAME, build, 0, supports);

/// The threads that read one tile.
const TILE_THREADS: usize = 4;

kernel_struct! {
    struct EmbedArgs {
        rows: Address as "const Row*",
        /// The tokens that the step before chose.
        chosen: Address as "const u32*",
        /// Absent if the ids are the tokens.
        ids: RowsArg as "Rows<u32>",
        table: TiledMatrixArg,
        scale: f32,
        y: RowsArg as "Rows<float>",
    }
}

fn supports(query: &Query) -> Support {
    let embed = query.node.expect(ops::EMBED)?;
    celer_gpu_runtime::supports_format(query.module.weight(embed.table)?)
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let embed = *call.node.expect(ops::EMBED)?;
    let table = builder.matrix(embed.table, 1)?;
    let [ids] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let kernel = table.kernel(kernel_file!("embed.cu"), "embed").define("MAX_THREADS", MAX_THREADS);
    let threads = block_threads(TILE_THREADS * table.chunks());
    Ok(Box::new(move |step, out| {
        let args = EmbedArgs {
            rows: step.rows,
            chosen: step.chosen,
            ids: ids.arg(),
            table: table.arg(),
            scale: embed.scale,
            y: y.arg(),
        };
        out.push(kernel.launch([step.count(y.rows), y.width / embed.table.cols, 1], threads).args(args));
    }))
}
