//! A PEFT or mlx-lm adapter's folder: its settings, and its factors for each of a model's weights.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use celer_core::{Config, Origin, Param, Weight};

use super::peft::{PeftConfig, finite};
use crate::files::{self, Tensors};
use crate::formats::{load_dense, module_of};
use crate::json;
use crate::resolve::numbered;
use crate::towers::{self, tower_of};
use crate::transpose::transposed;

/// A weight changes by `scale * up · down`.
pub(super) struct Factors {
    pub(super) down: Weight,
    pub(super) up: Weight,
    pub(super) scale: f32,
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
    pub(super) fn open(folder: &Path) -> Result<Self> {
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
            files::refuse_weight_file(&pickle)?;
        }
        let tensors = Tensors::read(folder, &[file])?;
        ensure!(tensors.unused().next().is_some(), "it has no tensors");
        Ok(Self { tensors, trainer })
    }

    fn is_mlx(&self) -> bool {
        matches!(self.trainer, Trainer::MlxLm { .. })
    }

    /// The whole matrix of a module, which PEFT saves beside its factors for a table or a head.
    pub(super) fn saved_matrix(&self, module: &str, param: Param) -> Result<Option<Weight>> {
        let name = format!("{module}.base_layer.weight");
        let load = || load_dense(&self.tensors, &name, &[param.rows, param.cols], param.cols);
        self.tensors.has(&name).then(load).transpose()
    }

    /// The factors for the matrix at `origin`, which is `cols` wide, cut and joined as that matrix is.
    pub(super) fn for_matrix(&self, origin: &Origin, cols: usize, number: usize) -> Result<Option<Factors>> {
        Ok(match origin {
            Origin::Tensor { name, shape } => self.stored(module_of(&numbered(name, number)), shape)?,
            Origin::Rows { of, pick, period } => match self.for_matrix(of, cols, number)? {
                Some(whole) => Some(Factors { up: whole.up.pick_rows(pick.clone(), *period)?, ..whole }),
                None => None,
            },
            Origin::Transposed { of, rows } => {
                self.for_matrix(of, *rows, number)?.map(|Factors { down, up, scale }| {
                    let rank = up.cols;
                    Factors { down: transposed(up, cols), up: transposed(down, rank), scale }
                })
            }
            Origin::Numbered { of, count } => {
                let each = (0..*count).filter_map(|number| self.for_matrix(of, cols, number).transpose());
                let parts: Vec<_> = each.collect::<Result<_>>()?;
                let Some(scale) = parts.first().map(|first| first.scale) else { return Ok(None) };
                let alike = parts.len() == *count && parts.iter().all(|part| part.scale == scale);
                ensure!(alike, "it must change every `{}` of a layer, and with one scale", of.name());
                let (down, up) = parts.into_iter().map(|part| (part.down, part.up)).unzip();
                Some(Factors { down: Weight::concat(down)?, up: Weight::concat(up)?, scale })
            }
            Origin::FirstOf(spellings) => spellings
                .iter()
                .find_map(|each| self.for_matrix(each, cols, number).transpose())
                .transpose()?,
            Origin::PlusOne(of) | Origin::Beside { of, .. } => self.for_matrix(of, cols, number)?,
        })
    }

    /// The factors for an embedding table. `down` has a row for each token.
    pub(super) fn for_table(&self, origin: &Origin, table: Param) -> Result<Option<Factors>> {
        let leaves =
            if self.is_mlx() { ["lora_a", "lora_b"] } else { ["lora_embedding_A", "lora_embedding_B"] };
        let found = self.pair(module_of(origin.name()), leaves, &[table.cols, table.rows])?;
        Ok(found.map(|found| Factors { down: transposed(found.down, found.up.cols), ..found }))
    }

    /// mlx-lm's change to a table also changes a head that is tied to it. PEFT's does so only if asked.
    pub(super) fn for_tied_head(&self, origin: &Origin, table: Param) -> Result<Option<Factors>> {
        let ties_head = match &self.trainer {
            Trainer::MlxLm { .. } => true,
            Trainer::Peft(config) => config.ties_head()?,
        };
        let found = self.for_table(origin, table)?.filter(|_| ties_head);
        Ok(found.map(|Factors { down, up, scale }| Factors {
            down: transposed(up.clone(), up.rows),
            up: down,
            scale,
        }))
    }

    pub(super) fn expect_all_used(&self) -> Result<()> {
        let mut skipped = BTreeSet::new();
        for (name, _) in self.tensors.unused() {
            let Some(tower) = tower_of(name) else {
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

    fn stored(&self, module: &str, shape: &[usize]) -> Result<Option<Factors>> {
        self.pair(
            module,
            if self.is_mlx() { ["lora_a", "lora_b"] } else { ["lora_A.weight", "lora_B.weight"] },
            shape,
        )
    }

    /// A module's two tensors, for a matrix or a stack of the given shape.
    fn pair(&self, module: &str, leaves: [&str; 2], shape: &[usize]) -> Result<Option<Factors>> {
        let [a, b] = leaves.map(|leaf| format!("{module}.{leaf}"));
        let (Some(first), [stack @ .., rows, cols]) = (self.tensors.peek(&a), shape) else { return Ok(None) };
        // mlx-lm stores a single matrix's factors the other way round.
        let flipped = self.is_mlx() && stack.is_empty();
        let rank = first.shape.iter().rev().nth(usize::from(!flipped)).copied();
        let rank = rank.filter(|&rank| rank > 0).with_context(|| format!("{first} is not a matrix"))?;
        let load = |name: &str, rows: usize, cols: usize| match flipped {
            true => {
                load_dense(&self.tensors, name, &[cols, rows], rows).map(|stored| transposed(stored, cols))
            }
            false => load_dense(&self.tensors, name, &[stack, &[rows, cols]].concat(), cols),
        };
        let (down, up) = (load(&a, rank, *cols)?, load(&b, *rows, rank)?);
        let scale = match &self.trainer {
            Trainer::MlxLm { scale } => *scale,
            Trainer::Peft(config) => {
                let as_trained =
                    first.name.trim_start_matches(files::PEFT_PREFIX).trim_end_matches(leaves[0]);
                config.scale(as_trained.trim_end_matches('.'), rank)?
            }
        };
        Ok(Some(Factors { down, up, scale }))
    }
}
