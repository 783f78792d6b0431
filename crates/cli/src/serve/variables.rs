//! Joins the flags that the environment gives to those of the command line, which outrank them.

use std::ffi::OsString;
use std::marker::PhantomData;

use anyhow::Result;
use celer_env_config::FlagSetting;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, FromArgMatches};

use crate::output::bad_usage;

/// The flags `T` as the command line has them. They can be read only once the environment is known.
pub(crate) struct WithVariables<T> {
    given: ArgMatches,
    flags: PhantomData<T>,
}

impl<T: clap::Args> WithVariables<T> {
    /// `positional` is the id of an argument that gives the same thing as the flag with the id beside it.
    pub(super) fn resolve(&self, variables: &[FlagSetting], positional: (&str, &str)) -> Result<T> {
        let mut command = T::augment_args(Command::new("serve").no_binary_name(true));
        command.build();
        let is_given = |arg: &Arg| {
            let id = arg.get_id().as_str();
            let on_the_line = |id| {
                self.given.try_contains_id(id).is_ok()
                    && self.given.value_source(id) == Some(ValueSource::CommandLine)
            };
            on_the_line(id) || id == positional.1 && on_the_line(positional.0)
        };
        let is_outranked = |arg: &Arg| {
            let conflict = |a: &Arg, b: &Arg| command.get_arg_conflicts_with(a).contains(&b);
            command.get_arguments().any(|other| {
                is_given(other) && (other == arg || conflict(other, arg) || conflict(arg, other))
            })
        };

        let mut words = Vec::new();
        for FlagSetting { variable, flag, values, .. } in variables {
            let arg = command.get_arguments().find(|arg| arg.get_long() == Some(flag));
            let Some(arg) = arg.filter(|arg| !is_outranked(arg)) else { continue };
            let own = spelled(arg, values.iter().cloned());
            if let Err(error) = command.clone().try_get_matches_from(&own)
                && error.kind() != clap::error::ErrorKind::MissingRequiredArgument
            {
                return Err(bad_usage(format!("{variable} has an {}", first_paragraph(&error))));
            }
            words.extend(own);
        }
        let (by_position, by_name): (Vec<_>, Vec<_>) =
            command.get_arguments().filter(|arg| is_given(arg)).partition(|arg| arg.is_positional());
        let again = |arg: &&Arg| {
            spelled(arg, self.given.get_raw(arg.get_id().as_str()).into_iter().flatten().map(OsString::from))
        };
        words.extend(by_name.iter().flat_map(again));
        words.push("--".into());
        words.extend(by_position.iter().flat_map(again));
        let flags =
            command.clone().try_get_matches_from(words).and_then(|matches| T::from_arg_matches(&matches));
        flags.map_err(|error| {
            bad_usage(format!("with the CELER_* variables that are set, {}", first_paragraph(&error)))
        })
    }
}

/// The words that give an argument these values.
fn spelled(arg: &Arg, values: impl Iterator<Item = OsString>) -> Vec<OsString> {
    match arg.get_long() {
        None => values.collect(),
        Some(flag) if !arg.get_action().takes_values() => vec![format!("--{flag}").into()],
        Some(flag) => values.map(|value| OsString::from_iter([format!("--{flag}=").into(), value])).collect(),
    }
}

/// clap's complaint, without its label and its usage.
fn first_paragraph(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraph = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    Vec::from_iter(paragraph.lines().map(str::trim)).join(" ")
}

impl<T: clap::Args> clap::Args for WithVariables<T> {
    fn augment_args(command: Command) -> Command {
        T::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        T::augment_args_for_update(command)
    }
}

impl<T: FromArgMatches> FromArgMatches for WithVariables<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        // What is wrong with the command line alone is not blamed on the variables.
        T::from_arg_matches(matches)?;
        Ok(Self { given: matches.clone(), flags: PhantomData })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.given = matches.clone();
        Ok(())
    }
}
