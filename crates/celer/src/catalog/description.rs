//! What can be told of a model without loading it.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use celer_checkpoint::{Checkpoint, Outline, Pipeline, is_gguf};

use crate::{ChatRequest, LoadOptions, Model, Prompter, SamplingOptions, Task, open_checkpoint};

/// What a model's config shows. Of a model that came loaded, only the tasks, `sees` and the context are known.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Description {
    pub tasks: Vec<Task>,
    /// Whether it has a vision tower. Loading may yet find no room for that.
    pub sees: bool,
    /// The most tokens in a sequence, if memory allows.
    pub context: usize,
    pub model_type: String,
    pub parameters: u64,
    pub weight_bytes: u64,
    /// The format that most of its weights have.
    pub weight_format: String,
    pub layers: Option<usize>,
    pub hidden_size: Option<usize>,
    pub is_gguf: bool,
    pub modified: Option<SystemTime>,
    /// The folder or the file that this describes.
    pub(super) path: PathBuf,
}

impl Description {
    pub(super) fn of(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        let summary = checkpoint.summary(options.quantize)?;
        let Outline { weight_format, layers, hidden_size } = checkpoint.outline(options.quantize)?;
        let path = checkpoint.path();
        Ok(Self {
            tasks: Pipeline::tasks(checkpoint.pipeline()),
            sees: options.image_tokens != Some(0) && checkpoint.has_tower(options.synthetic)?,
            context: options.context.unwrap_or(summary.context),
            model_type: summary.model_type,
            parameters: summary.parameters,
            weight_bytes: summary.weight_bytes,
            weight_format,
            layers,
            hidden_size,
            is_gguf: is_gguf(path),
            modified: path.metadata()?.modified().ok(),
            path: path.into(),
        })
    }

    pub(super) fn of_running(model: &Model) -> Self {
        let prompter = model.prompter();
        let sees = prompter.image_reader().is_some();
        Self { tasks: prompter.tasks(), sees, context: model.context(), ..Self::default() }
    }
}

/// What a model's tokenizer, chat template and generation config show.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatDetails {
    /// The chat template's source.
    pub template: Option<String>,
    /// Whether it can reason before it answers.
    pub reasons: bool,
    /// Whether it can [fill in the middle](Prompter::infill) of a text.
    pub infills: bool,
    pub sampling: SamplingOptions,
}

impl ChatDetails {
    pub(super) fn read(model: &Path, options: &LoadOptions) -> Result<Self> {
        let checkpoint = open_checkpoint(model, options)?;
        if !checkpoint.generates() {
            return Ok(Self::default());
        }
        // No vector is read here, so their width does not matter.
        Ok(Self::of(&Prompter::load(&checkpoint, options, 1)?))
    }

    pub(super) fn of(prompter: &Prompter) -> Self {
        let template = prompter.template.as_ref().and_then(|template| template.source(false).ok());
        Self {
            template: template.map(str::to_owned),
            reasons: reasons(prompter).unwrap_or(false),
            infills: prompter.can_infill(),
            sampling: prompter.sampling.clone(),
        }
    }
}

/// Any reply is read for reasoning, but only the template of a model that was trained to reason spells its marks.
fn reasons(prompter: &Prompter) -> Option<bool> {
    let mut greeting = ChatRequest::user("Hi");
    greeting.chat_template_kwargs.insert("enable_thinking".into(), true.into());
    let marks = prompter.chat_adapter().ok()?.prepare(greeting, &Default::default()).ok()?.reasoning?;
    Some(marks.is_open || prompter.template.as_ref()?.sources().contains(marks.open.trim()))
}
