//! `celer embed`: an embedding for each line of a file of any length.

use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use anyhow::{Result, anyhow, bail};
use celer::{EmbedOptions, Input, Loader, Model, PendingTexts, Settings, Task, TooLong};
use serde::Serialize;

use crate::adapters::with_sole_adapter;
use crate::args::{LoadArgs, ModelArg, count};
use crate::lines::Lines;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The texts, one a line [default: stdin]
    #[arg(short, long, value_name = "FILE", default_value = "-", hide_default_value = true)]
    file: PathBuf,
    /// Put one of the model's own prompts, such as `query`, before each text
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// Keep the first N values of each embedding, and scale them to length one
    #[arg(long, value_name = "N", value_parser = count())]
    dimensions: Option<usize>,
    /// Cut a text that is past the model's limit, which is otherwise an error
    #[arg(long)]
    truncate: bool,
    #[command(flatten)]
    load: LoadArgs,
}

#[derive(Serialize)]
struct Row {
    index: usize,
    embedding: Vec<f32>,
    tokens: usize,
}

pub(crate) fn run(args: Args, settings: Settings) -> Result<()> {
    let lines = Lines::open(&args.file)?;
    let loader = Loader::open(&args.model.path, with_sole_adapter(args.load.options(settings))?)?;
    let prompter = loader.prompter()?;
    let advice =
        if loader.generates() { "; `--task embed` takes its state at a text's last token" } else { "" };
    prompter.require(Task::Embed).map_err(|error| anyhow!("{error}{advice}"))?;
    let model = Model::start(prompter, loader.engine()?)?;
    let mut options = EmbedOptions::default();
    options.prompt_name = args.prompt_name;
    options.dimensions = args.dimensions;
    options.truncate = args.truncate;

    // One thread reads and tokenizes the next lines while the model works and this one prints.
    let (sender, batches) = mpsc::sync_channel(1);
    let reader = thread::spawn(move || start_batches(lines, &model, &options, &sender));
    let mut indexes = 0..;
    for batch in batches {
        let results = batch.wait()?;
        let mut text = String::new();
        for ((embedding, tokens), index) in results.vectors.into_iter().zip(results.lengths).zip(&mut indexes)
        {
            text += &serde_json::to_string(&Row { index, embedding, tokens })?;
            text.push('\n');
        }
        out!("{text}")?;
    }
    reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Starts every line up to the first that is at fault.
fn start_batches(
    mut lines: Lines,
    model: &Model,
    options: &EmbedOptions,
    batches: &SyncSender<PendingTexts>,
) -> Result<()> {
    let start = |inputs: &[Input]| {
        _ = batches.send(model.start_texts(model.prepare_embed(inputs, options)?));
        anyhow::Ok(())
    };
    while let Some((first_number, texts)) = lines.next_batch()? {
        let inputs = Vec::from_iter(texts.iter().map(|text| Input::Text(text)));
        let Err(error) = start(&inputs) else { continue };
        let too_long = error.downcast::<TooLong>()?;
        if too_long.index > 0 {
            start(&inputs[..too_long.index])?;
        }
        bail!(
            "line {} {}; shorten it, or pass --truncate",
            first_number + too_long.index,
            too_long.complaint()
        );
    }
    Ok(())
}
