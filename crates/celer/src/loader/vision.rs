//! Decides whether a model is loaded with its vision tower, and how many tokens a picture may then take.

use anyhow::{Result, anyhow, ensure};
use celer_checkpoint::{Checkpoint, VisionPart};
use celer_core::{Abilities, Module, Vision};
use celer_image::ImageReader;
use celer_tokenizer::TokenizerConfig;

use super::{Loader, bind_module};
use crate::pictures::Sight;
use crate::{LoadOptions, Tokenizer};

/// The tower's activations and the feature store may take this share of the memory that the weights leave.
const MEMORY_DIVISOR: u64 = 4;
/// A picture may take all of the context but this share, which is left for the question and the answer.
const TEXT_DIVISOR: usize = 8;
/// A tower is not worth its memory if that leaves room only for smaller pictures than this.
const FEWEST_USEFUL_TOKENS: usize = 256;
/// With tiles of one row, a patch's column still fits in 16 bits.
const MAX_TILE_PATCHES: usize = 1 << 16;
/// The feature store holds at least this many tokens, so that several requests' tiles can be there at once.
const USUAL_FEATURE_ROWS: usize = 4096;

/// The part with which a model sees, or else why it reads only text.
pub(super) type Seeing = Result<VisionPart, String>;

/// A random tower has nothing to show, so it must be asked for.
pub(super) fn is_wanted(options: &LoadOptions) -> bool {
    options.image_tokens.map_or(!options.synthetic, |tokens| tokens > 0)
}

/// The model's graphs with their weights. A tower that can't be used does not keep its text model from running.
pub(super) fn bind_with_tower(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<(Module, Seeing)> {
    let as_text = |reason: String| Ok((bind_module(checkpoint, None, options)?, Err(reason)));
    if checkpoint.may_lack_projector() && is_wanted(options) {
        return as_text(
            "this GGUF model reads only text without its vision tower; give that as --mmproj FILE".into(),
        );
    }
    if !checkpoint.has_tower(true)? {
        return as_text(crate::prompter::READS_ONLY_TEXT.into());
    }
    if !is_wanted(options) {
        return as_text("the model was loaded without its vision tower".into());
    }
    if !checkpoint.has_tower(options.synthetic)? {
        return as_text("this copy of the model has no vision tower, and reads only text".into());
    }
    let with_tower = || {
        let part = read_part(checkpoint, options)?;
        anyhow::Ok((bind_module(checkpoint, Some(&part), options)?, Ok(part)))
    };
    with_tower().or_else(|reason| {
        // The reason may name the server's files, so clients are not told it.
        let loaded = as_text("the model reads only text, as its vision tower could not be loaded".into())?;
        tracing::warn!("the model will read only text: {reason:#}");
        Ok(loaded)
    })
}

fn read_part(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<VisionPart> {
    let folder = checkpoint.path();
    ensure!(
        options.synthetic || checkpoint.has_processor(),
        "{} has no preprocessor_config.json, which says how to prepare pictures",
        folder.display()
    );
    checkpoint.vision_part(TokenizerConfig::load(folder)?.named_tokens())
}

impl Loader {
    /// Sizes the tiles for the device, or does without the tower if there is no room for it.
    pub(super) fn fit_tower(&mut self) -> Result<()> {
        let (Ok(part), Some(vision)) = (&self.seeing, &self.module.vision) else { return Ok(()) };
        let (fewest, most) = part.processor.tiling.tile_tokens().into_inner();
        let in_context = self.context() - self.context() / TEXT_DIVISOR;
        let wanted = self.options.image_tokens.unwrap_or(most).min(in_context).clamp(fewest, most);

        let abilities = self.device.abilities();
        let spare = self.device.free_memory()?.saturating_sub(self.weight_bytes()?);
        let in_memory = (spare / MEMORY_DIVISOR / bytes_per_token(&self.module, vision, abilities)) as usize;
        let possible = in_memory.min(abilities.max_patches.min(MAX_TILE_PATCHES) / vision.tower.group());
        if possible < wanted.min(FEWEST_USEFUL_TOKENS).max(fewest) {
            tracing::warn!("the model will read only text, as there is no room for its vision tower");
            self.seeing = Err("the model reads only text, as there is no room for its vision tower".into());
            self.module = bind_module(&self.checkpoint, None, &self.options)?;
            return Ok(());
        }
        if possible < wanted {
            tracing::info!(
                "a picture is shrunk to {possible} tokens at most, which is all that the device has room for"
            );
        }
        let tile_tokens = wanted.min(possible);
        let feature_rows = tile_tokens.max(USUAL_FEATURE_ROWS.min(in_memory));
        self.module.vision = Some(Vision { tile_tokens, feature_rows, ..vision.clone() });
        Ok(())
    }

    /// The model's image processor, or else why it has none.
    pub fn image_reader(&self) -> Result<ImageReader> {
        let part = self.seeing.as_ref().map_err(|reason| anyhow!("{reason}"))?;
        let tile_tokens = self.module.vision.as_ref().map_or(0, |vision| vision.tile_tokens);
        Ok(ImageReader::new(part.processor.clone(), part.tower.clone(), tile_tokens))
    }

    pub(super) fn sight(&self, tokenizer: &Tokenizer) -> Result<Sight, String> {
        let reader = self.image_reader().map_err(|reason| reason.to_string())?;
        let (spelling, id) = (&reader.markup().placeholder, reader.tower().placeholder);
        if tokenizer.token_id(spelling) != Some(id) {
            let reason =
                format!("its tokenizer's `{spelling}` is not token {id}, which its config has for pictures");
            tracing::warn!("the model will read only text, as {reason}");
            return Err(format!("the model reads only text, as {reason}"));
        }
        Ok(Sight { reader, context: self.context() })
    }
}

/// About the memory that each token of a tile takes: in the tower, where three of its widest values may be alive at
/// once, and in the feature store.
fn bytes_per_token(module: &Module, vision: &Vision, abilities: &Abilities) -> u64 {
    const LIVE_VALUES: usize = 3;
    let nodes = module.tower().into_iter().flat_map(|graph| &graph.nodes);
    let shapes = nodes.flat_map(|node| &node.outputs).map(|&value| module.shape(value));
    let widest =
        shapes.map(|shape| shape.width * vision.tower.group() / shape.rows.group().unwrap_or(1)).max();
    let in_tower = LIVE_VALUES * widest.unwrap_or(0) * abilities.activation.bytes();
    (in_tower + vision.levels.iter().sum::<usize>() * size_of::<f32>()) as u64
}
