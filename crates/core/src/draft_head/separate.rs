//! The registry of draft heads that are published apart from their models.

use anyhow::{Context, Result};

use super::Taps;
use crate::ops::{self, Embed, RmsNorm};
use crate::{Alias, Config, Graph, Module, Weights};

/// A kind of draft head that has a checkpoint of its own. Register one with `inventory::submit!`.
pub struct HeadArchitecture {
    /// What messages call it.
    pub name: &'static str,
    /// Whether a config is that of such a head.
    pub recognizes: fn(&Config) -> bool,
    /// The section of the config that describes its layers, if there is one. `build` sees it with the other keys.
    pub section: &'static str,
    /// As in [`Architecture`](crate::Architecture).
    pub defaults: &'static str,
    pub aliases: &'static [Alias],
    /// [Adds the head](Graph::add_draft_head) to the model's graph.
    pub build: fn(&mut Graph, &Config, Weights, &Target) -> Result<()>,
}

inventory::collect!(HeadArchitecture);

impl HeadArchitecture {
    pub fn find(config: &Config) -> Option<&'static Self> {
        inventory::iter::<Self>().find(|kind| (kind.recognizes)(config))
    }
}

/// The model that a head is being added to, whose weights are bound.
pub struct Target<'a> {
    pub taps: Taps,
    pub embedding: Embed,
    /// The norm of its [final state](Taps::final_state).
    pub final_norm: Option<RmsNorm>,
    pub vocab: usize,
    /// Whether the head's checkpoint has any tensor in a module.
    pub head_has: &'a dyn Fn(&Weights) -> bool,
}

impl<'a> Target<'a> {
    pub fn new(model: &Module, head_has: &'a dyn Fn(&Weights) -> bool) -> Result<Self> {
        let nodes = &model.main().nodes;
        let embedding = nodes.iter().find_map(|node| node.attrs(ops::EMBED));
        let mut readers = nodes.iter().filter(|node| node.inputs.first() == model.taps.final_state.as_ref());
        Ok(Self {
            taps: model.taps.clone(),
            embedding: *embedding.context("the model has no embedding table")?,
            final_norm: readers.find_map(|node| node.attrs(ops::RMS_NORM).copied()),
            vocab: model.vocab()?,
            head_has,
        })
    }
}
