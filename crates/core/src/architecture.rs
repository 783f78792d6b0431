//! The registry of model families.

use anyhow::{Result, bail};

use crate::{Alias, Config, Graph, Module, OwnHead, Value, Weights};

/// Describes a model in `Graph`, and gives the [result](Graph::finish) of its main graph: usually its logits.
type Build = fn(&mut Graph, &Config, Weights) -> Result<Value>;

/// Gives the module that holds a model's own draft head, unless its config rules one out.
type LocateHead = fn(&Config) -> Result<Option<Weights>>;

/// A model family. Register one with `inventory::submit!`.
#[non_exhaustive]
pub struct Architecture {
    /// The values of `model_type` that it serves.
    pub model_types: &'static [&'static str],
    pub build: Build,
    /// A JSON object with the values of keys that a config may leave out.
    pub defaults: &'static str,
    pub aliases: &'static [Alias],
    /// Tokens that end a reply, although some checkpoints don't list them.
    pub turn_enders: &'static [&'static str],
    pub own_head: LocateHead,
    /// Whether a model with this config reads in both directions, so that it can't generate text.
    pub is_encoder: fn(&Config) -> bool,
}

inventory::collect!(Architecture);

impl Architecture {
    pub const fn new(model_types: &'static [&'static str], build: Build) -> Self {
        Self {
            model_types,
            build,
            defaults: "{}",
            aliases: &[],
            turn_enders: &[],
            own_head: |_| Ok(None),
            is_encoder: |_| false,
        }
    }

    pub const fn with_defaults(self, defaults: &'static str) -> Self {
        Self { defaults, ..self }
    }

    pub const fn with_aliases(self, aliases: &'static [Alias]) -> Self {
        Self { aliases, ..self }
    }

    pub const fn with_turn_enders(self, turn_enders: &'static [&'static str]) -> Self {
        Self { turn_enders, ..self }
    }

    /// For a family whose `build` heeds [`Graph::own_head`].
    pub const fn with_own_head(self, own_head: LocateHead) -> Self {
        Self { own_head, ..self }
    }

    /// For a family whose `build` heeds [`Graph::readout`], and can't give logits for such configs.
    pub const fn encoder_if(self, is_encoder: fn(&Config) -> bool) -> Self {
        Self { is_encoder, ..self }
    }

    /// For a family that has only encoders.
    pub const fn encoder(self) -> Self {
        self.encoder_if(|_| true)
    }

    /// Describes the model of this config, with its weights declared and not yet bound.
    pub fn describe(&self, config: &Config) -> Result<Module> {
        self.describe_with(config, OwnHead::Absent)
    }

    pub fn describe_with(&self, config: &Config, own_head: OwnHead) -> Result<Module> {
        let mut graph = Graph::default();
        graph.own_head = own_head;
        self.describe_in(graph, config)
    }

    /// Describes the model in a graph that may have a vision tower already.
    pub fn describe_in(&self, mut graph: Graph, config: &Config) -> Result<Module> {
        let result = (self.build)(&mut graph, config, Weights::default())?;
        graph.finish(result)
    }

    /// Every `model_type` that is linked, sorted.
    pub fn model_types() -> Vec<&'static str> {
        let mut all: Vec<_> =
            inventory::iter::<Self>().flat_map(|family| family.model_types).copied().collect();
        all.sort_unstable();
        all
    }

    pub fn find(model_type: &str) -> Result<&'static Self> {
        let mut found = inventory::iter::<Self>().filter(|family| family.model_types.contains(&model_type));
        match (found.next(), found.next()) {
            (Some(family), None) => Ok(family),
            (Some(_), Some(_)) => bail!("two linked crates both register the model type `{model_type}`"),
            (None, _) => {
                let supported = Self::model_types();
                let similarity = |other: &&str| strsim::jaro_winkler(model_type, other);
                let nearest = supported.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
                bail!(
                    "the model type `{model_type}` is not supported; the nearest that is supported is `{}`, and the \
                     whole list is: {}",
                    nearest.unwrap_or(&""),
                    supported.join(", ")
                )
            }
        }
    }
}
