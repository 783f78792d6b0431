//! The two settings under comparison, and the commands that run them.

use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;

use celer_env_config::Environment;

/// Variables and flags, written as in a shell: `NAME=1 --flag value`.
#[derive(Clone)]
pub(super) struct Arm {
    variables: Vec<(String, String)>,
    flags: Vec<String>,
}

impl FromStr for Arm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut arm = Self { variables: Vec::new(), flags: Vec::new() };
        for word in text.split_whitespace() {
            match word.split_once('=') {
                Some((name, value)) if !name.starts_with('-') => {
                    arm.variables.push((name.into(), value.into()))
                }
                _ => arm.flags.push(word.into()),
            }
        }
        // A variable that celer ignores would have the default measured against itself.
        let environment = Environment::from_pairs(arm.variables.clone());
        environment.warnings().first().cloned().map_or(Ok(arm), Err)
    }
}

impl fmt::Display for Arm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let variables = self.variables.iter().map(|(name, value)| format!("{name}={value}"));
        let text = variables.chain(self.flags.iter().cloned()).collect::<Vec<_>>().join(" ");
        f.write_str(if text.is_empty() { "the defaults" } else { &text })
    }
}

pub(super) struct Arms<'a> {
    pub(super) celer: PathBuf,
    pub(super) arms: [&'a Arm; 2],
    pub(super) common: &'a [String],
}

impl Arms<'_> {
    /// A celer command under one side's setting.
    pub(super) fn command(&self, side: usize, subcommand: &str) -> Command {
        let mut command = Command::new(&self.celer);
        // A variable that only the other arm sets is at its default here, whatever the shell exports.
        for (name, _) in &self.arms[1 - side].variables {
            command.env_remove(name);
        }
        let arm = self.arms[side];
        command.envs(arm.variables.clone()).arg(subcommand).args(self.common).args(&arm.flags);
        command
    }
}
