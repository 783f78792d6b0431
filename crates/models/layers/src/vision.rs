//! What vision towers share. Each is a [Vision Transformer](https://arxiv.org/abs/2010.11929), which projects each
//! patch of a picture to a row, and lets every row see every other.

use anyhow::{Result, ensure};
use celer_core::ops::{self, Embed, Matmul, MergeRows, Merging};
use celer_core::{Config, Declared, Derived, Graph, Role, Value, Weights};

use crate::{Attention, Block, LayerNorm, Mlp, MlpProjection};

const CHANNELS: usize = 3;

/// A convolution whose stride is its `kernel`, which makes it a projection of each patch to `rows` values.
pub fn embed_patches(
    g: &mut Graph,
    patches: Value,
    module: Weights,
    rows: usize,
    kernel: &[usize],
    bias: bool,
) -> Result<Value> {
    let in_mlx = [&[rows], kernel, &[CHANNELS]].concat();
    let in_torch = [&[rows, CHANNELS], kernel].concat();
    let mut origin = module.weight(&in_torch).planar(CHANNELS);
    // Only their shapes tell the two layouts apart.
    if in_mlx != in_torch {
        origin = module.weight(&in_mlx).beside(&module.at("weight"), &in_mlx).or(origin);
    }
    let weight = g.declare(Declared::matrix(rows, g.shape(patches).width, origin));
    let bias = bias.then(|| g.declare(module.at("bias").vector(rows)));
    g.op(ops::MATMUL, [patches], Matmul { bias, ..Matmul::new(weight) })
}

/// The rows of a table of learned positions that these `ids` choose for each patch.
pub fn learned_positions(g: &mut Graph, table: Declared, ids: Derived) -> Result<Value> {
    let table = g.declare(table.with_role(Role::Small));
    let ids = g.derived(ids);
    g.op(ops::EMBED, [ids], Embed { table, scale: 1.0 })
}

/// One row for each square of patches that has `merge` on a side.
pub fn merge_patches(g: &mut Graph, x: Value, merge: usize, merging: Merging) -> Result<Value> {
    g.op(ops::MERGE_ROWS, [x], MergeRows { group: merge * merge, merging })
}

/// A pre-norm layer with LayerNorm, biases, and an MLP that has no gate.
#[derive(Clone, Debug)]
pub struct VitLayer {
    pub norm: LayerNorm,
    /// The modules of the norms before the two blocks.
    pub block_norms: [&'static str; 2],
    pub attention: Attention,
    pub mlp: Mlp,
}

impl VitLayer {
    /// Its modules have CLIP's names.
    pub fn new(config: &Config) -> Result<Self> {
        let plain = Attention::without_rope(config)?;
        let activation = Mlp::self_gate(config, "hidden_act")?;
        Ok(Self {
            norm: LayerNorm::read(config, "layer_norm_eps")?,
            block_norms: ["layer_norm1", "layer_norm2"],
            attention: Attention {
                bidirectional: true,
                qkv_bias: true,
                out_bias: true,
                out_name: "out_proj",
                ..plain
            },
            mlp: Mlp {
                gated: false,
                bias: true,
                weights: |each: &MlpProjection| each.up_or_down("fc1", "fc2"),
                ..Mlp::sized("mlp", config.width("intermediate_size")?, activation)
            },
        })
    }

    pub fn apply(&self, g: &mut Graph, mut x: Value, layer: &Weights) -> Result<Value> {
        let blocks: [&dyn Block; 2] = [&self.attention, &self.mlp];
        for (norm, block) in self.block_norms.into_iter().zip(blocks) {
            let h = self.norm.apply(g, x, layer.at(norm))?;
            let h = block.apply(g, h, layer)?;
            x = g.op(ops::ADD, [x, h], 1.0)?;
        }
        Ok(x)
    }
}

/// The tower of [SigLIP](https://arxiv.org/abs/2303.15343), which reads squares of one size.
pub struct Siglip {
    pub patch: usize,
    /// The patches on each side of a picture.
    pub side: usize,
}

impl Siglip {
    pub fn new(config: &Config) -> Result<Self> {
        config.only("num_channels", CHANNELS)?;
        let patch = config.count("patch_size")?;
        let side = config.count("image_size")? / patch;
        ensure!(side > 0, config.invalid("image_size", "at least `patch_size`"));
        Ok(Self { patch, side })
    }

    /// Gives the final state of each patch.
    pub fn apply(&self, g: &mut Graph, config: &Config, patches: Value, w: &Weights) -> Result<Value> {
        let (hidden, count) = (config.width("hidden_size")?, self.side * self.side);
        let x =
            embed_patches(g, patches, w.at("embeddings.patch_embedding"), hidden, &[self.patch; 2], true)?;
        let ids = Derived::GridIds { first: 0, per_row: self.side, per_column: 1, count };
        let positions =
            learned_positions(g, w.at("embeddings.position_embedding").matrix(count, hidden), ids)?;
        let mut x = g.op(ops::ADD, [positions, x], 1.0)?;

        let each = VitLayer::new(config)?;
        for layer in w.at("encoder.layers").each().take(config.count("num_hidden_layers")?) {
            x = each.apply(g, x, &layer)?;
        }
        // It pools a picture into one vector, for which a language model has no use.
        g.ignore(w.at("head"));
        each.norm.apply(g, x, w.at("post_layernorm"))
    }
}
