//! The flag that names LoRA adapters.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use celer::LoadOptions;
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::output::bad_usage;

const FLAG: &str = "adapter";

#[derive(Default)]
pub(crate) struct AdapterArgs {
    for_every_request: Option<PathBuf>,
    named: Vec<(String, PathBuf)>,
}

impl AdapterArgs {
    pub(crate) fn add_to(&self, options: &mut LoadOptions) {
        options.adapter = self.for_every_request.clone();
        options.adapters = self.named.clone();
    }
}

/// For a command that has no way to choose among adapters. If there is just one, it is applied, with a name or without.
pub(crate) fn with_sole_adapter(mut options: LoadOptions) -> Result<LoadOptions> {
    if usize::from(options.adapter.is_some()) + options.adapters.len() > 1 {
        return Err(bad_usage(
            "this command takes one --adapter; only `serve`, `batch` and `bench` take several",
        ));
    }
    options.adapter = options.adapter.or(options.adapters.pop().map(|(_, folder)| folder));
    Ok(options)
}

/// One value of the flag.
#[derive(Clone)]
struct AdapterArg {
    name: Option<String>,
    folder: PathBuf,
}

impl AdapterArg {
    /// Training runs are often saved in folders such as `lr=1e-4`, so a path that exists is never split.
    fn parse(value: PathBuf) -> Result<Self> {
        let Some((name, folder)) =
            value.to_str().and_then(|text| text.split_once('=')).filter(|_| !value.exists())
        else {
            return Ok(Self { name: None, folder: value });
        };
        ensure!(!name.trim().is_empty(), "the name before `=` is empty");
        ensure!(!folder.is_empty(), "the folder after `=` is empty");
        ensure!(
            Path::new(folder).exists(),
            "there is no such folder, and no folder `{folder}` to name `{name}`"
        );
        Ok(Self { name: Some(name.into()), folder: folder.into() })
    }
}

// These are not derived, because only the values that have a name may be repeated.
impl clap::Args for AdapterArgs {
    fn augment_args(command: Command) -> Command {
        let help = "A PEFT or mlx-lm LoRA folder, for every request. `serve`, `batch` and `bench` also take any number \
                    as NAME=DIR, and each request chooses one by its name";
        let flag = Arg::new(FLAG).long(FLAG).value_name("[NAME=]DIR").help(help).action(ArgAction::Append);
        command.arg(flag.value_parser(PathBufValueParser::new().try_map(AdapterArg::parse)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for AdapterArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let conflict = |message: &str| Err(clap::Error::raw(ErrorKind::ArgumentConflict, message));
        let mut args = Self::default();
        for AdapterArg { name, folder } in matches.get_many(FLAG).into_iter().flatten().cloned() {
            match name {
                None if args.for_every_request.is_some() => {
                    return conflict(
                        "only one --adapter can apply to every request; give the others as NAME=DIR",
                    );
                }
                None => args.for_every_request = Some(folder),
                Some(name) if args.named.iter().any(|(other, _)| *other == name) => {
                    return conflict(&format!(
                        "two adapters are named `{name}`; give each a name of its own"
                    ));
                }
                Some(name) => args.named.push((name, folder)),
            }
        }
        Ok(args)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
