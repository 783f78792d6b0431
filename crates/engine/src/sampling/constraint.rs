//! Constrained decoding: a mask of the allowed tokens at each position of a reply.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;

/// Limits a reply to a language, such as a grammar's.
///
/// After the first mask, it runs on other threads than the engine's, while the model computes the next logits.
pub trait Constraint: Send {
    /// The tokens that may come next. Token `t` is bit `t % 32` of word `t / 32`, and `None` allows every
    /// token.
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>>;

    /// Moves past a token that the last mask allowed. The token that ends a reply is not reported.
    fn accept(&mut self, token: u32) -> Result<()>;

    /// Whether the last mask holds for all the rest of the reply. No step then has to wait for another mask.
    fn is_fixed(&self) -> bool {
        false
    }
}

/// The error of a request whose own settings leave no token to choose.
#[derive(Debug)]
pub struct NothingAllowed;

impl fmt::Display for NothingAllowed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the constraint and the logit biases allow no token here; loosen them")
    }
}
