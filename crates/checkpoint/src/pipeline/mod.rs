//! How a model's hidden states become an embedding or a relevance score, as
//! [sentence-transformers](https://sbert.net) would have it.

mod describe;
mod modules;
mod text;

use std::fmt;

use anyhow::{Result, bail, ensure};
use celer_core::{Architecture, Config, Pooling};

pub(crate) use self::modules::{MODULES_FILE, WEIGHTS_FILE};
use self::modules::{ModuleList, Step};
pub(crate) use self::text::SETTINGS_FILE;
pub use self::text::{Templating, TextSettings};
use crate::files::Place;
use crate::json::Object;

/// What a model is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// Continuing a prompt, or giving the log-probabilities of its tokens.
    Generate,
    /// Turning a text into a vector.
    Embed,
    /// Scoring how well a document answers a query.
    Rerank,
}

/// What a model can do, in words.
impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Generate => "generate text",
            Self::Embed => "embed text",
            Self::Rerank => "rerank documents",
        })
    }
}

/// All that surrounds the transformer of a model that embeds or reranks.
#[derive(Clone, Debug)]
pub struct Pipeline {
    pub task: Task,
    pub text: TextSettings,
    head: Head,
    /// The subfolders that hold its modules' files.
    pub(crate) folders: Vec<String>,
    /// Keys that take the place of the config's.
    pub(crate) config_overrides: Object,
}

#[derive(Clone, Debug)]
enum Head {
    Pooled(Pooled),
    /// The family's own head for classifying a sequence, with one label.
    Classifier,
    /// The model's logits after the last token.
    Answer(Answer),
}

#[derive(Clone, Debug)]
struct Pooled {
    /// Their results stand side by side.
    poolings: Vec<Pooling>,
    includes_prompt: bool,
    steps: Vec<Step>,
}

/// The tokens with which a language model says whether a document is relevant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The score is the logit of the first, less that of the second if there is one.
    Ids { yes: u32, no: Option<u32> },
    /// The same for the tokens that are spelled `yes` and `no`.
    Words,
}

impl Pipeline {
    /// Reads a model's files for the `task` that was asked for, or else for the one that they show. A model that only
    /// generates has no pipeline.
    pub(crate) fn read(
        place: &Place,
        config: &Config,
        family: &Architecture,
        task: Option<Task>,
    ) -> Result<Option<Self>> {
        let is_encoder = (family.is_encoder)(config);
        if task == Some(Task::Generate) {
            ensure!(
                !is_encoder,
                "the model is an encoder, which can embed or rerank but can't generate text"
            );
            return Ok(None);
        }
        let own = match ModuleList::read(place)? {
            Some(list) => Some(list.into_pipeline(place, config)?),
            None => None,
        };
        let Some(task) = task.or(own.as_ref().map(|own| own.task)).or(usual_task(place, config, is_encoder))
        else {
            return Ok(None);
        };
        match own {
            Some(own) if own.task != task => {
                bail!("the model's {MODULES_FILE} says that it can {}, not {task}", own.task)
            }
            Some(own) => Ok(Some(own)),
            None => Self::without_modules(place, config, task, is_encoder).map(Some),
        }
    }

    /// What sentence-transformers makes of a plain transformers checkpoint.
    fn without_modules(place: &Place, config: &Config, task: Task, is_encoder: bool) -> Result<Self> {
        let is_language_model =
            !is_encoder && (class(config).is_empty() || class(config).ends_with("ForCausalLM"));
        let head = match task {
            Task::Rerank if is_classifier(config) => Head::classifier(config)?,
            Task::Rerank if is_language_model => Head::Answer(Answer::Words),
            Task::Rerank => {
                bail!("the model has no classifier, so it can embed text but can't rerank documents")
            }
            _ => {
                let pooling = if is_language_model { Pooling::Last } else { Pooling::Mean };
                Head::Pooled(Pooled { poolings: vec![pooling], includes_prompt: true, steps: Vec::new() })
            }
        };
        let text = TextSettings::without_modules(place)?;
        Ok(Self { task, text, head, folders: Vec::new(), config_overrides: Object::new() })
    }

    /// For a reranker that is a language model.
    pub fn answer(&self) -> Option<Answer> {
        if let Head::Answer(answer) = self.head { Some(answer) } else { None }
    }

    /// What a model can do. One that has no pipeline generates.
    pub fn tasks(pipeline: Option<&Self>) -> Vec<Task> {
        let generates = pipeline.is_none_or(Self::generates).then_some(Task::Generate);
        pipeline.map(|pipeline| pipeline.task).into_iter().chain(generates).collect()
    }

    /// Such a reranker keeps its logits, so it can generate too.
    pub fn generates(&self) -> bool {
        self.answer().is_some()
    }

    /// Whether its last step scales a vector to length one. The graph leaves that step to the host.
    pub fn normalizes(&self) -> bool {
        matches!(&self.head, Head::Pooled(pooled) if matches!(pooled.steps.last(), Some(Step::Normalize)))
    }

    /// Whether the tokens of a named prompt count in the pooled vector.
    pub fn pools_prompt(&self) -> bool {
        !matches!(self.head, Head::Pooled(Pooled { includes_prompt: false, .. }))
    }
}

impl Head {
    fn classifier(config: &Config) -> Result<Self> {
        /// What transformers takes if the config says nothing.
        const USUAL_LABELS: usize = 2;
        let named = config.optional::<Object>("id2label")?.map(|labels| labels.len());
        let labels = named.or(config.optional("num_labels")?).unwrap_or(USUAL_LABELS);
        ensure!(
            labels == 1,
            "the model is a classifier with {labels} labels, but a reranker must have just one"
        );
        Ok(Self::Classifier)
    }
}

/// The task of a model that has no list of modules, unless that is to generate.
fn usual_task(place: &Place, config: &Config, is_encoder: bool) -> Option<Task> {
    // Nothing but its name tells Qwen3-Reranker's first release from a chat model.
    let names = place.path().iter().rev().take(3).map(|name| name.to_string_lossy().to_lowercase());
    if is_classifier(config) || names.into_iter().any(|name| name.contains("qwen3-reranker")) {
        Some(Task::Rerank)
    } else {
        is_encoder.then_some(Task::Embed)
    }
}

fn is_classifier(config: &Config) -> bool {
    class(config).ends_with("ForSequenceClassification")
}

/// The class of transformers that saved the model, or nothing if the config does not say.
fn class(config: &Config) -> String {
    config.get::<Vec<String>>("architectures").unwrap_or_default().into_iter().next().unwrap_or_default()
}
