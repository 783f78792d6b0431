//! An op, and one use of it.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use anyhow::{Result, anyhow};

use crate::{Shape, Value};

/// An op's name and shape rule. `A` holds its attributes, weights among them.
///
/// Any crate may define one; providers find it by name.
pub struct Op<A> {
    pub name: &'static str,
    /// The outputs' shapes, given the inputs'.
    pub shapes: fn(&A, &[Shape]) -> Result<Vec<Shape>>,
}

/// What an op's attributes may be. Any type that can be printed and shared between threads will do.
pub trait Attributes: Any + Debug + Send + Sync {}

impl<A: Any + Debug + Send + Sync> Attributes for A {}

/// One use of an op.
#[derive(Clone, Debug)]
pub struct Node {
    pub op: &'static str,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    pub(crate) attrs: Arc<dyn Attributes>,
}

impl Node {
    /// The attributes, if this is a use of `op`.
    pub fn attrs<A: Any>(&self, op: Op<A>) -> Option<&A> {
        if self.op != op.name {
            return None;
        }
        let attrs: &dyn Any = &*self.attrs;
        attrs.downcast_ref()
    }

    /// The attributes, for a provider that registered under `op`'s name.
    pub fn expect<A: Any>(&self, op: Op<A>) -> Result<&A> {
        self.attrs(op).ok_or_else(|| anyhow!("two different ops are named `{}`", self.op))
    }

    /// Its name in a plan or a profile. A matmul's says what has been fused into it.
    pub fn label(&self) -> String {
        match self.attrs(crate::ops::MATMUL) {
            Some(matmul) => matmul.to_string(),
            None => self.op.to_owned(),
        }
    }
}
