//! `celer serve`: the HTTP server.

mod variables;

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use celer::{Catalog, CatalogOptions, Settings};
use celer_server::{ImageHost, Options, Origin, Server};

use self::variables::WithVariables;
use crate::args::{
    DraftArgs, LoadArgs, SamplingArgs, VisionArgs, count, count_or_zero, parse_size, sequences,
};
use crate::output::bad_usage;
use crate::{api_keys, log};

/// Tokens of a prompt that one step scores. Each takes a row of logits on the device.
pub(crate) const SCORE_WIDTH: usize = 128;

const EXAMPLES: &str = "\
Examples:
  celer serve                                       Every model in the cache, each loaded on demand
  celer serve HuggingFaceTB/SmolLM2-360M-Instruct   One model, which is downloaded unless it is cached
  celer serve -m CHAT -m EMBEDDER -m RERANKER       Several models on one port
  celer serve MODEL --adapter sql=./sql-lora        An adapter that requests choose with \"model\": \"sql\"

Every flag also has a variable, such as CELER_PORT for --port. The flag outranks it.";

pub(crate) type Args = WithVariables<Flags>;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Flags {
    /// The models to serve [default: every one in the cache]
    #[arg(value_name = "MODEL")]
    models: Vec<PathBuf>,
    /// The same as a flag, which may be repeated
    #[arg(short, long, value_name = "MODEL")]
    model: Vec<PathBuf>,
    /// Memory for all loaded models and their caches [default: 90% of a GPU's free memory, or 75% of the host's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    model_memory: Option<u64>,
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The first model's name in the API [default: its repository or its folder]. Repeat it to answer to more
    #[arg(short, long, value_name = "NAME")]
    alias: Vec<String>,
    /// Require one of these keys on every route but /health. CELER_API_KEY gives more
    // Parsed later, since clap would print a key that is not valid.
    #[arg(long, value_name = "KEY,...")]
    api_key: Vec<String>,
    /// More keys, one a line, which keeps them out of the process list
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Let pages of these sites call the server, such as http://localhost:3000, or * for all
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',')]
    allow_origin: Vec<Origin>,
    /// Fetch pictures whose URLs name these hosts, such as images.example.com or 10.0.0.5:9000
    #[arg(long, value_name = "HOST,...", value_delimiter = ',')]
    allow_image_host: Vec<ImageHost>,
    /// Replies that each model runs at once. Also spelled -np
    #[arg(long, value_name = "N", default_value_t = defaults().parallel, value_parser = sequences())]
    parallel: usize,
    /// Replies that may wait beyond those; more are refused with a 429
    #[arg(long, value_name = "N", default_value_t = defaults().queue, value_parser = count_or_zero())]
    queue: usize,
    /// The most tokens in any reply [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N", visible_alias = "n-predict", value_parser = count())]
    max_tokens: Option<usize>,
    /// Memory for requests beside the model and its cache [default: 1G for each 64 of --parallel, and 1G for pictures,
    /// if it is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    request_memory: Option<u64>,
    /// How long running requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = defaults().drain_timeout.as_secs())]
    drain_timeout: u64,
    /// How the log on stderr is written
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: log::Format,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    vision: VisionArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    load: LoadArgs,
}

fn defaults() -> Options {
    Options::new("")
}

/// It installs a log of its own, in which the `notes` on its arguments come first.
pub(crate) fn run(args: Args, settings: Settings, notes: &[String]) -> Result<()> {
    let args = args.resolve(&settings.serve_flags, ("models", "model"))?;
    let _flush = log::install_queued(settings.log, args.log_format)?;
    notes.iter().for_each(|note| tracing::info!("{note}"));
    args.sampling.check()?;
    let mut options = defaults();
    options.stop_loops = !args.sampling.has_temperature();
    for list in &args.api_key {
        options
            .api_keys
            .extend(api_keys::from_list(list).context("--api-key is not valid").map_err(bad_usage)?);
    }
    if let Some(list) = &settings.api_key {
        options.api_keys.extend(api_keys::from_list(list.expose()).context("CELER_API_KEY is not valid")?);
    }
    if let Some(file) = &args.api_key_file {
        options.api_keys.extend(api_keys::from_file(file)?);
    }
    options.request_memory = args.request_memory;
    options.origins = args.allow_origin;
    options.image_hosts = args.allow_image_host;
    options.parallel = args.parallel;
    options.queue = args.queue;
    options.max_tokens = args.max_tokens.unwrap_or(usize::MAX);
    options.drain_timeout = Duration::from_secs(args.drain_timeout);

    // Before the model loads, so that a port in use is reported at once.
    let (host, port) = (args.host.trim_matches(['[', ']']), args.port);
    let listener = TcpListener::bind((host, port))
        .with_context(|| format!("can't listen on {host} port {port}; choose another --host or --port"))?;

    let mut load = args.load.options(settings);
    load.sequences = args.parallel;
    load.prefix_cache = true;
    load.score_width = SCORE_WIDTH;
    load.image_tokens = args.vision.image_tokens;
    load.warm_up = true;
    load.speculation = args.draft.speculation(load.synthetic);
    let mut catalog = CatalogOptions::new(load);
    catalog.aliases = args.alias;
    catalog.memory = args.model_memory;
    catalog.adjust = Arc::new(move |prompter| prompter.sampling = args.sampling.over(&prompter.sampling));
    let catalog = match &[args.models, args.model][..].concat()[..] {
        [] => Catalog::of_cache(catalog)?,
        models => Catalog::of(models, catalog)?,
    };
    Server::of_catalog(catalog, listener, options)?.run()
}
