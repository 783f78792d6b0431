//! llama-server's own routes.

mod completion;
mod embedding;
mod infill;
mod lookup;

pub(crate) use self::completion::{completion, timings};
pub(crate) use self::embedding::embedding;
pub(crate) use self::infill::infill;
pub(crate) use self::lookup::{apply_template, detokenize, props, tokenize};
