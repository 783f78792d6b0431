//! A PEFT or mlx-lm adapter's folder: its settings, and its factors for each of a model's weights.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use celer_core::{Config, Origin, Param, Weight};
use serde_json::Value;

use crate::files::{self, Tensors};
use crate::formats::{load_dense, module_of};
use crate::json;
use crate::resolve::numbered;
use crate::transpose::transposed;

/// PEFT settings that turn LoRA into something else.
const VARIANTS: [&str; 9] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];

/// A weight changes by `scale * up · down`.
pub(super) struct Factors {
    pub(super) down: Weight,
    pub(super) up: Weight,
    pub(super) scale: f32,
}

pub(super) struct Adapter {
    tensors: Tensors,
    /// For mlx-lm, the `lora_parameters` section.
    config: Config,
    is_mlx: bool,
}

impl Adapter {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        ensure!(folder.is_dir(), "it must be a folder with an adapter_config.json");
        let config = Config::new(json::read(&folder.join("adapter_config.json"))?);
        let mlx = config.section("lora_parameters")?;
        let is_mlx = mlx.is_some();
        config.only("fine_tune_type", "lora")?;
        if !is_mlx {
            check_peft(&config)?;
        }
        let file = folder.join(if is_mlx { "adapters.safetensors" } else { "adapter_model.safetensors" });
        let pickle = file.with_extension("bin");
        if !file.exists() && pickle.exists() {
            files::refuse_weight_file(&pickle)?;
        }
        let tensors = Tensors::read(folder, &[file])?;
        ensure!(tensors.unused().next().is_some(), "it has no tensors");
        Ok(Self { tensors, config: mlx.unwrap_or(config), is_mlx })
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
            if self.is_mlx { ["lora_a", "lora_b"] } else { ["lora_embedding_A", "lora_embedding_B"] };
        let found = self.pair(module_of(origin.name()), leaves, &[table.cols, table.rows])?;
        Ok(found.map(|found| Factors { down: transposed(found.down, found.up.cols), ..found }))
    }

    /// mlx-lm's change to a table also changes a head that is tied to it. PEFT's does not.
    pub(super) fn for_tied_head(&self, origin: &Origin, table: Param) -> Result<Option<Factors>> {
        let found = self.for_table(origin, table)?.filter(|_| self.is_mlx);
        Ok(found.map(|Factors { down, up, scale }| Factors {
            down: transposed(up.clone(), up.rows),
            up: down,
            scale,
        }))
    }

    pub(super) fn expect_all_used(&self) -> Result<()> {
        // PEFT saves a copy of a table or a head that it adapts. A wrapper's other parts never run.
        let idle = ["base_layer.weight", "vision", "visual", "multi_modal"];
        if let Some(name) = self.tensors.unused().find(|name| !idle.iter().any(|part| name.contains(part))) {
            bail!(
                "its tensor `{name}` is no LoRA factor of this model's weights; check the base model, or merge \
                 the adapter into it first"
            );
        }
        Ok(())
    }

    fn stored(&self, module: &str, shape: &[usize]) -> Result<Option<Factors>> {
        self.pair(
            module,
            if self.is_mlx { ["lora_a", "lora_b"] } else { ["lora_A.weight", "lora_B.weight"] },
            shape,
        )
    }

    /// A module's two tensors, for a matrix or a stack of the given shape.
    fn pair(&self, module: &str, leaves: [&str; 2], shape: &[usize]) -> Result<Option<Factors>> {
        let [a, b] = leaves.map(|leaf| format!("{module}.{leaf}"));
        let (Some(first), [stack @ .., rows, cols]) = (self.tensors.peek(&a), shape) else { return Ok(None) };
        // mlx-lm stores a single matrix's factors the other way round.
        let flipped = self.is_mlx && stack.is_empty();
        let rank = first.shape.iter().rev().nth(usize::from(!flipped)).copied();
        let rank = rank.filter(|&rank| rank > 0).with_context(|| format!("{first} is not a matrix"))?;
        let load = |name: &str, rows: usize, cols: usize| match flipped {
            true => {
                load_dense(&self.tensors, name, &[cols, rows], rows).map(|stored| transposed(stored, cols))
            }
            false => load_dense(&self.tensors, name, &[stack, &[rows, cols]].concat(), cols),
        };
        Ok(Some(Factors {
            down: load(&a, rank, *cols)?,
            up: load(&b, *rows, rank)?,
            scale: self.scale(module, rank)?,
        }))
    }

    fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        let finite = |config: &Config, key: &str| {
            let value: f32 = config.get(key)?;
            value.is_finite().then_some(value).ok_or_else(|| config.invalid(key, "finite"))
        };
        if self.is_mlx {
            return finite(&self.config, "scale");
        }
        let rank_agrees =
            self.config.section("rank_pattern")?.is_some() || self.config.get::<usize>("r")? == rank;
        ensure!(
            rank_agrees,
            self.config.invalid("r", format_args!("{rank}, the rank of the factors for `{module}`"))
        );
        let patterns = self.config.section("alpha_pattern")?.unwrap_or_default();
        let alpha = match patterns.keys().find(|pattern| covers(pattern, module)) {
            Some(pattern) => finite(&patterns, pattern)?,
            None => finite(&self.config, "lora_alpha")?,
        };
        Ok(alpha / if self.config.flag("use_rslora")? { (rank as f32).sqrt() } else { rank as f32 })
    }
}

fn check_peft(config: &Config) -> Result<()> {
    config.only("peft_type", "LORA")?;
    for key in VARIANTS {
        let off = |value: Value| value == false || value.as_array().is_some_and(Vec::is_empty);
        ensure!(
            config.optional(key)?.is_none_or(off),
            config.invalid(key, "off; merge such an adapter first")
        );
    }
    // The other ways to start training also change the base weights.
    let start = config.optional::<Value>("init_lora_weights")?;
    let plain = start
        .as_ref()
        .and_then(Value::as_str)
        .is_none_or(|name| ["gaussian", "eva", "orthogonal"].contains(&name));
    ensure!(plain, config.invalid("init_lora_weights", "true; have PEFT convert the adapter to plain LoRA"));
    let patterns = config.section("alpha_pattern")?.unwrap_or_default();
    let is_regex =
        |pattern: &str| pattern.replace("\\.", ".").contains(['*', '+', '?', '[', '(', '|', '{', '\\']);
    ensure!(!patterns.keys().any(is_regex), config.invalid("alpha_pattern", "keyed by plain module names"));
    Ok(())
}

/// Whether a key of `alpha_pattern` is a module's name, or its last parts.
fn covers(pattern: &str, module: &str) -> bool {
    let name = files::canonical(&pattern.trim_start_matches('^').trim_end_matches('$').replace("\\.", "."));
    module
        .strip_suffix(&name)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.') && !pattern.starts_with('^'))
}
