//! Checkpoints whose config ties the head to the embedding table, and whose files have a head too.

use anyhow::Result;
use celer_core::ops::{self, Matmul};
use celer_core::{Module, Param, Weight, Weights};

use crate::resolve::Resolver;

/// Matrices are compared about this many values at a time.
const RUN_VALUES: usize = 1 << 18;

/// Most such heads are copies, and are left out. One that was trained apart is used, as in transformers.
pub(crate) fn untie_if_different(module: &mut Module, resolver: &Resolver) -> Result<()> {
    let Some(table) = tied_table(module) else { return Ok(()) };
    let Some((_, declared)) = module.declared().iter().find(|(param, _)| *param == table) else {
        return Ok(());
    };
    let head = Weights::default().at("lm_head").matrix(table.rows, table.cols);
    if !resolver.has(&head.origin) || same_values(&resolver.weight(declared)?, &resolver.weight(&head)?)? {
        return Ok(());
    }
    tracing::warn!(
        "the config sets `tie_word_embeddings`, but `lm_head` differs from the table; using `lm_head`"
    );
    let weight = module.declare(head);
    for graph in 0..module.graphs.len() {
        for index in 0..module.graphs[graph].nodes.len() {
            let tied = module.graphs[graph].nodes[index].clone();
            let Some(&matmul) = tied.attrs(ops::MATMUL).filter(|matmul| matmul.weight == table) else {
                continue;
            };
            let mut untied = module.node(ops::MATMUL, tied.inputs, Matmul { weight, ..matmul })?;
            untied.outputs = tied.outputs;
            module.graphs[graph].nodes[index] = untied;
        }
    }
    Ok(())
}

/// The embedding table, if a matmul reads it too.
pub(crate) fn tied_table(module: &Module) -> Option<Param> {
    let table = module.nodes().find_map(|node| node.attrs(ops::EMBED))?.table;
    let mut matmuls = module.nodes().filter_map(|node| node.attrs(ops::MATMUL));
    matmuls.any(|matmul| matmul.weight == table).then_some(table)
}

/// Whether two matrices of one shape hold exactly the same values, in whatever formats.
pub(crate) fn same_values(a: &Weight, b: &Weight) -> Result<bool> {
    let run = RUN_VALUES.div_ceil(a.cols);
    for start in (0..a.rows).step_by(run) {
        let rows = start..a.rows.min(start + run);
        let a = a.read(rows.clone())?;
        let b = b.read(rows)?;
        // A true copy is told by its bytes, with no decoding.
        if a != b && a.to_f32() != b.to_f32() {
            return Ok(false);
        }
    }
    Ok(true)
}
