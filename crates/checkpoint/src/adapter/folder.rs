//! A PEFT or mlx-lm adapter's folder: its settings, and its factors for each of a model's weights.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use celer_core::{Config, Module, Origin, Param, Weight};

use super::peft::{PeftConfig, finite};
use super::stacked::{self, Stored};
use crate::files::Tensors;
use crate::formats::load_dense;
use crate::json;
use crate::names::{PEFT_PREFIX, in_own_tower, module_of, numbered};
use crate::towers::{self, tower_of};
use crate::transpose::transposed;
use crate::wrong_file::refuse_weight_file;

/// The last parts of the names of a module's two factors.
#[derive(Clone, Copy)]
pub(super) struct Leaves {
    pub(super) down: &'static str,
    pub(super) up: &'static str,
}

const MLX_LM_LEAVES: Leaves = Leaves { down: "lora_a", up: "lora_b" };
pub(super) const PEFT_LEAVES: Leaves = Leaves { down: "lora_A.weight", up: "lora_B.weight" };
const PEFT_TABLE_LEAVES: Leaves = Leaves { down: "lora_embedding_A", up: "lora_embedding_B" };

/// A weight changes by `scale * up · down`.
pub(super) struct Factors {
    pub(super) down: Weight,
    pub(super) up: Weight,
    pub(super) scale: f32,
}

impl Factors {
    /// Those of the transposed matrices. Each of these has `rows` rows.
    pub(super) fn transposed(self, rows: usize) -> Self {
        let rank = self.up.cols;
        Self { down: transposed(self.up, rows), up: transposed(self.down, rank), scale: self.scale }
    }
}

pub(super) struct Adapter {
    tensors: Tensors,
    trainer: Trainer,
}

enum Trainer {
    MlxLm { scale: f32 },
    Peft(Box<PeftConfig>),
}

impl Adapter {
    pub(super) fn open(folder: &Path, module: &Module) -> Result<Self> {
        ensure!(folder.is_dir(), "it must be a folder with an adapter_config.json");
        let config = Config::new(json::read(&folder.join("adapter_config.json"))?);
        config.only("fine_tune_type", "lora")?;
        let trainer = match config.section("lora_parameters")? {
            Some(section) => Trainer::MlxLm { scale: finite(&section, "scale")? },
            None => Trainer::Peft(PeftConfig::new(config)?.into()),
        };
        let is_mlx = matches!(trainer, Trainer::MlxLm { .. });
        let file = folder.join(if is_mlx { "adapters.safetensors" } else { "adapter_model.safetensors" });
        let pickle = file.with_extension("bin");
        if !file.exists() && pickle.exists() {
            refuse_weight_file(&pickle)?;
        }
        let tensors = Tensors::read(folder, &[file], module)?;
        ensure!(tensors.unused().next().is_some(), "it has no tensors");
        Ok(Self { tensors, trainer })
    }

    fn is_mlx(&self) -> bool {
        matches!(self.trainer, Trainer::MlxLm { .. })
    }

    /// The whole matrix of a module, which PEFT saves beside its factors for a table or a head.
    pub(super) fn saved_matrix(&self, module: &str, param: Param) -> Result<Option<Weight>> {
        let name = format!("{module}.base_layer.weight");
        if !self.tensors.has(&name) {
            return Ok(None);
        }
        load_dense(&self.tensors, &name, &[param.rows, param.cols], param.cols).map(Some)
    }

    /// The factors for the matrix at `origin`, which is `cols` wide, cut and joined as that matrix is.
    pub(super) fn for_matrix(&self, origin: &Origin, cols: usize, number: usize) -> Result<Option<Factors>> {
        match origin {
            Origin::Tensor { name, shape } => {
                if let Some(factors) = self.for_stacked_tensor(origin, Stored::AsUsual)? {
                    return Ok(Some(factors));
                }
                let leaves = if self.is_mlx() { MLX_LM_LEAVES } else { PEFT_LEAVES };
                self.load_factors(module_of(&numbered(name, number)), leaves, shape)
            }
            Origin::Rows { of, picks, period } => {
                let Some(whole) = self.for_matrix(of, cols, number)? else { return Ok(None) };
                Ok(Some(Factors { up: whole.up.pick_rows_in_turn(picks, *period)?, ..whole }))
            }
            Origin::Transposed { of, rows } => {
                let stored = match self.for_stacked_tensor(of, Stored::Transposed)? {
                    Some(factors) => Some(factors),
                    None => self.for_matrix(of, *rows, number)?,
                };
                Ok(stored.map(|factors| factors.transposed(cols)))
            }
            Origin::Numbered { of, count } => self.for_stack(of, cols, *count),
            Origin::FirstOf(spellings) => {
                for spelling in spellings {
                    if let Some(factors) = self.for_matrix(spelling, cols, number)? {
                        return Ok(Some(factors));
                    }
                }
                Ok(None)
            }
            // A convolution's factors are convolutions, which nothing here takes.
            Origin::Planar { .. } => Ok(None),
            Origin::PlusOne(of) | Origin::OverRoot { of, .. } | Origin::Beside { of, .. } => {
                self.for_matrix(of, cols, number)
            }
        }
    }

    fn for_stacked_tensor(&self, origin: &Origin, stored: Stored) -> Result<Option<Factors>> {
        let (Trainer::Peft(config), Origin::Tensor { name, shape }) = (&self.trainer, origin) else {
            return Ok(None);
        };
        let Ok(shape) = shape[..].try_into() else { return Ok(None) };
        stacked::factors(&self.tensors, config, name, shape, stored)
    }

    /// The factors for `count` numbered matrices, such as a layer's experts, stacked as those are.
    fn for_stack(&self, each: &Origin, cols: usize, count: usize) -> Result<Option<Factors>> {
        let mut parts = Vec::new();
        for number in 0..count {
            parts.extend(self.for_matrix(each, cols, number)?);
        }
        let Some(scale) = parts.first().map(|first| first.scale) else { return Ok(None) };
        let are_alike = parts.len() == count && parts.iter().all(|part| part.scale == scale);
        ensure!(are_alike, "it must change every `{}` of a layer, and with one scale", each.name());
        let (downs, ups) = parts.into_iter().map(|part| (part.down, part.up)).unzip();
        Ok(Some(Factors { down: Weight::concat(downs)?, up: Weight::concat(ups)?, scale }))
    }

    /// The factors for an embedding table. `down` has a row for each token.
    pub(super) fn for_table(&self, origin: &Origin, table: Param) -> Result<Option<Factors>> {
        let leaves = if self.is_mlx() { MLX_LM_LEAVES } else { PEFT_TABLE_LEAVES };
        let found = self.load_factors(module_of(origin.name()), leaves, &[table.cols, table.rows])?;
        Ok(found.map(|found| Factors { down: transposed(found.down, found.up.cols), ..found }))
    }

    /// mlx-lm's change to a table also changes a head that is tied to it. PEFT's does so only if asked.
    pub(super) fn for_tied_head(&self, origin: &Origin, table: Param) -> Result<Option<Factors>> {
        let ties_head = match &self.trainer {
            Trainer::MlxLm { .. } => true,
            Trainer::Peft(config) => config.ties_head()?,
        };
        match self.for_table(origin, table)? {
            Some(Factors { down, up, scale }) if ties_head => {
                let cols = up.rows;
                Ok(Some(Factors { down: transposed(up, cols), up: down, scale }))
            }
            _ => Ok(None),
        }
    }

    pub(super) fn expect_all_used(&self, module: &Module) -> Result<()> {
        let mut skipped = BTreeSet::new();
        for (name, _) in self.tensors.unused() {
            let Some(tower) = tower_of(name).filter(|_| in_own_tower(name, module).is_none()) else {
                bail!(
                    "its tensor `{name}` is no LoRA factor of this model's weights; check the base model, or \
                     merge the adapter into it first"
                );
            };
            skipped.insert(tower.to_owned());
        }
        towers::note_skipped("adapter", &skipped);
        Ok(())
    }

    /// A module's two factors, for a matrix or a stack of the given shape, if the adapter changes that
    /// module.
    fn load_factors(&self, module: &str, leaves: Leaves, shape: &[usize]) -> Result<Option<Factors>> {
        let down_name = format!("{module}.{}", leaves.down);
        let up_name = format!("{module}.{}", leaves.up);
        let Some(stored_down) = self.tensors.peek(&down_name) else { return Ok(None) };
        let &[ref stack @ .., rows, cols] = shape else { return Ok(None) };

        // mlx-lm stores the factors of a single matrix transposed.
        let is_transposed = self.is_mlx() && stack.is_empty();
        let rank = match stored_down.shape[..] {
            [.., rank] if is_transposed => rank,
            [.., rank, _] => rank,
            _ => 0,
        };
        ensure!(rank > 0, "{stored_down} is not a matrix");
        let load = |name: &str, rows: usize, cols: usize| {
            if is_transposed {
                Ok(transposed(load_dense(&self.tensors, name, &[cols, rows], rows)?, cols))
            } else {
                load_dense(&self.tensors, name, &[stack, &[rows, cols]].concat(), cols)
            }
        };
        let down = load(&down_name, rank, cols)?;
        let up = load(&up_name, rows, rank)?;

        let scale = match &self.trainer {
            Trainer::MlxLm { scale } => *scale,
            Trainer::Peft(config) => {
                let as_trained =
                    stored_down.name.trim_start_matches(PEFT_PREFIX).trim_end_matches(leaves.down);
                let weight = format!("{as_trained}weight");
                let is_parameter = config.targets_parameter(&weight);
                config.scale(if is_parameter { &weight } else { as_trained.trim_end_matches('.') }, rank)?
            }
        };
        Ok(Some(Factors { down, up, scale }))
    }
}
