//! Checkpoints whose config ties the head to the embedding table, and whose files have a head too.

use anyhow::Result;
use celer_core::ops::{self, Matmul};
use celer_core::{Graph, Weight, Weights};

use crate::resolve::Resolver;

/// Matrices are compared about this many values at a time.
const RUN_VALUES: usize = 1 << 18;

/// Most such heads are copies, and are left out. One that was trained apart is used, as in transformers.
pub(crate) fn untie_if_different(graph: &mut Graph, resolver: &Resolver) -> Result<()> {
    let Some(table) = graph.nodes.iter().find_map(|node| node.attrs(ops::EMBED)).map(|embed| embed.table)
    else {
        return Ok(());
    };
    let head = Weights::default().at("lm_head").matrix(table.rows, table.cols);
    let mut nodes = graph.nodes.iter().enumerate();
    let tied =
        nodes.find_map(|(at, node)| Some((at, *node.attrs(ops::MATMUL).filter(|op| op.weight == table)?)));
    let declared = graph.declared().iter().find(|(param, _)| *param == table);
    let Some(((at, matmul), (_, declared))) = tied.zip(declared).filter(|_| resolver.has(&head.origin))
    else {
        return Ok(());
    };
    if same_values(&resolver.weight(declared)?, &resolver.weight(&head)?)? {
        return Ok(());
    }
    tracing::warn!(
        "the config sets `tie_word_embeddings`, but `lm_head` differs from the table; using `lm_head`"
    );
    let (weight, old) = (graph.declare(head), graph.nodes[at].clone());
    graph.nodes[at] = graph.node(ops::MATMUL, old.inputs, Matmul { weight, ..matmul })?;
    graph.nodes[at].outputs = old.outputs;
    Ok(())
}

/// Whether two matrices of one shape hold exactly the same values, in whatever formats.
pub(crate) fn same_values(a: &Weight, b: &Weight) -> Result<bool> {
    let run = RUN_VALUES.div_ceil(a.cols);
    for start in (0..a.rows).step_by(run) {
        let rows = start..a.rows.min(start + run);
        let (a, b) = (a.read(rows.clone())?, b.read(rows)?);
        // A true copy is told by its bytes, with no decoding.
        if a != b && a.to_f32() != b.to_f32() {
            return Ok(false);
        }
    }
    Ok(true)
}
