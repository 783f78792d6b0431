//! Builds each reply's next mask on another thread, while the engine goes on with the step that will need it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context, Error, Result};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::constraint::Constraint;

/// More would seldom be busy, and each takes a stack.
const MAX_THREADS: usize = 16;

/// The allowed tokens, as [`Constraint::mask`] gives them.
type Mask = Option<Arc<[u32]>>;

/// The threads that an engine's constraints run on. They start when the first request needs them.
#[derive(Default)]
pub(crate) struct MaskThreads(Option<Arc<ThreadPool>>);

impl MaskThreads {
    fn pool(&mut self) -> Result<Arc<ThreadPool>> {
        if let Some(pool) = &self.0 {
            return Ok(pool.clone());
        }
        let pool = ThreadPoolBuilder::new()
            .num_threads(thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS))
            .thread_name(|index| format!("celer-masks-{index}"))
            .build()
            .context("the threads that build masks can't start")?;
        Ok(self.0.insert(pool.into()).clone())
    }
}

/// The masks of one reply.
pub(crate) struct Masks(State);

enum State {
    /// This mask holds for all the rest of the reply.
    Fixed(Mask),
    /// This mask holds for the next token.
    Ready {
        mask: Mask,
        constraint: Box<dyn Constraint>,
        pool: Arc<ThreadPool>,
    },
    /// A thread has the constraint, and will send the next state or its panic.
    Building(mpsc::Receiver<thread::Result<Self>>),
    Failed(Error),
}

impl State {
    fn build(mut constraint: Box<dyn Constraint>, pool: Arc<ThreadPool>) -> Result<Self> {
        let mask = constraint.mask()?;
        Ok(if constraint.is_fixed() { Self::Fixed(mask) } else { Self::Ready { mask, constraint, pool } })
    }
}

impl Masks {
    /// It builds the first mask at once, so that a constraint that can't even start is refused with its request.
    pub(crate) fn new(constraint: Option<Box<dyn Constraint>>, threads: &mut MaskThreads) -> Result<Self> {
        Ok(Self(match constraint {
            Some(constraint) => State::build(constraint, threads.pool()?)?,
            None => State::Fixed(None),
        }))
    }

    /// Whether no token can change the mask any more.
    pub(super) fn is_fixed(&self) -> bool {
        matches!(self.0, State::Fixed(_))
    }

    /// The mask of the next token, if it has been [waited for](Self::wait).
    pub(super) fn current(&self) -> Mask {
        match &self.0 {
            State::Fixed(mask) | State::Ready { mask, .. } => mask.clone(),
            State::Building(_) | State::Failed(_) => None,
        }
    }

    /// Starts on the mask that follows `token`, which the current one allowed.
    pub(super) fn advance(&mut self, token: u32) {
        self.0 = match self.take() {
            State::Ready { mut constraint, pool, .. } => {
                let (sender, receiver) = mpsc::channel();
                let threads = pool.clone();
                let build = move || {
                    let next = constraint.accept(token).and_then(|()| State::build(constraint, pool));
                    next.unwrap_or_else(State::Failed)
                };
                // Nobody receives it if the reply has been cancelled.
                threads.spawn(move || _ = sender.send(catch_unwind(AssertUnwindSafe(build))));
                State::Building(receiver)
            }
            unchanged => unchanged,
        };
    }

    /// Waits until the mask of the next token is built, or has failed. A constraint's panic goes on from here.
    pub(super) fn wait(&mut self) {
        if let State::Building(receiver) = &self.0 {
            self.0 = match receiver.recv() {
                Ok(built) => built.unwrap_or_else(|panic| resume_unwind(panic)),
                Err(error) => State::Failed(error.into()),
            };
        }
    }

    /// Waits for the mask of the next token. An error must end the reply.
    pub(super) fn next(&mut self) -> Result<Mask> {
        self.wait();
        self.0 = match self.take() {
            State::Failed(error) => return Err(error),
            built => built,
        };
        Ok(self.current())
    }

    fn take(&mut self) -> State {
        std::mem::replace(&mut self.0, State::Fixed(None))
    }
}
