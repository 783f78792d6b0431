//! The part of the engine that the `celer` library exports and keeps stable.

use anyhow::Result;

use crate::engine_core::EngineCore;
use crate::event::Stats;

/// A loaded model with its KV cache. It can score tokens by itself, or be given to `Model::start` to
/// generate.
pub struct Engine {
    core: EngineCore,
}

impl Engine {
    /// The most tokens in a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.core.context()
    }

    /// The size of the vocabulary. Every token id is below it.
    pub fn vocab(&self) -> usize {
        self.core.vocab()
    }

    /// The engine's load now, and its totals since it started.
    pub fn stats(&self) -> Stats {
        self.core.stats()
    }

    /// Computes the logits at every position of the given sequences.
    ///
    /// Each step takes the next `width` tokens of every sequence, all in one batch. `visit` is called for
    /// each of those tokens with the index of its sequence, its position and its logits. The prefix cache is
    /// neither read nor written.
    pub fn score(
        &mut self,
        sequences: &[&[u32]],
        width: usize,
        visit: impl FnMut(usize, usize, Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        self.core.score(sequences, width, visit)
    }
}

impl From<EngineCore> for Engine {
    fn from(core: EngineCore) -> Self {
        Self { core }
    }
}

impl From<Engine> for EngineCore {
    fn from(engine: Engine) -> Self {
        engine.core
    }
}
