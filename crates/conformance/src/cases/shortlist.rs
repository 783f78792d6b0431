//! Logits for a shortlist of the vocabulary.

use celer_core::DType;
use celer_core::ops::{self, ExpandLogits, TopClusters};

use super::Cases;
use crate::builder::Form;
use crate::compare::Tolerance::Exact;

pub(super) fn add(cases: &mut Cases) {
    cases.add(ops::EXPAND_LOGITS, "100-of-301", Exact, |b| {
        let offsets = Vec::from_iter((0..100).map(|index| (2 * index + index % 3) as f32));
        let (logits, offsets) = (b.scaled_input(100, 1e3, Form::Exact)?, b.dense(DType::F32, 1, &offsets));
        b.graph.op(ops::EXPAND_LOGITS, [logits], ExpandLogits { offsets, vocab: 301 })
    });
    for (clusters, cluster_tokens, top_k) in cases.pick(&[(12, 5, 3)], &[(300, 3, 32), (4, 300, 1)]) {
        cases.add(ops::TOP_CLUSTERS, format!("{top_k}-of-{clusters}x{cluster_tokens}"), Exact, move |b| {
            let vocab = clusters * cluster_tokens;
            // The stride has no factor in common with any of the sizes.
            let tokens = Vec::from_iter((0..vocab).map(|index| (index * 7 % vocab) as f32));
            let tokens = b.dense(DType::F32, 1, &tokens);
            // Whole numbers, so that many clusters tie.
            let inputs = [b.scaled_input(vocab, 1e3, Form::Exact)?, b.whole_input(clusters, Form::Exact)?];
            b.graph.op(ops::TOP_CLUSTERS, inputs, TopClusters { tokens, top_k })
        });
    }
}
