//! PEFT's factors for a tensor that holds a matrix for each expert, which it adapts through `target_parameters`.
//!
//! With `E` experts and rank `r`, the two factors lay their experts out differently:
//!
//! ```text
//! lora_A   [E * r, inputs]    each expert's r rows lie together
//! lora_B   [outputs, r * E]   the experts take turns, column by column
//! ```

use anyhow::{Result, ensure};

use super::folder::{Factors, Leaves, PEFT_LEAVES};
use super::peft::PeftConfig;
use crate::files::Tensors;
use crate::formats::load_dense;
use crate::names::PEFT_PREFIX;
use crate::transpose::transposed;

/// The tensor that a module of experts registers last.
const LAST_TENSOR: &str = "down_proj";

/// How the model stores each matrix of a stack.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stored {
    /// With a row for each output.
    AsUsual,
    Transposed,
}

/// The factors of the matrices as they are stored, if the adapter changes the tensor `name`.
pub(super) fn factors(
    tensors: &Tensors,
    config: &PeftConfig,
    name: &str,
    [experts, rows, cols]: [usize; 3],
    stored: Stored,
) -> Result<Option<Factors>> {
    let Some((module, leaf)) = name.rsplit_once('.') else { return Ok(None) };
    let Leaves { down: down_leaf, up: up_leaf } = PEFT_LEAVES;
    // PEFT wraps the module once for each of its tensors, and the file names only the wrappers.
    let inner = format!("{module}.base_layer");
    let is_inner = leaf != LAST_TENSOR && tensors.has(&format!("{inner}.{down_leaf}"));
    let wrapper = if is_inner { &inner } else { module };
    let (down_name, up_name) = (format!("{wrapper}.{down_leaf}"), format!("{wrapper}.{up_leaf}"));
    let Some(stored_down) = tensors.peek(&down_name) else { return Ok(None) };
    let module_as_trained = stored_down.name.trim_start_matches(PEFT_PREFIX).trim_end_matches(down_leaf);
    let as_trained = format!("{}{leaf}", module_as_trained.trim_end_matches("base_layer."));
    if !config.targets_parameter(&as_trained) {
        return Ok(None);
    }

    let stacked_rank = stored_down.shape.first().copied().unwrap_or(0);
    let rank = stacked_rank / experts;
    ensure!(rank > 0 && rank * experts == stacked_rank, "{stored_down} is not for {experts} experts");
    let is_transposed = stored == Stored::Transposed || config.takes_stacks_as_transposed()?;
    let (outputs, inputs) = if is_transposed { (cols, rows) } else { (rows, cols) };
    let down = load_dense(tensors, &down_name, &[stacked_rank, inputs], inputs)?;
    let up = load_dense(tensors, &up_name, &[outputs, stacked_rank], stacked_rank)?;

    let each_expert = Vec::from_iter((0..experts).map(|expert| expert..expert + 1));
    let up_columns = transposed(up, outputs).pick_rows_in_turn(&each_expert, experts)?;
    let factors = Factors { down, up: transposed(up_columns, rank), scale: config.scale(&as_trained, rank)? };
    Ok(Some(if is_transposed { factors.transposed(outputs) } else { factors }))
}
