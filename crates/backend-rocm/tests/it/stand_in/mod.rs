//! The backend on the stand-in HIP runtime.

mod conformance;
mod faults;
mod identity;

use celer_core::ops::{self, Embed};
use celer_core::{
    BLOCK_TOKENS, Batch, DType, Graph, Limits, Output, Param, Slab, Span, Token, Value, Want, Weight,
};

const CONTEXT: usize = 131_072;
const TOKENS: usize = 8;

fn dense(graph: &mut Graph, dtype: DType, cols: usize, values: &[f32]) -> Param {
    graph.add_weight(Weight::from_slab("a test weight", Slab::dense(dtype, cols, values)))
}

/// An input with a row for each token.
fn input(graph: &mut Graph, dtype: DType, width: usize, value: impl Fn(usize) -> f32) -> Value {
    let table = dense(graph, dtype, width, &Vec::from_iter((0..TOKENS * width).map(value)));
    let ids = graph.token_ids();
    graph.op(ops::EMBED, [ids], Embed { table, scale: 1.0 }).unwrap()
}

fn limits(graph: &Graph) -> Limits {
    let blocks = vec![1; graph.states.pools.len()];
    Limits { rows: TOKENS, outputs: TOKENS, spans: 1, context: CONTEXT, blocks, slots: 1 }
}

/// One span whose blocks are all the same one, with every row's logits wanted.
fn batch(pools: usize, position: usize, rows: usize) -> Batch {
    Batch {
        tokens: (0..rows).map(|row| Token::Id(((position + row) % TOKENS) as u32)).collect(),
        spans: vec![Span {
            rows: 0..rows,
            position,
            tables: vec![vec![0; CONTEXT / BLOCK_TOKENS]; pools],
            ..Span::default()
        }],
        outputs: (0..rows).map(|row| Output { row, want: Want::Logits }).collect(),
        ..Batch::default()
    }
}
