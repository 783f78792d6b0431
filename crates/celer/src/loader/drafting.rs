//! Finds the source of a model's draft tokens: a head, which joins its graphs, or a smaller model.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use celer_checkpoint::{BindOptions, Checkpoint, HeadCheckpoint, VisionPart};
use celer_core::{DraftHead, Module, OwnHead};
use celer_engine::{DRAFT_ROWS, Drafter};
use celer_hub::Files;

use super::finding::locate;
use super::{Loader, bind};
use crate::{LoadOptions, Speculation, Tokenizer};

/// Families pad one tokenizer with a few more special tokens in their larger models.
const VOCAB_SLACK: usize = 128;
const MIN_DRAFT_CACHE: u64 = 64 << 20;

/// The model's graphs with their weights, and with the draft head that the options ask for.
pub(super) fn bind_with_head(
    checkpoint: &Checkpoint,
    vision: Option<&VisionPart>,
    options: &LoadOptions,
) -> Result<Module> {
    let is_automatic = matches!(options.speculation, None | Some(Speculation::Auto));
    ensure!(
        checkpoint.generates() || is_automatic,
        "the model generates no text, so it has no use for draft tokens"
    );
    let wants_own_head = matches!(options.speculation, Some(Speculation::Auto | Speculation::OwnHead));
    let has_own_head =
        (wants_own_head || !options.synthetic) && checkpoint.has_own_head(options.synthetic)?;
    let without_head =
        || bind(checkpoint, vision, if has_own_head { OwnHead::Unused } else { OwnHead::Absent }, options);
    match &options.speculation {
        Some(Speculation::Auto) if has_own_head => bind(checkpoint, vision, OwnHead::Described, options)
            .or_else(|reason| {
                let module = without_head()?;
                tracing::warn!("running without the checkpoint's draft head: {reason:#}");
                Ok(module)
            }),
        Some(Speculation::OwnHead) if has_own_head => bind(checkpoint, vision, OwnHead::Described, options),
        Some(Speculation::OwnHead) => bail!(
            "this `{}` checkpoint has no draft head that celer can run; leave out `--draft-model mtp`, or use a copy that \
             keeps its multi-token prediction layer",
            checkpoint.model_type()
        ),
        Some(Speculation::DraftModel { model, quantize }) => {
            let module = without_head()?;
            let head_options =
                BindOptions { synthetic: options.synthetic, quantize: *quantize, ..BindOptions::default() };
            let add_head = || match HeadCheckpoint::open(&locate(model, Files::Weights, options)?.path)? {
                Some(head) => head.add_to(module, &head_options),
                None => Ok(module),
            };
            add_head().context(UNUSABLE)
        }
        _ => without_head(),
    }
}

const UNUSABLE: &str = "the draft model can't be used";

impl Loader {
    /// Whether the model's steps may have draft tokens.
    pub fn drafts(&self) -> bool {
        match self.options.speculation {
            None => false,
            Some(Speculation::Auto) => self.has_optional_head(),
            Some(_) => true,
        }
    }

    /// Whether it has a draft head that nobody asked for, and that it can do without.
    pub(super) fn has_optional_head(&self) -> bool {
        matches!(self.options.speculation, Some(Speculation::Auto)) && DraftHead::of(&self.module).is_some()
    }

    /// A draft model is loaded here.
    pub(super) fn drafter(&mut self) -> Result<Option<Drafter>> {
        if let Some(head) = DraftHead::of(&self.module).map(Drafter::head) {
            return Ok(Some(if self.has_optional_head() { head.while_it_pays() } else { head }));
        }
        Ok(match self.options.speculation.clone() {
            Some(Speculation::PromptLookup) => Some(Drafter::prompt_lookup()),
            Some(Speculation::DraftModel { model, quantize }) => {
                let engine = self.draft_loader(&model, quantize).and_then(Self::engine);
                Some(Drafter::model(engine.context(UNUSABLE)?.into()))
            }
            _ => None,
        })
    }

    /// The draft model. It loads first, so its cache is held to a share of the memory.
    fn draft_loader(&mut self, model: &Path, quantize: Option<crate::Quantization>) -> Result<Self> {
        let spare = self.device.free_memory()?.saturating_sub(self.weight_bytes()?);
        let kv_memory = match &mut self.options.kv_memory {
            Some(total) => {
                let share = *total / 4;
                *total -= share;
                share
            }
            None => (spare / 8).max(MIN_DRAFT_CACHE),
        };
        let options = LoadOptions {
            task: Some(crate::Task::Generate),
            context: None,
            kv_memory: Some(kv_memory),
            // A recurrent model takes a slot for each draft token too.
            sequences: DRAFT_ROWS,
            prefix_cache: false,
            image_tokens: Some(0),
            projector: None,
            adapter: None,
            adapters: Vec::new(),
            quantize,
            speculation: None,
            // Draft tokens change no reply.
            deterministic: false,
            ..self.options.clone()
        };
        let draft = Self::open_on(&self.device, model, options)?;
        if !self.options.synthetic {
            let ours = Tokenizer::load(self.checkpoint.path())?;
            let theirs = Tokenizer::load(draft.checkpoint.path())?;
            check_same_tokens(&ours, &theirs)?;
        }
        Ok(Self { longest: self.longest.or(self.options.context), ..draft })
    }
}

fn check_same_tokens(ours: &Tokenizer, theirs: &Tokenizer) -> Result<()> {
    const ADVICE: &str = "choose a smaller model of the same family";
    let our_size = ours.vocab_size();
    let their_size = theirs.vocab_size();
    let is_close = our_size.abs_diff(their_size) <= VOCAB_SLACK;
    ensure!(is_close, "its tokenizer has {their_size} tokens, not {our_size}; {ADVICE}");
    for id in 0..our_size.min(their_size) as u32 {
        // Reserved tokens are renamed from one release to the next.
        let same =
            ours.token_bytes(id) == theirs.token_bytes(id) || ours.is_special(id) && theirs.is_special(id);
        ensure!(same, "its tokenizer differs from the model's at token {id}; {ADVICE}");
    }
    Ok(())
}
