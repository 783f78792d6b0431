//! The tables of docs/environment-variables.md, made from the declarations.

use std::fs;

use anyhow::{Context, Result};
use celer_env_config::{Effect, Read, Section, Stability, VARIABLES, Variable, rocm};

use crate::workspace::Workspace;

pub(crate) const PATH: &str = "docs/environment-variables.md";
const BEGIN: &str =
    "<!-- Begin generated: edit crates/env-config, then run `cargo xtask verify-env --write`. -->";
const END: &str = "<!-- End generated. -->";

const SERVER_PREFACE: &str = "
Each flag of [`celer serve`](commands.md#serve) has a variable, which is read as the server starts. Other commands ignore these, and
a flag on the command line outranks its variable. `CELER_PORT` counts as unset if it starts with `tcp://`, since Kubernetes sets it so
beside a service named celer.
";

const ROCM_PREFACE: &str = "
The `MLX_ROCM_*` names are for tuning, A/B runs and bisecting; none is needed to run a model. Their values are read at
each model load, and parsed exactly as mlxcel parses them, so case and spaces count:

- **Presence** means on whenever the variable exists, even at `0` or empty. Unset it to turn it off.
- **First character** means that nothing else of the value is looked at, so `off` turns on a variable that takes `o`.
- An integer must be the whole value, in base 10. A bad one gets one `[ROCm]` warning and leaves the default.
- A value that reads as the opposite of what it does gets a warning, and so does setting a row marked **No effect**.
- `MLX_ROCM_HOST_STAGE` is no environment variable. It is listed because its name looks like one.

M is the rows in a step, N and K are a matrix's output and input widths, E is the number of experts, and B is M times
the experts that a row takes. A qmv is a matrix-vector product.
";

/// The page as it should be: its own prose around fresh tables.
pub(crate) fn fresh(workspace: &Workspace) -> Result<String> {
    let page = &workspace.source(PATH).with_context(|| format!("{PATH} is missing"))?.text;
    let (before, rest) =
        page.split_once(BEGIN).with_context(|| format!("the page lacks the line {BEGIN}"))?;
    let (_, after) = rest.split_once(END).with_context(|| format!("the page lacks the line {END}"))?;
    let tables: String = VARIABLES.chunk_by(|a, b| a.section.title == b.section.title).map(section).collect();
    Ok(format!("{before}{BEGIN}\n{tables}\n{END}{after}"))
}

pub(crate) fn rewrite(workspace: &Workspace) -> Result<()> {
    fs::write(workspace.root.join(PATH), fresh(workspace)?).with_context(|| format!("cannot write {PATH}"))
}

fn section(variables: &[Variable]) -> String {
    let title = variables[0].section.title;
    let prefaces = [(rocm::SECTION_TITLE, ROCM_PREFACE), (Section::SERVER.title, SERVER_PREFACE)];
    let preface = prefaces.into_iter().find(|&(own, _)| own == title).map_or("", |(_, preface)| preface);
    let tables: String = variables.chunk_by(|a, b| a.section == b.section).map(table).collect();
    format!("\n## {title} variables\n{preface}{tables}")
}

fn table(group: &[Variable]) -> String {
    let rows: String = group.iter().map(row).collect();
    let heading = group[0].section.subtitle.map_or(String::new(), |title| format!("\n### {title}\n"));
    format!("{heading}\n| Variable | Values | Default | Purpose |\n|---|---|---|---|\n{rows}")
}

fn row(variable: &Variable) -> String {
    let mut purpose = variable.purpose.to_owned();
    if matches!(variable.stability, Stability::Debug | Stability::Experimental) {
        purpose = format!("**{:?}.** {purpose}", variable.stability);
    }
    if variable.read == Read::Start && variable.section != Section::SERVER {
        purpose += " It is read once, as the command starts.";
    }
    if let Effect::None(reason) = variable.effect {
        purpose += &format!(" **No effect:** {reason}.");
    }
    let cells = [format!("`{}`", variable.name), variable.values(), variable.default.into(), purpose];
    format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
}
