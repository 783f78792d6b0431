//! A command's model, which is given by position or with `-m`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::output::bad_usage;

pub(crate) const MODEL_HELP: &str = "A Hugging Face [hf.co/]owner/name[:TYPE][@revision], a short name from `celer list`, \
                                     a folder, a GGUF file, or ollama:NAME[:TAG]";
pub(crate) const MODEL_FLAG_HELP: &str = "The model, as a flag";

/// For a command that takes nothing else by position.
pub(crate) struct ModelArg {
    pub(crate) path: PathBuf,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Spellings {
    #[arg(value_name = "MODEL", help = MODEL_HELP)]
    by_position: Option<PathBuf>,
    #[arg(short, long, help = MODEL_FLAG_HELP)]
    model: Option<PathBuf>,
}

impl Args for ModelArg {
    fn augment_args(command: Command) -> Command {
        Spellings::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Spellings::augment_args_for_update(command)
    }
}

impl FromArgMatches for ModelArg {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let Spellings { by_position, model } = Spellings::from_arg_matches(matches)?;
        Ok(Self { path: model.or(by_position).unwrap_or_default() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

/// For a command that takes more by position. With `-m`, what is in the model's place is the first of those.
#[derive(Args)]
#[group(required = true)]
pub(crate) struct LeadingModelArg {
    #[arg(value_name = "MODEL", help = MODEL_HELP)]
    first: Option<OsString>,
    #[arg(short, long, help = MODEL_FLAG_HELP)]
    model: Option<PathBuf>,
}

impl LeadingModelArg {
    /// The model, and all the other words that were given by position.
    pub(crate) fn split(self, rest: impl IntoIterator<Item = OsString>) -> Result<(PathBuf, Vec<OsString>)> {
        let mut words = self.first.into_iter().chain(rest);
        let model = self.model.or_else(|| words.next().map(PathBuf::from));
        Ok((model.ok_or_else(|| bad_usage("no model is given"))?, words.collect()))
    }
}
