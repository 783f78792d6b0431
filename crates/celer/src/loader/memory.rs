//! The memory that a model takes, for a caller that shares a device among several.

use anyhow::Result;
use celer_core::{DraftHead, Plan};
use tracing::subscriber::{NoSubscriber, with_default};

use super::{Loader, open_checkpoint};
use crate::{LoadOptions, Speculation};

/// A cache that holds fewer tokens than this is too small for everyday conversations.
const USEFUL_CONTEXT: usize = 8192;

/// In bytes. The sizes of the cache are in rising order.
pub(crate) struct MemoryNeeds {
    /// Weights and scratch memory.
    pub(crate) fixed: u64,
    /// With less, the model can't run as it was asked to.
    pub(crate) least_cache: u64,
    pub(crate) useful_cache: u64,
    /// What it would take if memory were no object.
    pub(crate) wanted_cache: u64,
}

/// The bytes that a loaded model has on its device.
#[derive(Clone, Copy, Default)]
pub(crate) struct MemoryUse {
    pub(crate) total: u64,
    pub(crate) cache: u64,
    pub(crate) is_on_gpu: bool,
}

impl Loader {
    pub(crate) fn memory_needs(&self) -> Result<MemoryNeeds> {
        // Loading plans again, and gives the planner's notes then.
        let plan = with_default(NoSubscriber::new(), || self.plan())?;
        let fixed = self.fixed_bytes(&plan)?;
        let sizing = self.sizing();
        let wanted_cache = sizing.bytes(&plan.limits);
        let holding = |tokens: usize| {
            let mut limits = plan.limits.clone();
            limits.context = limits.context.min(tokens);
            sizing.one_sequence(&limits).min(wanted_cache)
        };
        Ok(match (self.options.kv_memory, self.options.context) {
            (Some(asked), _) => {
                let cache = asked.min(wanted_cache);
                MemoryNeeds { fixed, least_cache: cache, useful_cache: cache, wanted_cache: cache }
            }
            (None, Some(context)) => MemoryNeeds {
                fixed,
                least_cache: holding(context),
                useful_cache: holding(context),
                wanted_cache,
            },
            (None, None) => MemoryNeeds {
                fixed,
                least_cache: holding(1),
                useful_cache: holding(USEFUL_CONTEXT),
                wanted_cache,
            },
        })
    }

    /// Holds the cache to `bytes`, and from here on goes by the memory that the device really has free.
    pub(crate) fn with_cache_of(mut self, bytes: u64, needs: &MemoryNeeds) -> Result<Self> {
        self.device = self.device.assuming_free(None);
        let spare = self.device.free_memory()?.saturating_sub(needs.fixed);
        // If even this is not free, the cache's own sizing makes do or says why it can't.
        if self.options.kv_memory.is_none() && bytes < needs.wanted_cache && bytes <= spare {
            self.options.kv_memory = Some(bytes);
        }
        Ok(self)
    }

    pub(super) fn memory_use(&self, plan: &Plan) -> Result<MemoryUse> {
        let cache = self.sizing().bytes(&plan.limits);
        // Only host memory is committed as it is touched.
        let is_on_gpu = !self.device.abilities().lazy_state;
        Ok(MemoryUse { total: self.fixed_bytes(plan)? + cache, cache, is_on_gpu })
    }

    fn fixed_bytes(&self, plan: &Plan) -> Result<u64> {
        Ok(self.weight_bytes()? + self.draft_model_bytes()? + plan.scratch_bytes as u64)
    }

    /// A draft head is among the module's own weights, but a draft model is not.
    fn draft_model_bytes(&self) -> Result<u64> {
        match &self.options.speculation {
            Some(Speculation::DraftModel { model, quantize }) if DraftHead::of(&self.module).is_none() => {
                let mut options = LoadOptions::new(self.options.settings.clone());
                (options.synthetic, options.image_tokens) = (self.options.synthetic, Some(0));
                Ok(open_checkpoint(model, &options)?.summary(*quantize)?.weight_bytes)
            }
            _ => Ok(0),
        }
    }
}
