//! A checkpoint's vision tower, and the settings of its image processor.

use anyhow::{Context, Result, ensure};
use celer_core::{Config, Graph, Processor, Tower, TowerArchitecture, VisionConfig};

use crate::checkpoint::Checkpoint;
use crate::files::Place;
use crate::json::{self, Object};
use crate::names::in_tower;

/// Newer checkpoints have the image processor's settings in a section of this file.
const PROCESSOR_FILE: &str = "processor_config.json";
const IMAGE_PROCESSOR_FILE: &str = "preprocessor_config.json";

/// The part of a checkpoint with which its model sees.
pub struct VisionPart {
    family: &'static TowerArchitecture,
    config: VisionConfig,
    pub tower: Tower,
    pub processor: Processor,
}

impl VisionPart {
    /// Adds the tower to a description that has not begun.
    pub(crate) fn describe(&self, g: &mut Graph) -> Result<()> {
        let tile_tokens = *self.processor.tiling.tile_tokens().end();
        self.family.describe(g, &self.config, self.processor.normalization, tile_tokens)
    }
}

impl Checkpoint {
    /// Whether the model comes with a vision tower that can be run. Many copies keep its settings and drop its tensors,
    /// so the files decide, unless the weights are `synthetic`.
    pub fn has_tower(&self, synthetic: bool) -> Result<bool> {
        let Some(family) = self.tower_family() else { return Ok(false) };
        if synthetic {
            return Ok(true);
        }
        let tensors = self.tensors(&self.describe()?)?;
        Ok(tensors.names().any(|name| in_tower(name, family.prefixes).is_some()))
    }

    /// Whether it is a GGUF file without a tower, of a model that an `mmproj` file may have been published for.
    pub fn may_lack_projector(&self) -> bool {
        let is_alone = self.tower_family().is_none() && self.pipeline().is_none();
        is_alone && matches!(&self.place, Place::Gguf(_, source) if source.may_see)
    }

    /// Whether it says how to prepare pictures for its tower.
    pub fn has_processor(&self) -> bool {
        !matches!(processor_settings(&self.place), Ok(None))
    }

    /// Reads the settings of the tower and of the image processor, for which the family's defaults stand in if there are
    /// none. `named_tokens` are the tokenizer's, such as `image_token`, each with its spelling.
    pub fn vision_part<'a>(
        &self,
        named_tokens: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<VisionPart> {
        let family = self.tower_family().context("the model has no vision tower")?;
        let over = |config: Config, defaults: &str| {
            json::parse(defaults.as_bytes()).map(|all| config.with_defaults(all))
        };
        let mut processor = Object::from_iter(named_tokens.map(|(name, token)| (name.into(), token.into())));
        processor.extend(processor_settings(&self.place)?.unwrap_or_default());

        let model = over(Config::new(self.file.clone()), family.model_defaults)?;
        let config = VisionConfig {
            tower: over(model.section("vision_config")?.unwrap_or_default(), family.tower_defaults)?,
            model,
            text: self.config.clone(),
            processor: over(Config::new(processor), family.processor_defaults)?,
        };
        let tower = (family.tower)(&config)?;
        ensure!(tower.token_side() <= Config::MAX_COUNT, config.tower.invalid("patch_size", "smaller"));
        let processor =
            (family.processor)(&config, &tower).context("the image processor's settings can't be used")?;
        Ok(VisionPart { family, config, tower, processor })
    }

    fn tower_family(&self) -> Option<&'static TowerArchitecture> {
        let has_settings = self.file.get("vision_config").is_some_and(|settings| settings.is_object());
        TowerArchitecture::find(self.model_type()).filter(|_| has_settings && self.pipeline().is_none())
    }
}

/// The image processor's settings, with the tokens that the processor around it names.
fn processor_settings(place: &Place) -> Result<Option<Object>> {
    let mut outer = place.read(PROCESSOR_FILE)?.unwrap_or_default();
    let settings = match outer.shift_remove("image_processor") {
        Some(serde_json::Value::Object(settings)) => Some(settings),
        _ => place.read(IMAGE_PROCESSOR_FILE)?,
    };
    outer.retain(|key, _| key.ends_with("_token"));
    Ok(settings.map(|settings| outer.into_iter().chain(settings).collect()))
}
