//! Mixtures of experts: choosing them, and adding up their results. A [`MATMUL`](super::MATMUL) runs them.

use anyhow::{Result, bail, ensure};

use super::{count_of, expect_width, inputs};
use crate::{Kind, Module, Op, Param, Shape};

/// `[logits]`: gives `[ids, shares]`, each row's `top_k` experts, best first, and the weight of each. A tie
/// goes to the lower id.
pub const ROUTE: Op<Route> = Op {
    name: "route",
    shapes: |route, shapes| {
        let [logits] = inputs(shapes)?;
        let experts = logits.width;
        route.bias.map_or(Ok(()), |bias| expect_width("the selection bias", bias.rows, experts))?;
        route
            .expert_scales
            .map_or(Ok(()), |scales| expect_width("the experts' scales", scales.rows, experts))?;
        let mut eligible = experts;
        if let Some(ExpertGroups { count, keep }) = route.groups {
            let size = count_of("the number of groups", count, experts)?;
            ensure!(size >= 2 && keep <= count, "can't keep {keep} of {count} groups of {size} experts");
            eligible = keep * size;
        }
        ensure!(route.top_k <= eligible, "can't choose {} of {eligible} experts", route.top_k);
        Ok(vec![logits.with(route.top_k, Kind::Index), logits.with(route.top_k, Kind::Exact)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub top_k: usize,
    pub scoring: Scoring,
    /// Added to the scores for choosing, and left out of the shares.
    pub bias: Option<Param>,
    pub groups: Option<ExpertGroups>,
    /// Divides the chosen scores by their sum, plus `epsilon`.
    pub normalize: bool,
    pub epsilon: f32,
    /// Then multiplies all the shares.
    pub scale: f32,
    /// Last of all, each share is multiplied by its expert's element of this.
    pub expert_scales: Option<Param>,
}

impl Route {
    /// The usual router, whose shares are a softmax over the chosen experts.
    pub const fn softmax(top_k: usize) -> Self {
        Self {
            top_k,
            scoring: Scoring::Softmax,
            bias: None,
            groups: None,
            normalize: true,
            epsilon: 1e-20,
            scale: 1.0,
            expert_scales: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    /// The square root of the softplus.
    SqrtSoftplus,
}

/// Experts stand in `count` equal groups, each ranked by the sum of its two best biased scores. Only those in
/// the best `keep` groups can be chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub keep: usize,
}

/// `[logits, token_ids]`: like [`ROUTE`], but a table gives each token's experts, as in
/// [hash layers](https://arxiv.org/abs/2106.04426). Their shares are their [`SqrtSoftplus`](Scoring::SqrtSoftplus)
/// scores, divided by the sum of those plus 1e-20, and multiplied by `scale`.
pub const ROUTE_BY_TOKEN: Op<RouteByToken> = Op {
    name: "route_by_token",
    shapes: |route, shapes| {
        let [logits, ids @ Shape { kind: Kind::TokenId, .. }] = shapes else {
            bail!("it takes the logits and the graph's token ids");
        };
        ensure!(logits.rows == ids.rows, "selected rows have no token ids");
        Ok(vec![logits.with(route.table.cols, Kind::Index), logits.with(route.table.cols, Kind::Exact)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RouteByToken {
    /// A row of expert ids for each token.
    pub table: Param,
    pub scale: f32,
}

impl RouteByToken {
    pub const EPSILON: f32 = 1e-20;

    /// The table's values, after checking that each is the id of one of `experts`.
    pub fn checked_table(&self, module: &Module, experts: usize) -> Result<Vec<f32>> {
        let table = module.weight(self.table)?;
        let ids = table.to_f32()?;
        let in_range = ids.iter().all(|id| (0.0..experts as f32).contains(id));
        ensure!(in_range, "{} names an expert that is not among the config's {experts}", table.name);
        Ok(ids)
    }
}

/// `[results, shares]`: the sum of each expert's result times its share, taken in order.
pub const EXPERT_SUM: Op<()> = Op {
    name: "expert_sum",
    shapes: |(), shapes| {
        let [results, shares] = inputs(shapes)?;
        Ok(vec![results.with(count_of("the number of experts", shares.width, results.width)?, Kind::Exact)])
    },
};
