//! What one adapter changes in each of a module's weights.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, ensure};
use celer_core::{Declared, Module, Origin, Param, Weight, Weights, ops};

use super::folder::{Adapter, Factors};
use crate::names::module_of;
use crate::tied::{same_values, tied_table};

pub(super) struct Changes {
    adapter: Adapter,
    origins: HashMap<Param, Origin>,
    /// The embedding tables. A matmul that reads one is a tied head.
    tables: HashSet<Param>,
    replacements: HashMap<Param, Weight>,
}

impl Changes {
    /// `quantized` does to a matrix that the adapter brings whatever was done to the base's own.
    pub(super) fn open(
        folder: &Path,
        module: &Module,
        quantized: impl Fn(&Declared, Weight) -> Weight,
    ) -> Result<Self> {
        let adapter = Adapter::open(folder, module)?;
        let origins = module.declared().iter().map(|(param, declared)| (*param, declared.origin.clone()));
        Ok(Self {
            replacements: replacements(&adapter, module, quantized)?,
            adapter,
            origins: origins.collect(),
            tables: module.nodes().filter_map(|node| Some(node.attrs(ops::EMBED)?.table)).collect(),
        })
    }

    /// The matrix that takes this one's place, before any factors are added.
    pub(super) fn replacement(&self, weight: Param) -> Option<&Weight> {
        self.replacements.get(&weight)
    }

    /// The factors for an embedding table. `down` has a row for each token.
    pub(super) fn of_table(&self, table: Param) -> Result<Option<Factors>> {
        self.origins.get(&table).map_or(Ok(None), |origin| self.adapter.for_table(origin, table))
    }

    /// The factors for a weight that is a stack of `stack` matrices, each stacked likewise.
    pub(super) fn of_matmul(&self, weight: Param, stack: usize) -> Result<Option<Factors>> {
        let Some(origin) = self.origins.get(&weight) else { return Ok(None) };
        let found = if self.tables.contains(&weight) {
            let head = Weights::default().at("lm_head").weight(&[weight.rows, weight.cols]);
            self.adapter.for_matrix(&head, weight.cols, 0)?.or(self.adapter.for_tied_head(origin, weight)?)
        } else {
            self.adapter.for_matrix(origin, weight.cols, 0)?
        };
        let Some(Factors { down, up, scale }) = found else { return Ok(None) };
        // The heads of one stored matrix share a factor.
        let repeated = |factor: Weight, rows: usize| Weight::concat(vec![factor.clone(); rows / factor.rows]);
        Ok(Some(Factors { down: repeated(down, stack * up.cols)?, up: repeated(up, weight.rows)?, scale }))
    }

    /// Fails if the adapter has a tensor that nothing has asked for.
    pub(super) fn expect_all_used(&self, module: &Module) -> Result<()> {
        self.adapter.expect_all_used(module)
    }
}

/// PEFT loads an adapter's saved table or head over the base's. They differ where training changed some rows,
/// as it does for new tokens.
fn replacements(
    adapter: &Adapter,
    module: &Module,
    quantized: impl Fn(&Declared, Weight) -> Weight,
) -> Result<HashMap<Param, Weight>> {
    let tied_table = tied_table(module);
    let mut replacements = HashMap::new();
    for &(param, ref declared) in module.declared() {
        let mut saved = adapter.saved_matrix(module_of(declared.origin.name()), param)?;
        if Some(param) == tied_table {
            let head = adapter.saved_matrix("lm_head", param)?;
            if let (Some(table), Some(head)) = (&saved, &head) {
                ensure!(
                    same_values(table, head)?,
                    "its tensor `{}` differs from its `{}`, but this model ties the two",
                    head.name,
                    table.name
                );
            }
            saved = saved.or(head);
        }
        let base = module.weight(param)?;
        if let Some(saved) = saved
            && !same_values(base, &saved)?
        {
            replacements.insert(param, quantized(declared, saved));
        }
    }
    Ok(replacements)
}
