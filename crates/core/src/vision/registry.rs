//! The registry of vision towers.

use anyhow::{Context, Result, ensure};

use super::{Processor, Tower, Vision};
use crate::ops::Normalization;
use crate::{Config, Graph, Value};

/// Describes a tower in `Graph`, from its normalised patches to a value for each level of the feature store.
type Build = fn(&mut Graph, &VisionConfig, &Tower, Value) -> Result<Vec<Value>>;

/// A family's vision tower, with what joins it to the text model. Register one with `inventory::submit!`.
pub struct TowerArchitecture {
    /// The values of `model_type` that it serves, at the top of a config.
    pub model_types: &'static [&'static str],
    /// A JSON object with the values of keys that the top of a config may leave out.
    pub model_defaults: &'static str,
    /// The same for its `vision_config`.
    pub tower_defaults: &'static str,
    /// The same for its processor's settings.
    pub processor_defaults: &'static str,
    /// The modules that may hold its tensors, apart from a leading `model.`, each with the one that is declared. The
    /// first pair that fits a name applies. The declared names are mlx-vlm's, which `quantize` writes.
    pub prefixes: &'static [(&'static str, &'static str)],
    pub tower: fn(&VisionConfig) -> Result<Tower>,
    pub processor: fn(&VisionConfig, &Tower) -> Result<Processor>,
    pub build: Build,
}

inventory::collect!(TowerArchitecture);

/// The parts of a config, each over its defaults.
#[derive(Clone, Debug)]
pub struct VisionConfig {
    /// The whole of it.
    pub model: Config,
    pub tower: Config,
    pub text: Config,
    /// The image processor's settings, with the names that the processor and the tokenizer have for tokens.
    pub processor: Config,
}

impl VisionConfig {
    /// The id of the [placeholder](Tower::placeholder), which configs have under either of two keys.
    pub fn placeholder(&self) -> Result<u32> {
        let older = "image_token_index";
        self.model.get(if self.model.states(older) { older } else { "image_token_id" })
    }
}

impl TowerArchitecture {
    pub fn find(model_type: &str) -> Option<&'static Self> {
        inventory::iter::<Self>().find(|family| family.model_types.contains(&model_type))
    }

    /// Adds the tower to a description that has not begun, for tiles of up to `tile_tokens`.
    pub fn describe(
        &self,
        g: &mut Graph,
        config: &VisionConfig,
        normalization: Normalization,
        tile_tokens: usize,
    ) -> Result<()> {
        let tower = (self.tower)(config)?;
        let levels =
            g.add_tower(&tower, normalization, |g, patches| (self.build)(g, config, &tower, patches))?;
        let depth = config.text.count("num_hidden_layers")?;
        let added_levels = levels.len().checked_sub(1).context("the vision tower gives no features")?;
        ensure!(added_levels <= depth, "the vision tower has features for more than {depth} layers");
        g.set_vision(Vision {
            tower,
            levels,
            tile_tokens,
            feature_rows: tile_tokens,
            prefixes: self.prefixes,
        });
        Ok(())
    }
}
