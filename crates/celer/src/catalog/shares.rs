//! How much of a catalog's memory each model gets.
//!
//! A model's share does not depend on which others are loaded, so its context is the same at every load.

use anyhow::{Context, Result, ensure};

use super::entry::Entry;
use crate::loader::MemoryNeeds;
use crate::{Bytes, Device, Loader};

/// Where models take turns, a cache gets this part of what its own weights leave, so that others fit beside it.
const TURN_TAKING_DIVISOR: u64 = 4;

/// The bytes that all loaded models may take together.
#[derive(Clone, Copy)]
pub(super) struct Budget(pub(super) u64);

impl Budget {
    pub(super) fn new(device: &Device, asked: Option<u64>) -> Result<Self> {
        let free = device.free_memory()?;
        // A GPU's backend needs some room of its own. Host memory is shared with requests and with other programs.
        let bytes = asked.unwrap_or(if device.abilities().lazy_state { free / 4 * 3 } else { free / 10 * 9 });
        ensure!(bytes <= free, "--model-memory is {}, but only {} is free", Bytes(bytes), Bytes(free));
        tracing::info!("models may take {} together", Bytes(bytes));
        Ok(Self(bytes))
    }

    /// Refuses a model that could never be loaded. If all of them can stay in memory, it sizes their caches for that.
    pub(super) fn plan(self, entries: &mut [Entry], loaders: &[Loader]) -> Result<()> {
        let needs = loaders.iter().map(Loader::memory_needs).collect::<Result<Vec<_>>>()?;
        for (entry, needs) in entries.iter().zip(&needs) {
            self.cache_in_turns(needs).with_context(|| format!("can't serve {}", entry.name()))?;
        }
        match self.caches_together(&needs) {
            Some(caches) => {
                entries.iter_mut().zip(caches).for_each(|(entry, cache)| entry.planned_cache = Some(cache))
            }
            None => tracing::info!("the models don't all fit at once, so they will take turns"),
        }
        Ok(())
    }

    /// Each cache gets what it needs to be useful, and an equal part of the rest, up to all that it wants.
    fn caches_together(self, needs: &[MemoryNeeds]) -> Option<Vec<u64>> {
        let mut spare =
            self.0.checked_sub(needs.iter().map(|needs| needs.fixed + needs.useful_cache).sum())?;
        let mut caches = Vec::from_iter(needs.iter().map(|needs| needs.useful_cache));
        let wish = |&index: &usize| needs[index].wanted_cache - needs[index].useful_cache;
        let mut modest_first = Vec::from_iter(0..needs.len());
        modest_first.sort_by_key(wish);
        for (served, index) in modest_first.iter().enumerate() {
            let more = wish(index).min(spare / (needs.len() - served) as u64);
            caches[*index] += more;
            spare -= more;
        }
        Some(caches)
    }

    /// The cache of a model that may have to make room for others.
    pub(super) fn cache_in_turns(self, needs: &MemoryNeeds) -> Result<u64> {
        ensure!(
            needs.fixed + needs.least_cache <= self.0,
            "the model needs {} of memory, but models may take only {}; use a smaller or quantized model \
             (--quantize 4), or raise --model-memory",
            Bytes(needs.fixed + needs.least_cache),
            Bytes(self.0)
        );
        let spare = self.0 - needs.fixed;
        Ok((spare / TURN_TAKING_DIVISOR).clamp(needs.useful_cache, needs.wanted_cache).min(spare))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn needs(fixed: u64, useful_cache: u64, wanted_cache: u64) -> MemoryNeeds {
        MemoryNeeds { fixed, least_cache: useful_cache.min(1), useful_cache, wanted_cache }
    }

    #[test]
    fn models_that_fit_together_share_all_that_is_left() {
        let models = [needs(50, 10, 300), needs(5, 0, 0), needs(20, 10, 15)];
        assert_eq!(Budget(200).caches_together(&models), Some(vec![110, 0, 15]));
        assert_eq!(Budget(1000).caches_together(&models), Some(vec![300, 0, 15]));
        assert_eq!(Budget(95).caches_together(&models), Some(vec![10, 0, 10]));
        assert_eq!(Budget(94).caches_together(&models), None);
    }

    #[test]
    fn a_model_that_takes_turns_leaves_room_unless_its_cache_would_be_useless() {
        let cache = |budget| Budget(budget).cache_in_turns(&needs(50, 10, 300)).ok();
        assert_eq!([5000, 250, 70, 55, 50].map(cache), [Some(300), Some(50), Some(10), Some(5), None]);
    }
}
