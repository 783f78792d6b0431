//! The tensor that says which group each column is in. With `desc_act` or `actorder`, the groups are scattered.

use anyhow::{Result, ensure};
use celer_core::Slab;

use super::words::WORD_TYPES;
use crate::files::Tensor;
use crate::reorder::Order;

/// The order that puts each group's columns side by side, unless they already are.
pub(super) fn sorting_order(group_index: &Tensor, cols: usize, group: usize) -> Result<Option<Order>> {
    group_index.expect_type(&WORD_TYPES)?;
    group_index.expect_shape(&[cols])?;
    let (words, _) = group_index.bytes().as_chunks();
    let group_of = |col: u32| u32::from_le_bytes(words[col as usize]) as usize;
    let mut order = Order::from_iter(0..cols as u32);
    order.sort_by_key(|&col| group_of(col));
    ensure!(
        order.iter().enumerate().all(|(place, &col)| group_of(col) == place / group),
        "{group_index} does not put {group} columns in each group; check that it belongs to these weights"
    );
    Ok(Some(order).filter(|order| !order.is_sorted()))
}

/// Puts the codes of each row, which is a bit stream, into that order.
pub(super) fn sort_codes(rows: &mut [u8], bits: usize, order: &Order) {
    let mut stored = Vec::new();
    for row in rows.chunks_exact_mut(order.len() * bits / 8) {
        stored.clear();
        stored.extend((0..order.len()).map(|col| Slab::code_at(row, bits, col)));
        // Eight codes fill a whole number of bytes.
        for (bytes, cols) in row.chunks_exact_mut(bits).zip(order.chunks_exact(8)) {
            let packed =
                cols.iter().rfold(0u64, |later, &col| later << bits | u64::from(stored[col as usize]));
            bytes.copy_from_slice(&packed.to_le_bytes()[..bits]);
        }
    }
}
