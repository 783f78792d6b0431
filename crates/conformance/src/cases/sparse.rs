//! Sparse attention, with its pooled groups and its indexer.

use anyhow::Result;
use celer_core::ops::{self, Attention, GroupKeys, Indexer, SparseAttention};
use celer_core::{Paged, Value, Values};

use super::Cases;
use crate::builder::{CaseBuilder, Form};
use crate::compare::Tolerance::{Compound, Rounded};
use crate::script::Steps;

/// The shape of an attention, and of the indexer that chooses for it.
#[derive(Clone, Copy)]
struct Sparse {
    queries: usize,
    cache: Paged,
    period: usize,
    keys: GroupKeys,
    /// Without it, there is no indexer.
    top_k: Option<usize>,
    /// The indexer's heads, and their size.
    index_heads: (usize, usize),
}

const fn cache(heads: usize, key_dim: usize, values: Values) -> Paged {
    Paged { heads, key_dim, values, window: None }
}

pub(super) fn add(cases: &mut Cases) {
    poolings(cases);
    let latent = Sparse {
        queries: 3,
        cache: cache(1, 40, Values::KeyPrefix(32)),
        period: 1,
        keys: GroupKeys::Tokens,
        top_k: Some(11),
        index_heads: (4, 16),
    };
    let grouped =
        Sparse { queries: 4, cache: cache(2, 32, Values::Own(32)), period: 4, top_k: Some(3), ..latent };
    let pooled = Sparse {
        cache: cache(2, 32, Values::KeyPrefix(32)),
        keys: GroupKeys::Pooled { window: 7 },
        ..grouped
    };
    let quick = [
        ("latent", latent),
        ("grouped", grouped),
        ("pooled", pooled),
        ("all-groups", Sparse { top_k: None, period: 5, ..pooled }),
    ];
    let large = Sparse { queries: 8, top_k: Some(70), index_heads: (8, 128), ..latent };
    let full = [
        ("latent-576", Sparse { cache: cache(1, 576, Values::KeyPrefix(512)), ..large }),
        ("grouped-256", Sparse { cache: cache(2, 256, Values::Own(256)), period: 2, ..large }),
        (
            "pooled-512",
            Sparse { cache: cache(2, 512, Values::KeyPrefix(512)), period: 2, keys: pooled.keys, ..large },
        ),
    ];
    for (name, sparse) in cases.pick(&quick, &full) {
        cases.add(ops::SPARSE_ATTENTION, name, Compound, move |b| sparse.build(b));
        // An indexer's choice shows only through the attention that uses it.
        if sparse.top_k.is_some() {
            cases.add(ops::INDEXER, name, Compound, move |b| sparse.build(b)).steps(Steps::Stale);
        }
    }
}

impl Sparse {
    fn build(self, b: &mut CaseBuilder) -> Result<Value> {
        let Paged { heads, key_dim, values, .. } = self.cache;
        let cache = b.graph.states.add_paged(self.cache);
        let mut entries = vec![b.input(heads * key_dim, Form::Narrow)?];
        if let Values::Own(dim) = values {
            entries.push(b.input(heads * dim, Form::Sliced)?);
        }
        let [] = b.graph.op_n(ops::KV_APPEND, entries, cache)?;

        let mut inputs = vec![b.input(self.queries * key_dim, Form::Narrow)?];
        inputs.extend(self.top_k.map(|top_k| self.choose(b, top_k)).transpose()?);
        let sinks = (self.keys != GroupKeys::Tokens).then(|| b.vector(self.queries, 2.0));
        let attention =
            Attention { cache, scale: (key_dim as f32).sqrt().recip(), cap: None, sinks, looks_ahead: false };
        b.graph.op(
            ops::SPARSE_ATTENTION,
            inputs,
            SparseAttention { attention, period: self.period, keys: self.keys },
        )
    }

    /// The inputs are whole numbers, so no rounding can change a choice, and there are many ties.
    fn choose(self, b: &mut CaseBuilder, top_k: usize) -> Result<Value> {
        let (heads, dim) = self.index_heads;
        let cache = b.graph.states.add_paged(cache(1, dim, Values::KeyPrefix(dim)));
        let keys = b.whole_input(dim, Form::Narrow)?;
        let [] = b.graph.op_n(ops::KV_APPEND, [keys], cache)?;
        let mut inputs = vec![b.whole_input(heads * dim, Form::Sliced)?];
        if !matches!(self.cache.values, Values::Own(_)) {
            inputs.push(b.whole_input(heads, Form::Exact)?);
        }
        b.graph.op(ops::INDEXER, inputs, Indexer { cache, period: self.period, top_k })
    }
}

fn poolings(cases: &mut Cases) {
    // The width, the period, whether groups overlap, and whether there are gates.
    let quick = [(37, 4, false, false), (48, 4, true, true), (40, 7, false, true)];
    for (width, period, overlaps, gated) in
        cases.pick(&quick, &[(1024, 4, true, true), (512, 128, false, true)])
    {
        let case = cases.add(ops::POOL_GROUPS, format!("{width}/by-{period}"), Rounded, move |b| {
            let mut inputs = vec![b.input(width, Form::Sliced)?];
            inputs.extend(gated.then(|| b.scaled_input(width, 3.0, Form::Narrow)).transpose()?);
            let pooling = b.pooling(width, period, overlaps, gated);
            b.graph.op(ops::POOL_GROUPS, inputs, pooling)
        });
        case.steps(Steps::Stale);
    }
}
