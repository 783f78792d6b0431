//! Runs a measurement only on an otherwise idle machine, and again if something spoiled it.

use std::fmt;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::machine;
use crate::process;

/// How often the machine is looked at. The limits below count these.
const SECOND: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(id = "guard")]
#[command(next_help_heading = "Waiting for an idle machine")]
pub(super) struct Args {
    /// Seconds of quiet before the first run, and after any disturbance
    #[arg(long, value_name = "SECS", default_value_t = 10)]
    idle_secs: u32,
    /// Seconds to wait in all, for the lock and for other work to end
    #[arg(long, value_name = "SECS", default_value_t = 1800)]
    max_wait: u32,
    /// Tries at each run
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    max_attempts: u32,
    /// The file whose lock makes measurements on this host queue
    #[arg(long, value_name = "FILE", default_value = "/tmp/celer-ab.lock")]
    lock: PathBuf,
    /// Where AMD's driver has a folder for each process that uses a GPU
    #[arg(long, value_name = "DIR", default_value = "/sys/class/kfd/kfd/proc", hide = true)]
    amd_processes: PathBuf,
}

/// The machine never let a clean measurement be made.
#[derive(Debug)]
pub(crate) struct Busy(String);

impl Busy {
    /// `EX_TEMPFAIL`: try again later.
    pub(crate) const STATUS: u8 = 75;
}

impl fmt::Display for Busy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the machine is busy: {}", self.0)
    }
}

impl std::error::Error for Busy {}

/// Holds the host-wide lock for as long as it lives.
pub(super) struct Guard<'a> {
    args: &'a Args,
    lock: File,
    waited: u32,
    /// Seconds of quiet that must still pass before a run.
    settling: u32,
    waiting_for: String,
}

impl<'a> Guard<'a> {
    pub(super) fn acquire(args: &'a Args) -> Result<Self> {
        // Reading is enough to lock a file that another user made.
        let lock =
            File::open(&args.lock).or_else(|_| File::options().create(true).append(true).open(&args.lock));
        let cannot = || format!("cannot lock {}; name another file with --lock", args.lock.display());
        let lock = lock.with_context(cannot)?;
        let mut guard = Self { args, lock, waited: 0, settling: args.idle_secs, waiting_for: String::new() };
        loop {
            match guard.lock.try_lock() {
                Ok(()) => return Ok(guard),
                Err(TryLockError::WouldBlock) => guard.wait("another measurement holds the lock".into())?,
                Err(TryLockError::Error(error)) => return Err(error).with_context(cannot),
            }
        }
    }

    /// The stdout of the first run of the command that nothing disturbed.
    pub(super) fn run(&mut self, command: &mut Command) -> Result<String> {
        for _ in 0..self.args.max_attempts {
            self.wait_until_idle()?;
            // A disturbed run may also have failed for it, as when the GPU's memory was taken.
            let (output, disturbance) = watch(command, &self.args.amd_processes)?;
            let Some(disturbance) = disturbance else { return output };
            eprintln!("run discarded: {disturbance}");
            self.settling = self.args.idle_secs;
        }
        bail!(Busy(format!("each of {} attempts was disturbed", self.args.max_attempts)))
    }

    fn wait_until_idle(&mut self) -> Result<()> {
        loop {
            if let Some(disturbance) = machine::disturbance(0, &self.args.amd_processes)? {
                self.settling = self.args.idle_secs;
                self.wait(disturbance)?;
            } else if self.settling > 0 {
                self.settling -= 1;
                thread::sleep(SECOND);
            } else {
                return Ok(());
            }
        }
    }

    fn wait(&mut self, reason: String) -> Result<()> {
        if self.waited >= self.args.max_wait {
            bail!(Busy(format!("{reason}, and --max-wait is spent")));
        }
        if reason != self.waiting_for {
            eprintln!("waiting: {reason}");
            self.waiting_for = reason;
        }
        self.waited += 1;
        thread::sleep(SECOND);
        Ok(())
    }
}

/// Runs the command to its end, looking at the machine each second and once more after it.
fn watch(command: &mut Command, amd_processes: &Path) -> Result<(Result<String>, Option<String>)> {
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        scope.spawn(move || sender.send(process::read(command)));
        let mut disturbance = None;
        loop {
            let received = receiver.recv_timeout(SECOND);
            disturbance = disturbance.or(machine::disturbance(1, amd_processes)?);
            match received {
                Ok(output) => return Ok((output, disturbance)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(error) => return Err(error.into()),
            }
        }
    })
}
