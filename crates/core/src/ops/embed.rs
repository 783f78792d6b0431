//! The lookup of token embeddings.

use anyhow::bail;

use crate::{Kind, Op, Param, Shape};

/// `[token_ids]`: each token's row of the table, times `scale`.
pub const EMBED: Op<Embed> = Op {
    name: "embed",
    shapes: |embed, shapes| {
        let [ids @ Shape { kind: Kind::TokenId, .. }] = shapes else {
            bail!("its one input must be the graph's token ids");
        };
        Ok(vec![ids.with(embed.table.cols, Kind::Exact)])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embed {
    pub table: Param,
    pub scale: f32,
}
