//! Ops for a draft head that scores only a shortlist of the vocabulary.

use anyhow::{Result, ensure};

use super::{count_of, expect_width, inputs};
use crate::{Kind, Module, Op, Param};

/// The logit of a token that is not on a shortlist. It must be finite, or a draw would fail.
pub const UNLISTED_LOGIT: f32 = -1e4;

/// `[logits]`: puts each logit of a smaller vocabulary at its token's place in the whole one.
pub const EXPAND_LOGITS: Op<ExpandLogits> = Op {
    name: "expand_logits",
    shapes: |expand, shapes| {
        let [logits] = inputs(shapes)?;
        ensure!(logits.kind == Kind::Exact, "the logits must be exact");
        expect_width("the list of offsets", expand.offsets.rows, logits.width)?;
        Ok(vec![logits.with(expand.vocab, Kind::Exact)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpandLogits {
    /// For each logit, its token's id less its own index.
    pub offsets: Param,
    pub vocab: usize,
}

impl ExpandLogits {
    /// For each token, the index of its logit, or -1 if it has none.
    pub fn sources(&self, module: &Module) -> Result<Vec<f32>> {
        let offsets = module.weight(self.offsets)?;
        let mut sources = vec![-1.0; self.vocab];
        for (index, offset) in offsets.to_f32()?.into_iter().enumerate() {
            let token = index as f32 + offset;
            ensure!(
                (0.0..self.vocab as f32).contains(&token),
                "{} names the token {token}, which is not among the model's {}",
                offsets.name,
                self.vocab
            );
            sources[token as usize] = index as f32;
        }
        Ok(sources)
    }
}

/// `[logits, scores]`: the vocabulary is cut into equal clusters, each with a score. Only the tokens of the `top_k`
/// best clusters keep their logits. A tie goes to the earlier cluster.
pub const TOP_CLUSTERS: Op<TopClusters> = Op {
    name: "top_clusters",
    shapes: |clusters, shapes| {
        let [logits, scores] = inputs(shapes)?;
        ensure!(logits.kind == Kind::Exact && scores.kind == Kind::Exact, "both inputs must be exact");
        expect_width("the list of tokens", clusters.tokens.rows, logits.width)?;
        count_of("the number of clusters", scores.width, logits.width)?;
        Ok(vec![logits])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopClusters {
    /// The tokens of each cluster in turn.
    pub tokens: Param,
    pub top_k: usize,
}

impl TopClusters {
    /// The list of tokens, after checking that it names each exactly once.
    pub fn checked_tokens(&self, module: &Module) -> Result<Vec<f32>> {
        let list = module.weight(self.tokens)?;
        let tokens = list.to_f32()?;
        let mut sorted = tokens.clone();
        sorted.sort_unstable_by(f32::total_cmp);
        let names_each = sorted.iter().enumerate().all(|(index, &token)| token == index as f32);
        ensure!(names_each, "{} must name each token exactly once", list.name);
        Ok(tokens)
    }
}
