//! What adapters add to loading: names to check, a prompter for each, and memory.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use celer_core::ops::{self, Stack};
use celer_core::{Abilities, Format, Module, Node, Param, Plan};

use super::Loader;
use crate::{ChatTemplate, LoadOptions, Prompter, Tokenizer};

pub(super) fn check_names(options: &LoadOptions) -> Result<()> {
    let mut seen = HashSet::new();
    for (name, folder) in &options.adapters {
        ensure!(!name.trim().is_empty(), "the adapter {} needs a name", folder.display());
        ensure!(seen.insert(name), "two adapters are named `{name}`; give each a name of its own");
    }
    Ok(())
}

impl Loader {
    /// Each named adapter's prompter, which differs from the model's only if the adapter has a template or an end token.
    pub(super) fn adapter_prompters(&self, base: &Prompter) -> Result<Vec<(String, Prompter)>> {
        let prompter = |folder| -> Result<_> {
            let own_template = match self.options.chat_template {
                Some(_) => None,
                None => ChatTemplate::load_of_adapter(folder, self.checkpoint.path())?,
            };
            let own_end = Tokenizer::end_spelling(folder)?.and_then(|end| base.tokenizer.token_id(&end));
            let prompter = base.adapted(own_template, own_end)?;
            Ok(Prompter { sight: self.sight(&prompter.tokenizer), ..prompter })
        };
        let mut prompters = Vec::new();
        for (name, folder) in &self.options.adapters {
            let failure = || format!("can't apply the adapter {}", folder.display());
            prompters.push((name.clone(), prompter(folder).with_context(failure)?));
        }
        Ok(prompters)
    }

    /// The device memory of the matrices that adapters add. They are so narrow that their padding counts.
    pub(super) fn adapter_bytes(&self, plan: &Plan) -> Result<u64> {
        let declared = HashSet::<_>::from_iter(self.module.declared().iter().map(|&(param, _)| param));
        let is_stack = |(_, stack): &(Param, Stack)| matches!(stack, Stack::PerAdapter(_));
        // The plan's weights may be merged, so only the module can tell the others from the checkpoint's.
        let others =
            matrices(&self.module).filter(|matrix| !is_stack(matrix) && !declared.contains(&matrix.0));
        let added = HashMap::<_, _>::from_iter(matrices(&plan.module).filter(is_stack).chain(others));

        let &Abilities { matrix_alignment: [row_alignment, col_alignment], activation, .. } =
            self.device.abilities();
        let mut bytes = 0;
        for (param, stack) in added {
            let (weight, count) = (plan.module.weight(param)?, stack.matrices());
            bytes += match weight.format {
                Format::Dense(dtype) => {
                    let rows = count * (weight.rows / count).next_multiple_of(row_alignment);
                    rows * weight.cols.next_multiple_of(col_alignment) * dtype.bytes()
                }
                Format::Quantized(_) => weight.bytes(),
            };
        }
        // A matmul that has taken in its factors holds them as activations, and pads only their rank.
        let fused = plan.module.nodes().filter_map(|node| node.attrs(ops::MATMUL)?.epilogue.adapters);
        for factors in HashMap::<_, _>::from_iter(fused.map(|factors| (factors.up, factors))).values() {
            let values_per_rank = factors.count * factors.parts() * factors.down.cols + factors.up.rows;
            bytes += values_per_rank * factors.rank().next_multiple_of(row_alignment) * activation.bytes();
        }
        Ok(bytes as u64)
    }
}

/// The weight of each lookup and each matmul.
fn matrices(module: &Module) -> impl Iterator<Item = (Param, Stack)> {
    module.nodes().filter_map(|node: &Node| {
        let table = node.attrs(ops::EMBED).map(|embed| (embed.table, Stack::One));
        table.or(node.attrs(ops::MATMUL).map(|matmul| (matmul.weight, matmul.stack)))
    })
}
