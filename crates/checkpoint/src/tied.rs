//! Checkpoints whose config ties the head to the embedding table, and whose files have a head too.

use anyhow::Result;
use celer_core::ops::{self, Linear};
use celer_core::{Graph, Weight, Weights};

use crate::resolve::Resolver;

/// Most such heads are copies, and are left out. One that was trained apart is used, as in transformers.
pub(crate) fn untie_if_different(graph: &mut Graph, resolver: &Resolver) -> Result<()> {
    let Some(table) = graph.nodes.iter().find_map(|node| node.attrs(ops::EMBED)).map(|embed| embed.table)
    else {
        return Ok(());
    };
    let head = Weights::default().at("lm_head").matrix(table.rows, table.cols);
    let mut nodes = graph.nodes.iter().enumerate();
    let tied =
        nodes.find_map(|(at, node)| Some((at, *node.attrs(ops::LINEAR).filter(|op| op.weight == table)?)));
    let declared = graph.declared().iter().find(|(param, _)| *param == table);
    let Some(((at, linear), (_, declared))) = tied.zip(declared).filter(|_| resolver.has(&head.origin))
    else {
        return Ok(());
    };
    if alike(&resolver.weight(declared)?, &resolver.weight(&head)?)? {
        return Ok(());
    }
    tracing::warn!(
        "the config sets `tie_word_embeddings`, but `lm_head` differs from the table; using `lm_head`"
    );
    let (weight, old) = (graph.declare(head), graph.nodes[at].clone());
    graph.nodes[at] = graph.node(ops::LINEAR, old.inputs, Linear { weight, ..linear })?;
    graph.nodes[at].outputs = old.outputs;
    Ok(())
}

/// Whether rows from all over two matrices differ by no more than rounding to 16 bits would explain.
fn alike(a: &Weight, b: &Weight) -> Result<bool> {
    for row in (0..a.rows).rev().step_by(a.rows.div_ceil(64)) {
        let (a, b) = (a.read(row..row + 1)?.to_f32(), b.read(row..row + 1)?.to_f32());
        if a.iter().zip(b).any(|(a, b)| (a - b).abs() > a.abs() / 128.0 + 1e-7) {
            return Ok(false);
        }
    }
    Ok(true)
}
