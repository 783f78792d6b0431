//! A model as a list of named ops over values whose row count is left open.

use std::any::Any;
use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};

use crate::{Declared, Param, States, Weight, ops};

/// An op's name and shape rule. `A` holds its attributes, weights among them.
///
/// Any crate may define one; providers find it by name.
pub struct Op<A> {
    pub name: &'static str,
    /// The outputs' shapes, given the inputs'.
    pub shapes: fn(&A, &[Shape]) -> Result<Vec<Shape>>,
}

/// A matrix that a step computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub rows: Rows,
    pub width: usize,
    pub kind: Kind,
}

/// What a value has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// Each token of the step.
    Tokens,
    /// Each token whose logits are wanted.
    Outputs,
}

/// How much precision a value needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The backend may round it to its activation type.
    Activation,
    /// Always f32: the residual stream, routing scores and logits.
    Exact,
    Index,
}

impl Shape {
    /// A shape with the same rows.
    pub fn with(self, width: usize, kind: Kind) -> Self {
        Self { width, kind, ..self }
    }
}

trait Attributes: Any + Debug + Send + Sync {}
impl<A: Any + Debug + Send + Sync> Attributes for A {}

/// One use of an op.
#[derive(Clone, Debug)]
pub struct Node {
    pub op: &'static str,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    attrs: Arc<dyn Attributes>,
}

impl Node {
    /// The attributes, if this is a use of `op`.
    pub fn attrs<A: Any>(&self, op: Op<A>) -> Option<&A> {
        (&*self.attrs as &dyn Any).downcast_ref().filter(|_| self.op == op.name)
    }

    /// Its name in a plan or a profile. A matmul's says what has been fused into it.
    pub fn label(&self) -> String {
        self.attrs(ops::MATMUL).map_or_else(|| self.op.to_owned(), ToString::to_string)
    }

    /// The attributes, for a provider that registered under `op`'s name.
    pub fn expect<A: Any>(&self, op: Op<A>) -> Result<&A> {
        self.attrs(op).ok_or_else(|| anyhow!("two different ops are named `{}`", self.op))
    }
}

/// Ops in the order that they run, with the weights and state that they use.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    #[doc(hidden)]
    pub nodes: Vec<Node>,
    pub states: States,
    shapes: Vec<Shape>,
    weights: Vec<Option<Weight>>,
    declared: Vec<(Param, Declared)>,
    by_declaration: HashMap<Declared, Param>,
}

impl Graph {
    /// Appends an op that has one output.
    pub fn op<A>(&mut self, op: Op<A>, inputs: impl AsRef<[Value]>, attrs: A) -> Result<Value>
    where
        A: Any + Debug + Send + Sync,
    {
        self.op_n(op, inputs, attrs).map(|[output]| output)
    }

    /// Appends an op that has `N` outputs.
    pub fn op_n<A, const N: usize>(
        &mut self,
        op: Op<A>,
        inputs: impl AsRef<[Value]>,
        attrs: A,
    ) -> Result<[Value; N]>
    where
        A: Any + Debug + Send + Sync,
    {
        let node = self.node(op, inputs, attrs)?;
        let outputs = node.outputs[..].try_into();
        let outputs = outputs.with_context(|| format!("`{}` does not have {N} outputs", node.op))?;
        self.nodes.push(node);
        Ok(outputs)
    }

    /// Checks an op's inputs and makes values for its outputs, for a caller that places the node itself.
    #[doc(hidden)]
    pub fn node<A>(&mut self, op: Op<A>, inputs: impl AsRef<[Value]>, attrs: A) -> Result<Node>
    where
        A: Any + Debug + Send + Sync,
    {
        let inputs = inputs.as_ref().to_vec();
        let shapes: Vec<_> = inputs.iter().map(|&input| self.shape(input)).collect();
        let results = (op.shapes)(&attrs, &shapes).with_context(|| format!("in op `{}`", op.name))?;
        ensure!(results.iter().all(|shape| shape.width > 0), "op `{}` would give an empty result", op.name);
        let outputs = (self.shapes.len()..).take(results.len()).map(Value).collect();
        self.shapes.extend(results);
        Ok(Node { op: op.name, inputs, outputs, attrs: Arc::new(attrs) })
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.shapes[value.0]
    }

    /// States that the model needs a weight. Declaring it again gives the same handle, which is how a
    /// tied head shares its table.
    pub fn declare(&mut self, declared: Declared) -> Param {
        if let Some(&param) = self.by_declaration.get(&declared) {
            return param;
        }
        let param = Param { index: self.weights.len(), rows: declared.rows, cols: declared.cols };
        self.weights.push(None);
        self.by_declaration.insert(declared.clone(), param);
        self.declared.push((param, declared));
        param
    }

    #[doc(hidden)]
    pub fn declared(&self) -> &[(Param, Declared)] {
        &self.declared
    }

    /// Gives every declared weight its data.
    #[doc(hidden)]
    pub fn bind(&mut self, mut find: impl FnMut(&Declared) -> Result<Weight>) -> Result<()> {
        for (param, declared) in &self.declared {
            let weight = find(declared)?;
            let fits = (weight.rows, weight.cols) == (param.rows, param.cols);
            ensure!(fits, "{weight:?} should be {} x {}, going by the config", param.rows, param.cols);
            self.weights[param.index] = Some(weight);
        }
        Ok(())
    }

    /// Adds a weight that is already bound, such as an adapter's or a merged one.
    #[doc(hidden)]
    pub fn add_weight(&mut self, weight: Weight) -> Param {
        let param = Param { index: self.weights.len(), rows: weight.rows, cols: weight.cols };
        self.weights.push(Some(weight));
        param
    }

    #[doc(hidden)]
    pub fn weight(&self, param: Param) -> Result<&Weight> {
        self.weights[param.index].as_ref().context("the graph's weights are not bound yet")
    }
}
