//! The thread that loads a catalog's models one at a time, and unloads them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::entry::{Entry, Source};
use super::residents::{Resident, Residents};
use super::shares::Budget;
use crate::loader::MemoryUse;
use crate::{Bytes, Device, Loader, Model, Prompter, Task};

pub(super) struct Keeper {
    pub(super) device: Device,
    /// A catalog of one model has none, and that model sizes itself by what is free.
    pub(super) budget: Option<Budget>,
    pub(super) adjust: Arc<dyn Fn(&mut Prompter) + Send + Sync>,
}

impl Keeper {
    pub(super) fn spawn(self, residents: Arc<Residents>) -> Result<JoinHandle<()>> {
        /// As on a main thread, where models are otherwise loaded. A template is compiled by recursion.
        const STACK_BYTES: usize = 16 << 20;
        let builder = thread::Builder::new().name("celer-catalog".into()).stack_size(STACK_BYTES);
        builder.spawn(move || self.run(&residents)).context("the catalog's thread can't start")
    }

    fn run(&self, residents: &Arc<Residents>) {
        while let Some(entry) = next_to_load(residents) {
            let load = || self.load(entry.clone(), self.open(&entry)?, residents);
            let outcome = catch_unwind(AssertUnwindSafe(load));
            if let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow!("celer hit a bug")))
                && residents.lock().is_wanted(&entry)
            {
                tracing::error!("{} can't be loaded: {error:#}", entry.name());
                residents.refuse(&entry, &error);
            }
            let mut state = residents.lock();
            state.models.iter_mut().for_each(|resident| resident.is_leaving = false);
            residents.hand_out(state);
        }
    }

    fn open(&self, entry: &Entry) -> Result<Loader> {
        let Source::Files { model, options } = &entry.source else {
            bail!("the model can't be loaded again")
        };
        // Each model has a queue of its own on the device, so that their steps don't wait for each other's.
        let device = self.device.sibling(options)?.assuming_free(self.budget.map(|budget| budget.0));
        Loader::open_on(&device, model, *options.clone())
    }

    pub(super) fn load(
        &self,
        entry: Arc<Entry>,
        mut loader: Loader,
        residents: &Arc<Residents>,
    ) -> Result<()> {
        let mut prompter = loader.prompter()?;
        (self.adjust)(&mut prompter);
        if loader.generates() {
            // A bias for a token that the model lacks would fail every request.
            prompter.tokens(vec![0]).check(usize::MAX, loader.vocab())?;
        }
        if let Some(budget) = self.budget {
            let needs = loader.memory_needs()?;
            let cache = entry.planned_cache.map_or_else(|| budget.cache_in_turns(&needs), Ok)?;
            self.make_room(&entry, needs.fixed + cache, budget, residents)?;
            loader = loader.with_cache_of(cache, &needs)?;
        }
        let (engine, memory) = loader.measured_engine()?;
        let model = Model::start(prompter, engine)?;
        announce(&entry, &model, Some(memory))?;
        residents.add(entry, model, memory);
        Ok(())
    }

    /// Unloads models until there is room for `bytes`. It waits for the holders of any that is in use.
    fn make_room(&self, entry: &Entry, bytes: u64, budget: Budget, residents: &Arc<Residents>) -> Result<()> {
        loop {
            // Other programs may have taken some of the budget.
            let lacking_on_device = bytes.saturating_sub(self.device.free_memory()?);
            let mut state = residents.lock();
            let used: u64 = state.models.iter().map(|resident| resident.memory.total).sum();
            let leaving =
                choose_leaving(&state.models, (used + bytes).saturating_sub(budget.0).max(lacking_on_device));
            for (index, resident) in state.models.iter_mut().enumerate() {
                resident.is_leaving = leaving.contains(&index);
            }
            if leaving.is_empty() {
                residents.hand_out(state);
                return Ok(());
            }
            ensure!(state.is_wanted(entry), "nobody waits for the model any more");
            match leaving.into_iter().find(|&index| state.models[index].holders == 0) {
                Some(idle) => {
                    let resident = state.remove(idle);
                    residents.hand_out(state);
                    unload(resident, &format!("to make room for {}", entry.name()));
                }
                None => drop(residents.wait(state, None)),
            }
        }
    }
}

/// Waits until a model is wanted, and meanwhile unloads those whose time is up. It gives `None` once the catalog closes.
fn next_to_load(residents: &Residents) -> Option<Arc<Entry>> {
    let mut state = residents.lock();
    while !state.is_stopping {
        if let Some(index) = state.models.iter().position(Resident::has_expired) {
            let resident = state.remove(index);
            drop(state);
            unload(resident, "as its time to stay is up");
            state = residents.lock();
        } else if let Some(entry) = state.first_wanted() {
            return Some(entry);
        } else {
            let expiry = state.models.iter().filter_map(Resident::expiry).min();
            state = residents.wait(state, expiry);
        }
    }
    None
}

/// The places of the models that should go to free `lacking` bytes: idle ones before busy ones, and those that were
/// used longest ago first.
fn choose_leaving(models: &[Resident], lacking: u64) -> Vec<usize> {
    let mut leaving = Vec::from_iter(0..models.len());
    leaving.sort_by_key(|&index| (models[index].holders > 0, models[index].last_used));
    // From the one that most deserves to stay, each stays if the others free enough without it.
    let mut freed: u64 = models.iter().map(|resident| resident.memory.total).sum();
    leaving.reverse();
    leaving.retain(|&index| {
        let stays = freed - models[index].memory.total >= lacking;
        freed -= if stays { models[index].memory.total } else { 0 };
        !stays
    });
    leaving
}

fn unload(resident: Resident, reason: &str) {
    tracing::info!("unloading {} {reason}", resident.entry.name());
    drop(resident);
}

/// Tells the operator what a model can take, and anything that its users will trip over.
pub(super) fn announce(entry: &Entry, model: &Model, memory: Option<MemoryUse>) -> Result<()> {
    let mut facts = vec![format!("a context of {} tokens", model.context())];
    if let Some(MemoryUse { total, cache, .. }) = memory {
        facts.push(format!("{} of KV cache", Bytes(cache)));
        facts.push(format!("{} of memory in all", Bytes(total)));
    }
    if !entry.adapters.is_empty() {
        facts.push(format!("the adapters {}", entry.adapters.join(", ")));
    }
    tracing::info!("model {} has {}", entry.name(), facts.join(", "));
    let prompter = model.prompter();
    if prompter.template.is_none() && prompter.tasks() == [Task::Generate] {
        tracing::warn!(
            "the model has no chat template, so only the completion routes will work; give it one with --chat-template FILE"
        );
    }
    for warning in model.chat_warnings()? {
        tracing::warn!("{warning}");
    }
    Ok(())
}
