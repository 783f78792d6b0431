//! The lookup of token embeddings.

use super::inputs;
use crate::{Kind, Op, Param, Rows, Shape};

/// `[]`: each token's row of the table, times `scale`.
pub const EMBED: Op<Embed> = Op {
    name: "embed",
    shapes: |embed, shapes| {
        let [] = inputs(shapes)?;
        Ok(vec![Shape { rows: Rows::Tokens, width: embed.table.cols, kind: Kind::Exact }])
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embed {
    pub table: Param,
    pub scale: f32,
}
