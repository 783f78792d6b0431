//! Answers a file of requests in OpenAI's batch format, with no socket.
//!
//! ```no_run
//! use celer_server::Options;
//! use celer_server::batch::Batch;
//!
//! let batch = Batch::open("in.jsonl", "out.jsonl")?;
//! let mut options = Options::new("smollm2");
//! options.parallel = 8;
//! let totals = batch.run(celer::Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?, options, |_| ())?;
//! println!("{} of {} lines failed", totals.failed, totals.lines);
//! # anyhow::Ok(())
//! ```
//!
//! Each request goes through the server's own routes. The output file is the only record of progress: a row's `id` is a
//! hash of the line that it answers, so a later run can tell which lines are left, and whether the rows are its own.

mod client;
mod input;
mod lines;
mod output;
mod resume;
mod row;
mod window;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use celer::{Catalog, Model};
use tokio::runtime::Builder;

use self::client::Client;
use self::input::{Entries, Input};
use self::output::Output;
use self::resume::Answered;
use self::row::Row;
use self::window::Window;
use crate::Options;

/// Requests under way for each that runs, so that a place which comes free is taken in the very next step.
const REQUESTS_PER_SLOT: usize = 2;

/// An input file, and the output file that has the rows of its lines so far. No other batch can open that file.
pub struct Batch {
    entries: Entries,
    output: Output,
    answered: Answered,
    totals: Totals,
}

/// How far a batch has come, counting the rows of earlier runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The input's lines that are not blank.
    pub lines: u64,
    /// Those that have a row.
    pub done: u64,
    /// Those whose row is an error.
    pub failed: u64,
}

impl Batch {
    /// Reads both files, and creates the output if there is none. It needs no model, so call it before loading one.
    ///
    /// An output that holds anything but rows for this input is refused, and left as it is. Otherwise a torn last line
    /// is removed, as are error rows that no longer stand.
    pub fn open(input: impl AsRef<Path>, output: impl AsRef<Path>) -> Result<Self> {
        let (input_path, output_path) = (input.as_ref(), output.as_ref());
        let input = Input::open(input_path)?;
        let are_files = input_path.is_file() && output_path.is_file();
        ensure!(
            !(are_files && same_file::is_same_file(input_path, output_path)?),
            "the output {} is also the input; choose another file",
            output_path.display()
        );
        let mut output = Output::lock(output_path)?;
        let (answered, totals) = resume::reconcile(&input, &mut output)?;
        Ok(Self { entries: input.entries()?, output, answered, totals })
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Appends a row for each line that has none, as its reply ends, and calls `progress` after each.
    ///
    /// A line that is at fault gets an error row. An error here is the files' or the device's, and another run goes on
    /// from where this one stopped. It brings its own runtime, so call it from a plain thread.
    pub fn run(self, model: Model, options: Options, progress: impl FnMut(Totals)) -> Result<Totals> {
        self.run_catalog(Catalog::of_running(model, &options.name, &options.aliases)?, options, progress)
    }

    /// Like [`run`](Self::run), with each line's `model` choosing from a catalog.
    pub fn run_catalog(
        self,
        catalog: Catalog,
        mut options: Options,
        mut progress: impl FnMut(Totals),
    ) -> Result<Totals> {
        let Self { mut entries, mut output, answered, mut totals } = self;
        let width = options.parallel.saturating_mul(REQUESTS_PER_SLOT);
        options.queue = options.queue.max(width);
        let runtime =
            Builder::new_current_thread().enable_all().build().context("the runtime can't start")?;
        let mut window = Window::new(Client::new(catalog, options)?, width);
        let mut write = |row: Row| {
            output.append(&row)?;
            totals.done += 1;
            totals.failed += u64::from(row.is_error());
            progress(totals);
            anyhow::Ok(())
        };
        runtime.block_on(async {
            while let Some(entry) = entries.next()? {
                if answered.has(&entry.label) {
                    continue;
                }
                match entry.request {
                    Ok(request) => window.start(entry.label, request),
                    Err(fault) => write(Row::of_fault(entry.label, &fault))?,
                }
                while window.is_full()
                    && let Some(row) = window.next_row().await?
                {
                    write(row)?;
                }
            }
            while let Some(row) = window.next_row().await? {
                write(row)?;
            }
            anyhow::Ok(())
        })?;
        output.sync()?;
        Ok(totals)
    }
}
