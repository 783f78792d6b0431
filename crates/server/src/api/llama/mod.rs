//! llama-server's own routes.

mod completion;
mod lookup;

pub(crate) use self::completion::{completion, timings};
pub(crate) use self::lookup::{apply_template, detokenize, props, tokenize};
