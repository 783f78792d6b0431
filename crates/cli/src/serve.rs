//! `celer serve`: the HTTP server.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use celer::{Loader, Model, Settings, Task};
use celer_server::{ImageHost, Options, Origin, Server};

use crate::api_keys;
use crate::args::{
    DraftArgs, LoadArgs, ModelArg, SamplingArgs, VisionArgs, count, count_or_zero, parse_size, sequences,
};
use crate::output::bad_usage;

/// Tokens of a prompt that one step scores. Each takes a row of logits on the device.
const SCORE_WIDTH: usize = 128;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The model's name in the API [default: its repository or its folder]. Repeat it to answer to more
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
    /// Replies that run at once. Also spelled -np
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

pub(crate) fn run(args: Args, settings: Settings) -> Result<()> {
    args.sampling.check()?;
    let mut names = [args.alias, names_of(&args.model.path)].concat();
    let mut options = Options::new(names.remove(0));
    options.aliases = names;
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
    let loader = Loader::open(&args.model.path, load)?;
    let mut prompter = loader.prompter()?;
    prompter.sampling = args.sampling.over(&prompter.sampling);
    // A bias for a token that the model lacks would fail every request, so it is refused before the weights load.
    prompter.tokens(vec![0]).check(usize::MAX, loader.vocab())?;
    if prompter.template.is_none() && prompter.tasks() == [Task::Generate] {
        tracing::warn!(
            "the model has no chat template, so only the completion routes will work; give it one with --chat-template FILE"
        );
    }
    Server::new(Model::start(prompter, loader.engine()?)?, listener, options)?.run()
}

/// The names that the model has by itself. A folder goes first by its own, so that clients don't learn where it is.
fn names_of(model: &Path) -> Vec<String> {
    let given = model.to_string_lossy().into_owned();
    let mut names = Vec::new();
    if model.exists()
        && let Ok(folder) = std::path::absolute(model)
    {
        names.extend(folder.iter().next_back().map(|name| name.to_string_lossy().into_owned()));
        let is_file = folder.extension().is_some_and(|end| end == "gguf");
        let stem = folder.file_stem().map(|stem| stem.to_string_lossy().into_owned());
        names.extend(if is_file { stem } else { repository_of(&folder) });
        names.push(given);
    } else {
        names.push(given.clone());
        let whole = given.strip_prefix("ollama:").unwrap_or(&given);
        let shortened = whole.rmatch_indices([':', '@']).map(|(end, _)| &whole[..end]);
        names.extend([whole].into_iter().chain(shortened).filter(|&name| name != given).map(str::to_owned));
    }
    names
}

/// A folder is often kept under its owner's name, or is a snapshot in the hub's cache.
fn repository_of(folder: &Path) -> Option<String> {
    let parts = Vec::from_iter(folder.iter().map(|part| part.to_string_lossy()));
    match &parts[..] {
        [.., cached, snapshots, _commit] if snapshots == "snapshots" => {
            cached.strip_prefix("models--").map(|repository| repository.replacen("--", "/", 1))
        }
        [.., owner, name] => Some(format!("{owner}/{name}")),
        _ => None,
    }
}
