//! The portable providers: one for every op, on any GPU.

mod adapters;
pub(crate) mod attention;
pub(crate) mod bidirectional;
mod conv;
pub(crate) mod delta_rule;
mod elementwise;
mod embed;
mod join;
pub(crate) mod latent_append;
mod layer_norm;
pub(crate) mod matmul;
mod ngrams;
mod norm;
mod pool;
mod recurrence;
pub(crate) mod rope;
mod route;
pub(crate) mod scan;
mod shortlist;
mod sparse;
pub(crate) mod split_merge;
mod streams;
mod vision;
