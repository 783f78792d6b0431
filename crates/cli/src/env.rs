//! `celer env`: the environment variables and their values.

use anyhow::Result;
use celer_env_config::Environment;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also list the variables that are not set
    #[arg(short, long)]
    all: bool,
    /// Print every variable as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut variables = Environment::current().describe();
    if args.json {
        return outln!("{}", serde_json::to_string(&variables)?);
    }
    if !args.all {
        let all = variables.0.len();
        variables.0.retain(|variable| variable.is_set);
        tracing::info!(
            "{} of celer's {all} variables are set; `celer env --all` lists the rest",
            variables.0.len()
        );
    }
    out!("{variables}")
}
