//! `modules.json`, which lists the steps of a pipeline, and the settings in each step's folder.

use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use celer_core::{Config, Pooling};
use serde::Deserialize;

use super::text::{TextSettings, TransformerFile};
use super::{Answer, Head, Pipeline, Pooled, Task};
use crate::checkpoint::CONFIG;
use crate::files::Place;

pub(crate) const MODULES_FILE: &str = "modules.json";
/// Where a step that has weights keeps them, in its own folder.
pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";

/// Each pooling with its name and its older switch, in the order in which the switches' results are joined.
const POOLINGS: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::MeanSqrtLength, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

/// A step that follows the pooling.
#[derive(Clone, Debug)]
pub(super) enum Step {
    Dense(Dense),
    LayerNorm { folder: String },
    Normalize,
}

#[derive(Clone, Debug)]
pub(super) struct Dense {
    pub(super) folder: String,
    pub(super) width: usize,
    pub(super) bias: bool,
    pub(super) activation: DenseActivation,
    /// The input is added to the result, through a projection of its own if their widths differ.
    pub(super) residual: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum DenseActivation {
    Identity,
    Tanh,
    Gelu,
    Relu,
    Silu,
}

#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct ModuleList(Vec<Entry>);

#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    path: String,
    /// A Python class. Its package has changed between releases, and its own name has not.
    r#type: String,
}

impl Entry {
    fn kind(&self) -> &str {
        self.r#type.rsplit('.').next().unwrap_or_default()
    }

    /// Gives `read` the step's `config.json`.
    fn settings<T>(&self, place: &Place, read: impl FnOnce(&Config) -> Result<T>) -> Result<T> {
        let name = Path::new(&self.path).join(CONFIG).display().to_string();
        let missing = || {
            format!("{} is missing; copy that folder from the original model", place.path_of(&name).display())
        };
        read(&Config::new(place.read(&name)?.with_context(missing)?)).with_context(|| place.within(&name))
    }
}

impl ModuleList {
    pub(super) fn read(place: &Place) -> Result<Option<Self>> {
        let Some(list) = place.read_as::<Self>(MODULES_FILE)? else { return Ok(None) };
        let path = place.path_of(MODULES_FILE);
        for Entry { path: inner, .. } in &list.0 {
            let mut parts = Path::new(inner).components().filter(|part| *part != Component::CurDir);
            let is_child = matches!((parts.next(), parts.next()), (None | Some(Component::Normal(_)), None));
            ensure!(is_child, "{} names `{inner}`, which is not a folder beside it", path.display());
        }
        Ok(Some(list))
    }

    pub(super) fn into_pipeline(self, place: &Place, config: &Config) -> Result<Pipeline> {
        let [first, steps @ ..] = &self.0[..] else { bail!("{MODULES_FILE} lists no module") };
        ensure!(first.kind() == "Transformer", unsupported(first));
        let transformer = TransformerFile::read(place)?;
        let head = match (transformer.task()?.as_str(), steps) {
            ("sequence-classification", []) => Head::classifier(config)?,
            ("text-generation", [step]) if step.kind() == "LogitScore" => {
                Head::Answer(step.settings(place, answer)?)
            }
            ("feature-extraction", [pooling, later @ ..]) if pooling.kind() == "Pooling" => {
                let steps =
                    later.iter().filter_map(|entry| step(entry, place).transpose()).collect::<Result<_>>()?;
                Head::Pooled(Pooled { steps, ..pooling.settings(place, pooled)? })
            }
            (_, [step, ..]) => bail!(unsupported(step)),
            (task, []) => bail!(
                "{MODULES_FILE} lists nothing that turns the result of `{task}` into a vector or a score"
            ),
        };
        let text = TextSettings::read(place, &transformer)?;
        let is_reranker = text.is_cross_encoder || !matches!(head, Head::Pooled(_));
        Ok(Pipeline {
            task: if is_reranker { Task::Rerank } else { Task::Embed },
            text,
            head,
            folders: steps.iter().map(|step| step.path.clone()).filter(|path| !path.is_empty()).collect(),
            config_overrides: transformer.config_overrides()?,
        })
    }
}

fn unsupported(entry: &Entry) -> String {
    format!(
        "{MODULES_FILE} has `{}` where it is not supported; a Transformer must come first, and then a LogitScore, or a \
         Pooling with any of Dense, LayerNorm and Normalize",
        entry.r#type
    )
}

fn answer(settings: &Config) -> Result<Answer> {
    Ok(Answer::Ids { yes: settings.get("true_token_id")?, no: settings.optional("false_token_id")? })
}

fn pooled(settings: &Config) -> Result<Pooled> {
    let mut poolings = Vec::new();
    if settings.states("pooling_mode") {
        let one = settings.get::<String>("pooling_mode").map(|name| vec![name]);
        for name in one.or_else(|_| settings.get("pooling_mode"))? {
            let found = POOLINGS.iter().find(|(_, known, _)| *known == name);
            let known = || format!("one of {}", POOLINGS.map(|(_, name, _)| name).join(", "));
            poolings.push(found.ok_or_else(|| settings.invalid("pooling_mode", known()))?.0);
        }
    } else {
        for (pooling, _, switch) in POOLINGS {
            poolings.extend(settings.flag(switch)?.then_some(pooling));
        }
    }
    if poolings.is_empty() {
        poolings.push(Pooling::Mean);
    }
    Ok(Pooled {
        poolings,
        includes_prompt: settings.optional("include_prompt")?.unwrap_or(true),
        steps: Vec::new(),
    })
}

/// There is none for a step that acts only in training.
fn step(entry: &Entry, place: &Place) -> Result<Option<Step>> {
    Ok(match entry.kind() {
        "Dense" => Some(Step::Dense(entry.settings(place, |settings| dense(settings, entry.path.clone()))?)),
        "LayerNorm" => Some(Step::LayerNorm { folder: entry.path.clone() }),
        "Normalize" => Some(Step::Normalize),
        "Dropout" => None,
        _ => bail!(unsupported(entry)),
    })
}

fn dense(settings: &Config, folder: String) -> Result<Dense> {
    settings.only("module_input_name", "sentence_embedding")?;
    let class = settings.optional::<String>("activation_function")?;
    let activation = match class.as_deref().and_then(|class| class.rsplit('.').next()) {
        None | Some("Tanh") => DenseActivation::Tanh,
        Some("Identity") => DenseActivation::Identity,
        Some("GELU") => DenseActivation::Gelu,
        Some("ReLU") => DenseActivation::Relu,
        Some("SiLU") => DenseActivation::Silu,
        Some(_) => {
            return Err(settings.invalid("activation_function", "torch's Identity, Tanh, GELU, ReLU or SiLU"));
        }
    };
    Ok(Dense {
        folder,
        width: settings.width("out_features")?,
        bias: settings.optional("bias")?.unwrap_or(true),
        activation,
        residual: settings.flag("use_residual")?,
    })
}
