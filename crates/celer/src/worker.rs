//! The thread that owns an engine, and the channels to and from it.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use celer_engine::{EngineCore, Event, PoolRequest, Request, RequestId, Stats, Update, Usage};
use flume::{Receiver, Sender};

/// An update to one request, and when the engine made it.
pub(crate) struct Report {
    pub(crate) update: Update,
    /// Which of a pooling request's texts it is about.
    pub(crate) part: usize,
    pub(crate) usage: Usage,
    pub(crate) at: Instant,
}

enum Command {
    Add(Box<Job>, Reader),
    Cancel { ticket: u64 },
    Stop,
}

enum Job {
    Generate(Request),
    Pool(PoolRequest),
}

/// The error for a request whose reports have stopped coming.
pub(crate) fn engine_stopped() -> anyhow::Error {
    anyhow!("the engine has stopped after a failure; load the model again")
}

/// Where one request's reports go.
struct Reader {
    ticket: u64,
    reports: Sender<Report>,
    /// The parts of the request that have not ended yet.
    parts_left: usize,
}

impl Reader {
    fn send(&self, report: Report) {
        // A reader that has gone has also sent its cancellation.
        _ = self.reports.send(report);
    }

    fn fail(&self, error: anyhow::Error) {
        self.send(Report {
            update: Update::Failed(error),
            part: 0,
            usage: Usage::default(),
            at: Instant::now(),
        });
    }
}

/// The engine's figures as of its last step.
#[derive(Clone, Copy)]
struct Published {
    stats: Stats,
    /// How many requests it had taken from its inbox by then.
    taken: u64,
}

pub(crate) struct Worker {
    /// When the thread ends, the queued commands are dropped, so no request waits for it for ever.
    commands: mpsc::Sender<Command>,
    /// Requests submitted so far, which numbers the next.
    submitted: AtomicU64,
    published: Arc<Mutex<Published>>,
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
        let published = Arc::new(Mutex::new(Published { stats: engine.stats(), taken: 0 }));
        let alive = Arc::new(AtomicBool::new(true));
        let mut state = Loop {
            engine,
            inbox,
            readers: HashMap::new(),
            taken: 0,
            published: published.clone(),
            alive: alive.clone(),
        };
        let run = move || {
            if let Err(error) = state.run() {
                state.alive.store(false, Ordering::Release);
                for reader in state.readers.values() {
                    reader.fail(anyhow!("{error:#}"));
                }
            }
        };
        let thread = thread::Builder::new().name("celer-engine".into()).spawn(run);
        let thread = Some(thread.context("the engine's thread can't start")?);
        Ok(Self { commands, submitted: AtomicU64::new(0), published, alive, thread })
    }

    pub(crate) fn submit(self: &Arc<Self>, request: Request) -> Ticket {
        self.submit_job(Job::Generate(request), 1)
    }

    pub(crate) fn submit_texts(self: &Arc<Self>, request: PoolRequest) -> Ticket {
        let parts = request.texts.len();
        self.submit_job(Job::Pool(request), parts)
    }

    fn submit_job(self: &Arc<Self>, job: Job, parts_left: usize) -> Ticket {
        let issued = Instant::now();
        let (sender, reports) = flume::unbounded();
        let number = self.submitted.fetch_add(1, Ordering::Relaxed);
        // If the engine has stopped, the ticket's channel closes, which its reader reports.
        _ = self
            .commands
            .send(Command::Add(job.into(), Reader { ticket: number, reports: sender, parts_left }));
        Ticket { reports, issued, number, worker: self.clone() }
    }

    pub(crate) fn stats(&self) -> Stats {
        let Published { mut stats, taken } = *self.published.lock().unwrap_or_else(PoisonError::into_inner);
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
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        _ = self.worker.commands.send(Command::Cancel { ticket: self.number });
    }
}

/// The state of the engine's thread.
struct Loop {
    engine: EngineCore,
    inbox: mpsc::Receiver<Command>,
    readers: HashMap<RequestId, Reader>,
    taken: u64,
    published: Arc<Mutex<Published>>,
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
        while self.take_commands().is_continue() {
            self.engine.step(&mut events)?;
            let at = Instant::now();
            *self.published.lock().unwrap_or_else(PoisonError::into_inner) =
                Published { stats: self.engine.stats(), taken: self.taken };
            for event in events.drain(..) {
                self.report(event, at);
            }
        }
        Ok(())
    }

    /// Obeys every queued command. If the engine has nothing to do, it first waits for one.
    fn take_commands(&mut self) -> ControlFlow<()> {
        if self.engine.is_idle() {
            self.obey(self.inbox.recv().unwrap_or(Command::Stop))?;
        }
        while let Ok(command) = self.inbox.try_recv() {
            self.obey(command)?;
        }
        ControlFlow::Continue(())
    }

    fn obey(&mut self, command: Command) -> ControlFlow<()> {
        match command {
            Command::Add(job, reader) => self.add(*job, reader),
            Command::Cancel { ticket } => {
                for (id, _) in self.readers.extract_if(|_, reader| reader.ticket == ticket) {
                    self.engine.cancel(id);
                }
            }
            Command::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn add(&mut self, job: Job, reader: Reader) {
        self.taken += 1;
        let added = match job {
            Job::Generate(request) => self.engine.add(request),
            Job::Pool(request) => self.engine.add_pooling(request),
        };
        match added {
            Ok(id) => _ = self.readers.insert(id, reader),
            Err(error) => reader.fail(error),
        }
    }

    fn report(&mut self, Event { id, update, usage }: Event, at: Instant) {
        let Some(reader) = self.readers.get_mut(&id.whole()) else { return };
        reader.parts_left -= usize::from(matches!(update, Update::Finished(_) | Update::Failed(_)));
        reader.send(Report { update, part: id.part(), usage, at });
        if reader.parts_left == 0 {
            self.readers.remove(&id.whole());
        }
    }
}
