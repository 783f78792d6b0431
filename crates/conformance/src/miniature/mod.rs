//! A small model that uses the same kernels as a large one's main graph.
//!
//! It has the large one's ops in their order, so the same fusion rules fire, and its weight formats, heads, experts
//! and kinds of cache. It leaves out the layers that repeat, its hidden size, MLPs and vocabulary are narrow, and its
//! weights are random. So the reference runs it in a moment, whatever the model's size.

mod layers;
mod rebuild;
mod trunk;
mod widths;

use anyhow::Result;
use celer_core::{Module, Node, Param, Value, ops};

use self::layers::{Part, Selection};
use self::rebuild::Rebuilder;
pub(crate) use self::trunk::trunk_of;
use self::widths::Widths;

pub(crate) struct Miniature<'a> {
    model: &'a Module,
    /// The output of the main graph that is compared.
    result: Value,
    selection: Selection<'a>,
}

impl<'a> Miniature<'a> {
    /// Chooses what to keep of a model whose weights are bound. It reads none of them.
    pub(crate) fn of(model: &'a Module) -> Result<Self> {
        let main = model.main();
        let result = main.logits().unwrap_or(main.outputs[0].value);
        Ok(Self { model, result, selection: Selection::of(model, result)? })
    }

    /// A line for each op that is kept, with all that may decide its kernel.
    pub(crate) fn outline(&self) -> String {
        self.selection.signatures.join("\n")
    }

    pub(crate) fn needs_whole_texts(&self) -> bool {
        self.model.main().needs_whole_texts()
    }

    /// The small model.
    pub(crate) fn build(&self) -> Result<Module> {
        let mut rebuilder = Rebuilder::new(self.model, Widths::of(self.model)?)?;
        for part in &self.selection.parts {
            match *part {
                Part::Kept(nodes) => nodes.iter().try_for_each(|node| rebuilder.copy(node))?,
                Part::LeftOut { input, output } => rebuilder.pass_through(input, output)?,
            }
        }
        rebuilder.finish(self.result)
    }
}

/// The matrix that a node reads, if it is an embedding or a matmul.
fn matrix_of(node: &Node) -> Option<Param> {
    let table = node.attrs(ops::EMBED).map(|embed| embed.table);
    table.or(node.attrs(ops::MATMUL).map(|matmul| matmul.weight))
}
