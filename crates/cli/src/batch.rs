//! `celer batch`: a file of requests in OpenAI's batch format.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use celer::{Catalog, CatalogOptions, Settings};
use celer_server::batch::{Batch, Totals};
use celer_server::{ImageHost, Options};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::args::{DraftArgs, LoadArgs, SamplingArgs, VisionArgs, count, parse_size, sequences};
use crate::input;
use crate::inputs::Inputs;
use crate::model_arg::LeadingModelArg;
use crate::output::bad_usage;
use crate::serve::SCORE_WIDTH;

const EXAMPLE: &str = r#"Each line of the input is a request, such as:
  {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Hi"}]}}

If a run is stopped, the same command goes on from where it was."#;

#[derive(clap::Args)]
#[command(after_help = EXAMPLE, override_usage = "celer batch [OPTIONS] <MODEL> <IN.jsonl> --output <OUT.jsonl>")]
pub(crate) struct Args {
    #[command(flatten)]
    model: LeadingModelArg,
    /// The requests, or - for stdin
    #[arg(value_name = "IN.jsonl")]
    requests: Option<OsString>,
    /// The requests, as a flag
    #[arg(short, long, value_name = "IN.jsonl")]
    input_file: Option<OsString>,
    /// The results, a row for each request. Those that it has already are not run again
    #[arg(short, long, value_name = "OUT.jsonl")]
    output: PathBuf,
    /// Replies that run at once
    #[arg(long, value_name = "N", default_value_t = Options::new("").parallel, value_parser = sequences())]
    parallel: usize,
    /// The most tokens in any reply [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N", value_parser = count())]
    max_tokens: Option<usize>,
    /// Another name that the model answers to, and that the results give it. May be repeated
    #[arg(short, long, value_name = "NAME")]
    alias: Vec<String>,
    /// Fetch pictures whose URLs name these hosts, such as images.example.com
    #[arg(long, value_name = "HOST,...", value_delimiter = ',')]
    allow_image_host: Vec<ImageHost>,
    /// Memory for requests beside the model and its cache [default: as for `serve`]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    request_memory: Option<u64>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    vision: VisionArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    load: LoadArgs,
}

pub(crate) fn run(args: Args, settings: Settings) -> Result<()> {
    args.sampling.check()?;
    let (model, files) = args.model.split(args.requests)?;
    let requests = input_path(files.into_iter().chain(args.input_file).collect())?;
    if args.output == Path::new(input::DASH) {
        return Err(bad_usage("the output must be a file, from which another run can go on"));
    }
    let mut load = args.load.options(settings);
    load.sequences = args.parallel;
    load.prefix_cache = true;
    load.score_width = SCORE_WIDTH;
    load.image_tokens = args.vision.image_tokens;
    load.speculation = args.draft.speculation(load.synthetic);
    // The batch itself refuses every existing file but its own earlier output.
    Inputs::of_model(&model, &load)?.and_file(Some(&requests)).protect_from(
        "--output",
        &args.output,
        true,
    )?;

    let batch = Batch::open(&requests, &args.output)?;
    let mut totals = batch.totals();
    if totals.done > 0 {
        tracing::info!(
            "{} has the rows of {} of the {} lines already",
            args.output.display(),
            totals.done,
            totals.lines
        );
    }
    if totals.done < totals.lines {
        let mut options = Options::new("");
        options.parallel = args.parallel;
        options.max_tokens = args.max_tokens.unwrap_or(usize::MAX);
        options.stop_loops = !args.sampling.has_temperature();
        options.image_hosts = args.allow_image_host;
        options.request_memory = args.request_memory;
        let mut catalog = CatalogOptions::new(load);
        catalog.aliases = args.alias;
        catalog.adjust = Arc::new(move |prompter| prompter.sampling = args.sampling.over(&prompter.sampling));
        let catalog = Catalog::of(&[model], catalog)?;
        let bar = progress_bar(totals)?;
        totals = batch.run_catalog(catalog, options, move |totals| bar.set_position(totals.done))?;
    }
    report(totals, &args.output);
    Ok(())
}

/// A missing file is reported before the model is downloaded.
fn input_path(given: Vec<OsString>) -> Result<PathBuf> {
    let [path] = <[_; 1]>::try_from(given).map_err(|_| {
        bad_usage("give a model and one file of requests, as in `celer batch MODEL IN.jsonl -o OUT.jsonl`")
    })?;
    let path = PathBuf::from(if path == input::DASH { "/dev/stdin".into() } else { path });
    path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(path)
}

fn progress_bar(Totals { lines, done, .. }: Totals) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("answering {wide_bar} {pos} of {len}, {eta} left")?;
    let bar =
        ProgressBar::new(lines).with_position(done).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.reset_eta();
    Ok(bar)
}

fn report(Totals { lines, failed, .. }: Totals, output: &Path) {
    let output = output.display();
    match (lines, failed) {
        (0, _) => tracing::warn!("the input has no requests"),
        (_, 0) => tracing::info!("every line is answered in {output}"),
        _ => tracing::warn!(
            "{failed} of the {lines} lines failed; the `error` of their rows in {output} says why"
        ),
    }
}
