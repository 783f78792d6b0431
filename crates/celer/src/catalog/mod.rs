//! Several models that share one memory budget. Each is loaded when it is asked for, and unloaded when it is idle and
//! another needs its room.

mod description;
mod entry;
mod finding;
mod held;
mod keeper;
mod names;
mod residents;
mod shares;
mod sources;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;

pub use self::description::{ChatDetails, Description};
use self::entry::Entry;
pub use self::entry::ListedModel;
use self::finding::Labels;
pub use self::finding::UnknownModel;
pub use self::held::{HeldModel, PendingModel};
use self::keeper::Keeper;
pub use self::residents::LoadedModel;
use self::residents::Residents;
use self::shares::Budget;
use crate::loader::MemoryUse;
use crate::{Device, LoadOptions, Model, Prompter, Stats, Task};

/// Start from [`CatalogOptions::new`] and set what differs.
#[derive(Clone)]
#[non_exhaustive]
pub struct CatalogOptions {
    /// How every model is loaded. The task, the projector, the chat template, the adapters and a draft model belong to
    /// one model, and go to the first. Among several models, the context is the most that any of them gets.
    pub load: LoadOptions,
    /// More names for the first model, which then goes by the first of them.
    pub aliases: Vec<String>,
    /// The bytes that all loaded models may take with their caches. By default, 90% of a GPU's free memory, or 75% of the
    /// host's.
    pub memory: Option<u64>,
    /// Changes each model's defaults as it loads.
    pub adjust: Arc<dyn Fn(&mut Prompter) + Send + Sync>,
}

impl CatalogOptions {
    pub fn new(load: LoadOptions) -> Self {
        Self { load, aliases: Vec::new(), memory: None, adjust: Arc::new(|_| ()) }
    }
}

/// The models that a program offers by name. Once it is made, it downloads nothing.
pub struct Catalog {
    entries: Mutex<Vec<Arc<Entry>>>,
    /// For a catalog of the whole cache, the options with which it lists what it finds there.
    cache: Option<Mutex<LoadOptions>>,
    residents: Arc<Residents>,
    keeper: Option<JoinHandle<()>>,
    /// The budget, if there is one and it is in host memory.
    host_budget: u64,
}

impl Catalog {
    /// These models, which are downloaded and checked now. If there is only one, it is loaded now too.
    pub fn of(models: &[impl AsRef<Path>], options: CatalogOptions) -> Result<Self> {
        let (mut entries, mut loaders) = sources::named(models, &options)?;
        let device = loaders[0].device().clone();
        let budget = match (options.memory, entries.len()) {
            (None, 1) => None,
            (memory, _) => Some(Budget::new(&device, memory)?),
        };
        if let Some(budget) = &budget {
            budget.plan(&mut entries, &loaders)?;
        }
        let entries = Vec::from_iter(entries.into_iter().map(Arc::new));
        let keeper = Keeper { device, budget, adjust: options.adjust };
        let residents = Arc::<Residents>::default();
        if let [only] = &entries[..] {
            keeper.load(only.clone(), loaders.remove(0), &residents)?;
        }
        Self::start(entries, None, keeper, residents)
    }

    /// Every model that can run, of those in the Hugging Face cache and in Ollama's store.
    pub fn of_cache(options: CatalogOptions) -> Result<Self> {
        sources::refuse_what_needs_a_model(&options)?;
        let device = Device::choose(&options.load)?;
        let budget = Some(Budget::new(&device, options.memory)?);
        let keeper = Keeper { device, budget, adjust: options.adjust };
        let catalog = Self::start(Vec::new(), Some(options.load), keeper, Arc::default())?;
        catalog.refresh()?;
        Ok(catalog)
    }

    /// A model that is running already, and is never unloaded. It goes by `name`, and answers to the `aliases` too.
    pub fn of_running(model: Model, name: &str, aliases: &[String]) -> Result<Self> {
        let names = [&[name.to_owned()], aliases].concat();
        let entry = Arc::new(Entry::of_running(&model, names));
        let residents = Arc::<Residents>::default();
        keeper::announce(&entry, &model, None)?;
        residents.add(entry.clone(), model, MemoryUse::default());
        Ok(Self { entries: vec![entry].into(), cache: None, residents, keeper: None, host_budget: 0 })
    }

    fn start(
        entries: Vec<Arc<Entry>>,
        cache: Option<LoadOptions>,
        keeper: Keeper,
        residents: Arc<Residents>,
    ) -> Result<Self> {
        let host_budget =
            keeper.budget.filter(|_| keeper.device.abilities().lazy_state).map_or(0, |budget| budget.0);
        let keeper = Some(keeper.spawn(residents.clone())?);
        Ok(Self { entries: entries.into(), cache: cache.map(Mutex::new), residents, keeper, host_budget })
    }

    /// Whether it offers the whole cache, so that [`refresh`](Self::refresh) may find more.
    pub fn follows_cache(&self) -> bool {
        self.cache.is_some()
    }

    /// Takes note of the models that were added to the cache or deleted from it. This reads files.
    pub fn refresh(&self) -> Result<()> {
        if let Some(options) = &self.cache {
            let options = lock(options);
            let entries = sources::cached(&options, &self.entries())?;
            *lock(&self.entries) = entries;
        }
        Ok(())
    }

    /// Each model, followed by its named adapters.
    pub fn list(&self) -> Vec<ListedModel> {
        self.entries().iter().flat_map(ListedModel::with_adapters).collect()
    }

    /// The model that has this name, in any case, with or without its owner.
    ///
    /// Many clients can't choose the name that they send. So if just one of the models that were given can do the
    /// `task`, it answers to any label but another repository's name. With no name, the first that can do it answers.
    pub fn find(&self, name: Option<&str>, task: Option<Task>) -> Result<ListedModel, UnknownModel> {
        let labels = if self.follows_cache() { Labels::Refused } else { Labels::Allowed };
        finding::find(&self.list(), name, task, labels)
    }

    /// The model that has this name, which is not taken for a label.
    pub fn named(&self, name: &str) -> Result<ListedModel, UnknownModel> {
        finding::find(&self.list(), Some(name), None, Labels::Refused)
    }

    /// Asks for a model, without blocking. If it has to be loaded, it waits for its turn, and for the replies of any
    /// model whose room it needs. So hold no other model while you wait.
    pub fn hold(&self, model: &ListedModel) -> PendingModel {
        self.residents.hold(model)
    }

    /// Unloads a model as soon as nobody holds it.
    pub fn unload(&self, model: &ListedModel) {
        self.residents.keep_for(model.base_name(), Some(Duration::ZERO));
    }

    /// The models that are in memory.
    pub fn loaded(&self) -> Vec<LoadedModel> {
        self.residents.loaded()
    }

    /// The load and the totals of each model that has been loaded, by its name. The totals outlast an unloading.
    pub fn stats(&self) -> Vec<(String, Stats)> {
        self.residents.stats()
    }

    /// Host memory that its models may yet take. A program that sizes its own memory by what is free should subtract this.
    pub fn uncommitted_bytes(&self) -> u64 {
        let loaded = self.loaded();
        let unused_budget = self.host_budget.saturating_sub(loaded.iter().map(|model| model.bytes).sum());
        unused_budget + loaded.iter().map(|model| model.uncommitted_bytes).sum::<u64>()
    }

    fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.entries).clone()
    }
}

impl Drop for Catalog {
    /// Waits for a load that is under way, so that the device is never torn down while the process exits.
    fn drop(&mut self) {
        self.residents.stop();
        if let Some(keeper) = self.keeper.take() {
            _ = keeper.join();
        }
    }
}

/// No change under the catalog's locks can stop half way, so one that was poisoned is still sound.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
