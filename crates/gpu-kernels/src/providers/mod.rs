//! The portable providers: one for every op, on any GPU.

pub(crate) mod attention;
mod elementwise;
mod embed;
mod join;
mod layer_norm;
pub(crate) mod matmul;
mod ngrams;
mod norm;
mod recurrent;
pub(crate) mod rope;
mod route;
pub(crate) mod scan;
mod sparse;
mod streams;
