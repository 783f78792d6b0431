//! `celer serve`: the HTTP server.

use std::ffi::OsString;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use celer::{Loader, Model, Settings};
use celer_server::{ApiKey, Options, Origin, Server};

use crate::args::{DraftArgs, LoadArgs, ModelArg, SamplingArgs, count, count_or_zero, sequences};
use crate::files;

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
    /// The model's name in the API [default: its repository or its folder]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// Require one of these keys on every route but /health
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    api_key: Vec<ApiKey>,
    /// More keys, one a line, which keeps them out of the process list
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Let pages of these sites call the server, such as http://localhost:3000, or * for all
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',')]
    allow_origin: Vec<Origin>,
    /// Replies that run at once. Also spelled -np
    #[arg(long, value_name = "N", default_value_t = defaults().parallel, value_parser = sequences())]
    parallel: usize,
    /// Replies that may wait beyond those; more are refused with a 429
    #[arg(long, value_name = "N", default_value_t = defaults().queue, value_parser = count_or_zero())]
    queue: usize,
    /// The most tokens in any reply [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N", visible_alias = "n-predict", value_parser = count())]
    max_tokens: Option<usize>,
    /// How long running requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = defaults().drain_timeout.as_secs())]
    drain_timeout: u64,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    load: LoadArgs,
}

fn defaults() -> Options {
    Options::new("")
}

/// The process's arguments, with llama-server's `-np` spelled out, since clap would read it as `-n p`.
pub(crate) fn arguments() -> impl Iterator<Item = OsString> {
    let serves = std::env::args_os().nth(1).is_some_and(|command| command == "serve");
    std::env::args_os().map(move |word| if serves && word == "-np" { "--parallel".into() } else { word })
}

pub(crate) fn run(args: Args, settings: Settings) -> Result<()> {
    args.sampling.check()?;
    let mut options = Options::new(args.alias.unwrap_or_else(|| name_of(&args.model.path)));
    options.api_keys = args.api_key;
    options.api_keys.extend(args.api_key_file.as_deref().map(read_keys).transpose()?.unwrap_or_default());
    options.origins = args.allow_origin;
    (options.parallel, options.queue) = (args.parallel, args.queue);
    options.max_tokens = args.max_tokens.unwrap_or(usize::MAX);
    options.drain_timeout = Duration::from_secs(args.drain_timeout);

    // Before the model loads, so that a port in use is reported at once.
    let (host, port) = (args.host.trim_matches(['[', ']']), args.port);
    let listener = TcpListener::bind((host, port))
        .with_context(|| format!("can't listen on {host} port {port}; choose another --host or --port"))?;

    let mut load = args.load.options(settings);
    (load.sequences, load.prefix_cache, load.speculation) = (args.parallel, true, args.draft.speculation());
    let loader = Loader::open(&args.model.path, load)?;
    let mut prompter = loader.prompter()?;
    prompter.sampling = args.sampling.over(&prompter.sampling);
    prompter.tokens(vec![0]).check(usize::MAX, loader.vocab())?;
    if prompter.template.is_none() {
        tracing::warn!("the model has no chat template, so only the completion routes will work");
    }
    Server::new(Model::start(prompter, loader.engine()?)?, listener, options)?.run()
}

/// A folder goes by its own name, so that clients don't learn where it is.
fn name_of(model: &Path) -> String {
    let folder = model.exists().then(|| std::path::absolute(model).ok()).flatten();
    let name = folder.as_deref().and_then(Path::file_name).unwrap_or(model.as_os_str());
    name.to_string_lossy().into_owned()
}

fn read_keys(path: &Path) -> Result<Vec<ApiKey>> {
    let read = || {
        let text = files::read_text(path)?;
        let lines = text.lines().map(str::trim);
        let keys = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(str::parse);
        let keys = keys.collect::<Result<Vec<_>>>()?;
        ensure!(!keys.is_empty(), "it holds none");
        Ok(keys)
    };
    read().with_context(|| format!("can't read API keys from {}", path.display()))
}
