//! What a caller has while it waits for a catalog's model, and while it uses one.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::ListedModel;
use super::residents::Residents;
use crate::Model;

/// A model that has been asked for. Dropping this withdraws the request.
pub struct PendingModel {
    answer: flume::Receiver<Result<HeldModel>>,
    /// It comes after the channel, so that the keeper finds that closed.
    _waker: Waker,
}

impl PendingModel {
    pub(super) fn new(answer: flume::Receiver<Result<HeldModel>>, residents: Arc<Residents>) -> Self {
        Self { answer, _waker: Waker(residents) }
    }

    pub fn wait(self) -> Result<HeldModel> {
        self.answer.recv().unwrap_or_else(|_| Err(anyhow!(CLOSED)))
    }

    /// Like [`wait`](Self::wait), on any executor.
    pub async fn wait_async(self) -> Result<HeldModel> {
        self.answer.recv_async().await.unwrap_or_else(|_| Err(anyhow!(CLOSED)))
    }
}

const CLOSED: &str = "the catalog has closed";

/// Wakes the keeper when it is dropped.
struct Waker(Arc<Residents>);

impl Drop for Waker {
    fn drop(&mut self) {
        self.0.wake_keeper();
    }
}

/// A model that stays loaded for as long as this lives. Keep it until its replies have ended.
pub struct HeldModel {
    model: Model,
    /// It comes after the model, so that the keeper is the last to let go of that, and knows when its memory is free.
    hold: Hold,
}

impl HeldModel {
    /// `base` already counts this holder.
    pub(super) fn new(base: Model, listed: ListedModel, residents: Arc<Residents>) -> Result<Self> {
        let mut held = Self { model: base, hold: Hold { listed, residents } };
        if let Some(name) = &held.hold.listed.adapter {
            held.model = held.model.with_adapter(name)?;
        }
        Ok(held)
    }

    pub fn listed(&self) -> &ListedModel {
        &self.hold.listed
    }

    /// Sets how long the model stays once it is idle. With `None`, it stays until its room is needed.
    pub fn keep_for(&self, time: Option<Duration>) {
        self.hold.residents.keep_for(self.hold.listed.base_name(), time);
    }
}

impl Deref for HeldModel {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.model
    }
}

struct Hold {
    listed: ListedModel,
    residents: Arc<Residents>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.residents.release(self.listed.base_name());
    }
}
