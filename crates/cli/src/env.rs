//! `celer env`: the environment variables and their values.

use anyhow::Result;
use celer_env_config::Environment;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let variables = Environment::current().describe();
    if args.json { outln!("{}", serde_json::to_string(&variables)?) } else { out!("{variables}") }
}
