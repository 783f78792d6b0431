//! The tables of docs/environment-variables.md, made from the declarations.

use std::fs;

use anyhow::{Context, Result};
use celer_env_config::{Stability, VARIABLES, Variable};

use crate::workspace::Workspace;

pub(crate) const PATH: &str = "docs/environment-variables.md";
const BEGIN: &str =
    "<!-- Begin generated: edit crates/env-config, then run `cargo xtask verify-env --write`. -->";
const END: &str = "<!-- End generated. -->";

/// The page as it should be: its own prose around fresh tables.
pub(crate) fn fresh(workspace: &Workspace) -> Result<String> {
    let page = &workspace.source(PATH).with_context(|| format!("{PATH} is missing"))?.text;
    let (before, rest) =
        page.split_once(BEGIN).with_context(|| format!("the page lacks the line {BEGIN}"))?;
    let (_, after) = rest.split_once(END).with_context(|| format!("the page lacks the line {END}"))?;
    let tables: String = VARIABLES.chunk_by(|a, b| a.group == b.group).map(table).collect();
    Ok(format!("{before}{BEGIN}\n{tables}\n{END}{after}"))
}

pub(crate) fn rewrite(workspace: &Workspace) -> Result<()> {
    fs::write(workspace.root.join(PATH), fresh(workspace)?).with_context(|| format!("cannot write {PATH}"))
}

fn table(group: &[Variable]) -> String {
    let rows: String = group.iter().map(row).collect();
    let title = group[0].group.title();
    format!("\n## {title} variables\n\n| Variable | Values | Default | Purpose |\n|---|---|---|---|\n{rows}")
}

fn row(variable: &Variable) -> String {
    let mut purpose = variable.purpose.to_owned();
    if variable.stability != Stability::Stable {
        purpose = format!("**{:?}.** {purpose}", variable.stability);
    }
    if let Err(reason) = variable.field() {
        purpose += &format!(" **No effect:** {reason}.");
    }
    let cells = [format!("`{}`", variable.name), variable.values(), variable.default.into(), purpose];
    format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
}
