//! A GGUF file's tensors, which come in one of core's formats already.

use std::ops::Range;

use anyhow::Result;
use celer_gguf::Tensor;

use crate::files::expect_shape;
use crate::reorder::Reordered;

pub(super) fn load(tensor: &Tensor, shape: &[usize], cols: usize) -> Result<Reordered> {
    expect_shape(tensor, &tensor.shape, shape)?;
    let orders = Some(tensor.column_order.clone()).filter(|order| !order.is_empty());
    Ok(Reordered { weight: tensor.weight(cols), orders: orders.into_iter().collect() })
}

/// [Some rows](celer_core::Origin::Rows) of a tensor that is `cols` wide, if the file has them apart from the rest. They
/// then keep their own format.
pub(crate) fn part(tensor: &Tensor, picks: &[Range<usize>], period: usize, cols: usize) -> Option<Reordered> {
    tensor.part(picks, period).filter(|part| part.cols == cols).map(Reordered::from)
}
