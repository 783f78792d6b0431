//! How long a tile takes, compared with text.

use crate::{Module, NamedGraph, Rows, ops};

/// The multiplications in a tower, in units of those that one token of text takes.
#[derive(Clone, Copy, Debug)]
pub struct TowerCost {
    pub per_patch: f64,
    /// In attention, for each patch with each other.
    pub per_pair: f64,
    /// There is no use in cutting a step of the tower into more [parts](crate::Part) than this.
    pub max_parts: usize,
}

impl TowerCost {
    /// That of a module's tower, before its ops are fused.
    pub fn of(module: &Module) -> Option<Self> {
        let tower = module.tower()?;
        let per_token = multiplications_per_row(module, module.main()).max(1.0);
        let attentions = tower.nodes.iter().filter(|node| node.op == ops::BIDIRECTIONAL_ATTENTION.name);
        // A pair has a product for its score, and one for its value.
        let per_pair: usize = attentions.map(|node| 2 * module.shape(node.outputs[0]).width).sum();
        Some(Self {
            per_patch: multiplications_per_row(module, tower) / per_token,
            per_pair: per_pair as f64 / per_token,
            max_parts: tower.nodes.len(),
        })
    }

    /// The tokens of text that take as long as a tile of this many patches.
    pub fn in_tokens(self, patches: usize) -> f64 {
        let patches = patches as f64;
        patches * (self.per_patch + patches * self.per_pair)
    }
}

fn multiplications_per_row(module: &Module, graph: &NamedGraph) -> f64 {
    let of_matmuls = graph.nodes.iter().filter_map(|node| {
        let (matmul, result) = (node.attrs(ops::MATMUL)?, module.shape(node.outputs[0]));
        let share_of_rows = match result.rows {
            Rows::Tokens => 1.0,
            Rows::Groups(group) => (group as f64).recip(),
            Rows::Outputs | Rows::Sequences => 0.0,
        };
        Some(share_of_rows * result.width as f64 * matmul.weight.cols as f64)
    });
    of_matmuls.sum()
}
