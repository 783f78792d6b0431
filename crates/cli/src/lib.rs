//! The `celer` command, as a library.
//!
//! A program that registers a model or an op through `celer::plugin` gets every subcommand for it, from `generate` to
//! `serve` and `doctor`, by calling [`main`]:
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     celer_cli::main()
//! }
//! ```

#[macro_use]
mod output;

mod adapters;
mod api_keys;
mod args;
mod batch;
mod bench;
mod cache;
mod chat;
mod conversation;
mod doctor;
mod embed;
mod env;
mod files;
pub mod formats;
mod generate;
mod input;
mod inputs;
mod inspect;
mod lines;
mod log;
mod model_arg;
mod peers;
mod printer;
mod quantize;
mod reply;
mod request_file;
mod run;
mod serve;
mod stop;
mod template;
mod trace;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use celer::Settings;
use clap::{CommandFactory, Parser};

use crate::output::{BadUsage, ClosedPipe};
use crate::peers::Translation;

const EXAMPLES: &str = "\
Examples:
  celer run HuggingFaceTB/SmolLM2-360M-Instruct     Download a small model, and chat with it
  celer run smollm2-360m \"Why is the sky blue?\"     One reply, from a model in the cache
  git diff | celer run smollm2-360m \"Sum this up\"   Piped input goes before the prompt
  celer run hf.co/unsloth/Qwen3-4B-GGUF:Q4_K_M      A GGUF file from Hugging Face
  celer serve smollm2-360m                          The APIs and a chat page, at http://127.0.0.1:8080

`celer COMMAND --help` lists a command's flags.";

/// Runs Hugging Face and MLX language models on GPUs and CPUs.
#[derive(Parser)]
#[command(name = "celer", version, after_help = EXAMPLES)]
enum Command {
    /// Answer a prompt or piped input, or else chat
    Run(run::Args),
    /// Stream one reply
    Generate(generate::Args),
    /// Hold a conversation in the terminal
    Chat(chat::Args),
    /// Print an embedding for each line of text
    Embed(embed::Args),
    /// Answer a file of requests in OpenAI's batch format
    Batch(batch::Args),
    /// Serve the OpenAI, Anthropic, Ollama and llama-server APIs, and a chat page
    Serve(serve::Args),
    /// Write a quantized copy of a model, which mlx-lm loads too
    Quantize(quantize::Args),
    /// Show a model's size, from its config alone
    #[command(alias = "show")]
    Inspect(inspect::Args),
    /// Print the prompt that a model's chat template renders
    Template(template::Args),
    /// Print the logits at each position of a text, or compare two such traces
    LogitTrace(trace::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// List the backends, and check the chosen one's kernels
    Doctor(doctor::Args),
    /// Show the environment variables that are set
    Env(env::Args),
    /// Download a model into the Hugging Face cache, or check and update it, and print its path
    Pull {
        /// [hf.co/]owner/name[:TYPE][@revision], or a short name from `celer list`
        model: String,
    },
    /// List the models in the Hugging Face cache and in Ollama's store
    #[command(alias = "ls")]
    List,
    /// Delete a model, or one revision or GGUF type of it, from the Hugging Face cache
    Rm {
        /// owner/name[:TYPE][@revision], which needs no owner if only one cached model has the name
        model: String,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

impl Command {
    fn run(self, settings: Settings, notes: &[String]) -> Result<()> {
        match self {
            Self::Run(args) => run::run(args, settings),
            Self::Generate(args) => generate::run(args, settings),
            Self::Chat(args) => chat::run(args, settings),
            Self::Embed(args) => embed::run(args, settings),
            Self::Batch(args) => batch::run(args, settings),
            Self::Serve(args) => serve::run(args, settings, notes),
            Self::Quantize(args) => quantize::run(args, &settings),
            Self::Inspect(args) => inspect::run(args, settings),
            Self::Template(args) => template::run(args, &settings),
            Self::LogitTrace(args) => trace::run(args, settings),
            Self::Bench(args) => bench::run(args, settings),
            Self::Doctor(args) => doctor::run(args, settings),
            Self::Env(args) => env::run(&args),
            Self::Pull { model } => cache::pull(&model, &settings),
            Self::List => cache::list(&settings),
            Self::Rm { model } => cache::remove(&model, &settings),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "celer", &mut script);
                out!("{}", String::from_utf8_lossy(&script))
            }
        }
    }
}

/// Runs the command that the process's arguments name, and returns its exit status.
///
/// Results go to stdout and notices to stderr. It takes over the process: it installs a `tracing` subscriber and signal
/// handlers, and it exits at once for `--help` or for arguments that it can't parse.
pub fn main() -> ExitCode {
    main_with(std::env::args_os()).into()
}

/// Like [`main`], with these arguments in place of the process's. The first is the program's name.
pub fn main_with(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    match parse_and_run(Vec::from_iter(arguments)) {
        Err(error) if !error.is::<ClosedPipe>() => {
            notice!("error: {error:#}");
            if error.is::<BadUsage>() { 2 } else { 1 }
        }
        _ => 0,
    }
}

fn parse_and_run(arguments: Vec<OsString>) -> Result<()> {
    let Translation { words, notes } = peers::translate(Command::command(), arguments)?;
    let command = Command::parse_from(words);
    let settings = Settings::from_env();
    if !matches!(command, Command::Serve(_)) {
        log::install(settings.log);
        notes.iter().for_each(|note| tracing::info!("{note}"));
    }
    command.run(settings, &notes)
}
