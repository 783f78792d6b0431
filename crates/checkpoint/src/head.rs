//! The checkpoint of a draft head that is published apart from its model.

use std::path::Path;

use anyhow::{Context, Result};
use celer_core::{Config, HeadArchitecture, Module, Target, Weights};

use crate::bind::{BindOptions, WeightSource};
use crate::checkpoint::{check_size, locate};
use crate::files::Place;
use crate::json::{self, Object};

pub struct HeadCheckpoint {
    place: Place,
    config: Config,
    kind: &'static HeadArchitecture,
}

impl HeadCheckpoint {
    /// Reads the config of the folder at `path`, or the config file there. Returns `None` if it is not a draft head's.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        if celer_gguf::is_gguf(path) {
            return Ok(None);
        }
        let (folder, config_path) = locate(path)?;
        let file = json::read(&config_path)?;
        let outer = Config::new(file.clone());
        let Some(kind) = HeadArchitecture::find(&outer) else { return Ok(None) };

        let section =
            outer.optional(kind.section).with_context(|| format!("in {}", config_path.display()))?;
        let mut keys: Object = section.unwrap_or_default();
        keys.extend(file.into_iter().filter(|(_, value)| !value.is_null()));
        let defaults = json::parse(kind.defaults.as_bytes())?;
        Ok(Some(Self {
            place: Place::Folder(folder),
            config: Config::new(keys).with_defaults(defaults).with_aliases(kind.aliases),
            kind,
        }))
    }

    /// Adds the head, with its weights, to a model whose own are bound.
    pub fn add_to(&self, model: Module, options: &BindOptions) -> Result<Module> {
        let Self { place, config, kind } = self;
        let stored = (!options.synthetic).then(|| place.tensors(&Module::default(), &[])).transpose()?;
        let head_has = |module: &Weights| stored.as_ref().is_some_and(|tensors| tensors.has_any_in(module));
        let target = Target::new(&model, &head_has)?;
        let source = WeightSource { place, subfolders: Vec::new(), config, model_type: kind.name };
        model
            .with_part(
                |g| (kind.build)(g, config, Weights::default(), &target),
                |module| check_size(module).and_then(|()| source.bind(module, options)),
            )
            .with_context(|| format!("can't add the {} in {}", kind.name, place.path().display()))
    }
}
