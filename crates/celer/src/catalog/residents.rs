//! The models that are in memory, who holds them, and who waits for one.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::entry::{Entry, Source};
use super::{HeldModel, ListedModel, PendingModel, lock};
use crate::loader::MemoryUse;
use crate::{Model, Stats};

#[derive(Default)]
pub(super) struct Residents {
    state: Mutex<State>,
    /// Wakes the keeper, which is the one thread that loads and unloads.
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) models: Vec<Resident>,
    /// In the order in which they asked.
    waiters: VecDeque<Waiter>,
    /// The totals of the models that were unloaded, by name.
    earlier_totals: BTreeMap<String, Stats>,
    pub(super) is_stopping: bool,
}

pub(super) struct Resident {
    pub(super) entry: Arc<Entry>,
    model: Model,
    pub(super) memory: MemoryUse,
    pub(super) holders: usize,
    pub(super) last_used: Instant,
    /// How long it stays once it is idle. With `None`, it stays until its room is needed.
    keep_alive: Option<Duration>,
    /// Another model waits for its room, so it takes no new holders. Otherwise a busy model would never leave.
    pub(super) is_leaving: bool,
}

struct Waiter {
    wanted: ListedModel,
    answer: flume::Sender<Result<HeldModel>>,
}

impl Resident {
    pub(super) fn expiry(&self) -> Option<Instant> {
        self.last_used.checked_add(self.keep_alive?).filter(|_| self.holders == 0)
    }

    pub(super) fn has_expired(&self) -> bool {
        self.expiry().is_some_and(|expiry| expiry <= Instant::now())
    }
}

impl State {
    fn resident(&mut self, name: &str) -> Option<&mut Resident> {
        self.models.iter_mut().find(|resident| resident.entry.name() == name)
    }

    /// The model that has been waited for longest.
    pub(super) fn first_wanted(&mut self) -> Option<Arc<Entry>> {
        self.waiters.retain(|waiter| !waiter.answer.is_disconnected());
        self.waiters.front().map(|waiter| waiter.wanted.entry.clone())
    }

    pub(super) fn is_wanted(&self, entry: &Entry) -> bool {
        self.waiters
            .iter()
            .any(|waiter| waiter.wanted.base_name() == entry.name() && !waiter.answer.is_disconnected())
    }

    /// Dropping the result frees its memory, which is slow, so do that without the lock.
    pub(super) fn remove(&mut self, index: usize) -> Resident {
        let resident = self.models.remove(index);
        let totals = self.earlier_totals.entry(resident.entry.name().to_owned()).or_default();
        *totals = totals.with_totals_of(&resident.model.stats());
        resident
    }
}

impl Residents {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Sleeps until something changes, or until the `deadline`.
    pub(super) fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        deadline: Option<Instant>,
    ) -> MutexGuard<'a, State> {
        match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(time) => self.changed.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner).0,
            None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
        }
    }

    pub(super) fn add(&self, entry: Arc<Entry>, model: Model, memory: MemoryUse) {
        let last_used = Instant::now();
        let resident =
            Resident { entry, model, memory, holders: 0, last_used, keep_alive: None, is_leaving: false };
        self.lock().models.push(resident);
    }

    pub(super) fn hold(self: &Arc<Self>, wanted: &ListedModel) -> PendingModel {
        let (answer, receiver) = flume::bounded(1);
        let mut state = self.lock();
        // Whoever ended its time did not speak for this caller.
        if let Some(resident) = state.resident(wanted.base_name()).filter(|resident| resident.has_expired()) {
            resident.keep_alive = None;
        }
        state.waiters.push_back(Waiter { wanted: wanted.clone(), answer });
        self.hand_out(state);
        PendingModel::new(receiver, self.clone())
    }

    /// Gives each waiter its model, if that is here to stay.
    pub(super) fn hand_out(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let mut answers = Vec::new();
        for waiter in std::mem::take(&mut state.waiters) {
            match state.resident(waiter.wanted.base_name()).filter(|resident| !resident.is_leaving) {
                Some(resident) => {
                    resident.holders += 1;
                    answers.push((waiter, resident.model.clone()));
                }
                None => state.waiters.push_back(waiter),
            }
        }
        // An answer that nobody waits for any more is dropped at once, which takes the lock.
        drop(state);
        for (Waiter { wanted, answer }, base) in answers {
            _ = answer.send(HeldModel::new(base, wanted, self.clone()));
        }
        self.changed.notify_all();
    }

    pub(super) fn release(&self, name: &str) {
        if let Some(resident) = self.lock().resident(name) {
            resident.holders -= 1;
            resident.last_used = Instant::now();
        }
        self.changed.notify_all();
    }

    /// Taking the lock makes sure that the keeper is either asleep already, or has yet to look.
    pub(super) fn wake_keeper(&self) {
        let _state = self.lock();
        self.changed.notify_all();
    }

    pub(super) fn refuse(&self, entry: &Entry, error: &anyhow::Error) {
        // A waiter may be a server's client, who is not told where the files are.
        let reason = format!("{error:#}").replace(&*entry.description.path.to_string_lossy(), entry.name());
        self.lock().waiters.retain(|waiter| {
            let is_refused = waiter.wanted.base_name() == entry.name();
            if is_refused {
                _ = waiter.answer.send(Err(anyhow!("{} can't be loaded: {reason}", entry.name())));
            }
            !is_refused
        });
    }

    pub(super) fn keep_for(&self, name: &str, time: Option<Duration>) {
        if let Some(resident) = self.lock().resident(name)
            && matches!(resident.entry.source, Source::Files { .. })
        {
            resident.keep_alive = time;
        }
        self.changed.notify_all();
    }

    pub(super) fn loaded(&self) -> Vec<LoadedModel> {
        let describe = |resident: &Resident| LoadedModel {
            listed: ListedModel::of(&resident.entry),
            bytes: resident.memory.total,
            uncommitted_bytes: resident.model.uncommitted_bytes(),
            is_on_gpu: resident.memory.is_on_gpu,
            context: resident.model.context(),
            sees: resident.model.prompter().image_reader().is_some(),
            is_alive: resident.model.is_alive(),
            time_left: resident.keep_alive.map(|time| match resident.holders {
                0 => time.saturating_sub(resident.last_used.elapsed()),
                _ => time,
            }),
        };
        self.lock().models.iter().filter(|resident| !resident.has_expired()).map(describe).collect()
    }

    pub(super) fn stats(&self) -> Vec<(String, Stats)> {
        let state = self.lock();
        let mut all = state.earlier_totals.clone();
        for resident in &state.models {
            let stats = all.entry(resident.entry.name().to_owned()).or_default();
            *stats = resident.model.stats().with_totals_of(stats);
        }
        Vec::from_iter(all)
    }

    pub(super) fn stop(&self) {
        let mut state = self.lock();
        state.is_stopping = true;
        state.waiters.clear();
        self.changed.notify_all();
    }
}

/// A model that is in memory, as it was at one moment.
#[derive(Clone)]
#[non_exhaustive]
pub struct LoadedModel {
    pub listed: ListedModel,
    /// Its weights, its scratch memory and its KV cache. It is zero for a model that came loaded.
    pub bytes: u64,
    /// See [`Model::uncommitted_bytes`].
    pub uncommitted_bytes: u64,
    pub is_on_gpu: bool,
    pub context: usize,
    pub sees: bool,
    /// See [`Model::is_alive`].
    pub is_alive: bool,
    /// How much longer it stays if it is idle. With `None`, it stays until its room is needed.
    pub time_left: Option<Duration>,
}
