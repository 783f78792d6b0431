//! The thread that owns an engine, and the channels to and from it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use celer_engine::{EngineCore, Event, Request, RequestId, Stats, Update, Usage};
use flume::{Receiver, Sender};

/// An update to one request, and when the engine made it.
pub(crate) struct Report {
    pub(crate) update: Update,
    pub(crate) usage: Usage,
    pub(crate) at: Instant,
}

enum Command {
    Add(u64, Box<Request>, Sender<Report>),
    Cancel(u64),
    Stop,
}

pub(crate) struct Worker {
    /// Its receiver discards what is queued when it goes, so no request outwaits a dead thread.
    commands: mpsc::Sender<Command>,
    /// Requests submitted so far, which numbers the next.
    submitted: AtomicU64,
    /// The engine's figures, and how many requests it had taken by then.
    published: Arc<Mutex<(Stats, u64)>>,
    alive: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

/// A submitted request. Dropping it cancels that.
pub(crate) struct Ticket {
    /// Unbounded, so that a slow reader delays nobody. It holds one reply at most.
    pub(crate) reports: Receiver<Report>,
    /// From before the engine could see it, so no report is earlier.
    pub(crate) issued: Instant,
    number: u64,
    worker: Arc<Worker>,
}

impl Worker {
    pub(crate) fn spawn(engine: EngineCore) -> Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let published = Arc::new(Mutex::new((engine.stats(), 0)));
        let alive = Arc::new(AtomicBool::new(true));
        let mut state = Loop {
            engine,
            inbox,
            clients: HashMap::new(),
            taken: 0,
            published: published.clone(),
            alive: alive.clone(),
        };
        let run = move || {
            if let Err(error) = state.run() {
                state.alive.store(false, Ordering::Release);
                state.clients.values().for_each(|(_, client)| fail(client, anyhow!("{error:#}")));
            }
        };
        let thread = thread::Builder::new().name("celer-engine".into()).spawn(run);
        let thread = Some(thread.context("the engine's thread can't start")?);
        Ok(Self { commands, submitted: AtomicU64::new(0), published, alive, thread })
    }

    pub(crate) fn submit(self: &Arc<Self>, request: Request) -> Ticket {
        let ((client, reports), issued) = (flume::unbounded(), Instant::now());
        let number = self.submitted.fetch_add(1, Ordering::Relaxed);
        // If the engine has stopped, the ticket's channel closes, which its reader reports.
        _ = self.commands.send(Command::Add(number, request.into(), client));
        Ticket { reports, issued, number, worker: self.clone() }
    }

    pub(crate) fn stats(&self) -> Stats {
        let (mut stats, taken) = *self.published.lock().unwrap_or_else(PoisonError::into_inner);
        stats.waiting += self.submitted.load(Ordering::Relaxed).saturating_sub(taken) as usize;
        stats
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.alive.load(Ordering::Acquire)
    }
}

impl Drop for Worker {
    /// Waits for the thread, so that the device is never torn down while the process exits.
    fn drop(&mut self) {
        _ = self.commands.send(Command::Stop);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        _ = self.worker.commands.send(Command::Cancel(self.number));
    }
}

struct Loop {
    engine: EngineCore,
    inbox: mpsc::Receiver<Command>,
    /// Each request's ticket number and reader.
    clients: HashMap<RequestId, (u64, Sender<Report>)>,
    taken: u64,
    published: Arc<Mutex<(Stats, u64)>>,
    /// Cleared before any reader can learn that the engine has failed.
    alive: Arc<AtomicBool>,
}

impl Drop for Loop {
    /// Covers a panic too, after which the readers see their channels close.
    fn drop(&mut self) {
        self.alive.store(false, Ordering::Release);
    }
}

impl Loop {
    fn run(&mut self) -> Result<()> {
        let mut events = Vec::new();
        loop {
            let mut first = self.engine.is_idle().then(|| self.inbox.recv().unwrap_or(Command::Stop));
            while let Some(command) = first.take().or_else(|| self.inbox.try_recv().ok()) {
                match command {
                    Command::Add(number, request, client) => self.add(number, *request, client),
                    Command::Cancel(number) => {
                        let ended = self.clients.extract_if(|_, (ticket, _)| *ticket == number);
                        ended.for_each(|(id, _)| _ = self.engine.cancel(id));
                    }
                    Command::Stop => return Ok(()),
                }
            }
            self.engine.step(&mut events)?;
            let at = Instant::now();
            *self.published.lock().unwrap_or_else(PoisonError::into_inner) =
                (self.engine.stats(), self.taken);
            for Event { id, update, usage } in events.drain(..) {
                let is_last = matches!(update, Update::Finished(_) | Update::Failed(_));
                // A reader that has gone has sent its cancellation.
                _ = self.clients.get(&id).map(|(_, client)| client.send(Report { update, usage, at }));
                if is_last {
                    self.clients.remove(&id);
                }
            }
        }
    }

    fn add(&mut self, number: u64, request: Request, client: Sender<Report>) {
        self.taken += 1;
        match self.engine.add(request) {
            Ok(id) => _ = self.clients.insert(id, (number, client)),
            Err(error) => fail(&client, error),
        }
    }
}

fn fail(client: &Sender<Report>, error: anyhow::Error) {
    _ = client.send(Report { update: Update::Failed(error), usage: Usage::default(), at: Instant::now() });
}
