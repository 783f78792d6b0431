//! The portable providers: one for every op, on any GPU.

pub(crate) mod attention;
mod elementwise;
mod embed;
mod join;
pub(crate) mod matmul;
mod norm;
mod recurrent;
pub(crate) mod rope;
mod route;
pub(crate) mod scan;
mod layer_norm;
mod ngrams;
mod sparse;
mod streams;
