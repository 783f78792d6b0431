//! `celer logit-trace`: the model's logits at each position of a given text.

mod compare;
mod dump;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use celer::{Loader, Settings};

use self::dump::Dump;
use crate::adapters::with_sole_adapter;
use crate::args::{LoadArgs, count};
use crate::files::read_text;
use crate::formats::trace::{self, Row};
use crate::inputs::Inputs;
use crate::model_arg::{MODEL_FLAG_HELP, MODEL_HELP};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("input").required(true)))]
pub(crate) struct Args {
    #[arg(value_name = "MODEL", help = MODEL_HELP, required_unless_present_any = ["model", "compare"])]
    by_position: Option<PathBuf>,
    #[arg(short, long, help = MODEL_FLAG_HELP, conflicts_with = "by_position")]
    model: Option<PathBuf>,
    /// A text file, which gets a start token if the tokenizer adds one
    #[arg(long, value_name = "FILE", group = "input")]
    text: Option<PathBuf>,
    /// Token ids, such as 1,2,3
    #[arg(long, value_delimiter = ',', group = "input")]
    ids: Vec<u32>,
    /// Tokens a step
    #[arg(long, value_name = "W", default_value = "256", value_parser = count())]
    width: usize,
    /// Trace only the first N tokens
    #[arg(short = 'n', long, value_name = "N", value_parser = count())]
    max_tokens: Option<usize>,
    /// How many of the best tokens each row lists
    #[arg(long, value_name = "K", default_value = "8", value_parser = count())]
    top_k: usize,
    /// Also write all the logits, as safetensors
    #[arg(long, value_name = "FILE")]
    dump: Option<PathBuf>,
    /// Compare a reference trace or dump with a candidate
    #[arg(long, num_args = 2, value_names = ["A", "B"], group = "input", conflicts_with_all = ["model", "by_position", "dump"])]
    #[arg(action = clap::ArgAction::Set)]
    compare: Vec<PathBuf>,
    /// For --compare: a position is decided where the reference's best logit leads by this much
    #[arg(long, value_name = "GAP", default_value = "2")]
    decided: f32,
    #[command(flatten)]
    load: LoadArgs,
}

pub(crate) fn run(args: Args, settings: Settings) -> Result<()> {
    let Some(model) = args.model.as_ref().or(args.by_position.as_ref()) else {
        return compare::run(&args.compare[0], &args.compare[1], args.decided);
    };
    let text = args.text.as_deref().map(read_text).transpose()?;
    let mut options = with_sole_adapter(args.load.options(settings))?;
    options.score_width = args.width;
    if let Some(dump) = &args.dump {
        let inputs = Inputs::of_model(model, &options)?.and_file(args.text.as_deref());
        inputs.protect_from("--dump", dump, Dump::is_at(dump))?;
    }
    let loader = Loader::open(model, options)?;
    ensure!(loader.generates(), "the model embeds or reranks, so it has no logits to trace");
    let mut tokens = match text {
        Some(text) => loader.prompter()?.text(&text)?.prompt,
        None => args.ids,
    };
    tokens.truncate(args.max_tokens.unwrap_or(usize::MAX));
    let (length, context) = (tokens.len(), loader.context());
    ensure!(length > 0, "the text is empty; give at least one token");
    ensure!(
        length <= context,
        "{length} tokens don't fit a context of {context}; take fewer with --max-tokens"
    );

    let device = format!("{}: {}", loader.device().backend_name(), loader.device().describe());
    let mut lines = trace::header(&model.to_string_lossy(), &device, length);
    let mut dump = args.dump.map(|path| Dump::create(path, &tokens, loader.vocab())).transpose()?;
    loader.for_length(length).engine()?.score(&[&tokens], args.width, |_, position, logits| {
        if let Some(&target) = tokens.get(position + 1) {
            lines += &Row::new(&logits, target, args.top_k).line(position);
        }
        if let Some(dump) = &mut dump {
            dump.push(&logits)?;
        }
        Ok(())
    })?;
    // The dump comes first, so that a reader who closes the pipe does not cost it.
    if let Some(dump) = dump {
        dump.finish()?;
    }
    out!("{lines}")
}
