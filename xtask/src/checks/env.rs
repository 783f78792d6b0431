//! Holds the declared, the documented and the referenced environment variables against each other.

use std::collections::BTreeSet;

use celer_env_config::{PREFIXES, VARIABLES};

use super::{Finding, names};
use crate::manual;
use crate::source::{Language, Source, Token, group, occurrences};
use crate::workspace::{Role, Workspace};

/// What reads or changes the environment in `std::env`.
const STD_ACCESS: &[&str] = &["var", "var_os", "vars", "vars_os", "set_var", "remove_var", "home_dir"];
/// What reads it in libc and `tracing-subscriber`.
const LIBRARY_ACCESS: &[&str] = &["getenv", "secure_getenv", "from_default_env", "try_from_default_env"];

pub(crate) fn variables(workspace: &Workspace) -> Vec<Finding> {
    [tables, undeclared, unread, direct_access].iter().flat_map(|check| check(workspace)).collect()
}

fn tables(workspace: &Workspace) -> Vec<Finding> {
    let fresh = match manual::fresh(workspace) {
        Ok(fresh) => fresh,
        Err(error) => return vec![Finding::within(manual::PATH, error.to_string())],
    };
    let page = workspace.source(manual::PATH).map_or("", |page| &page.text);
    if page == fresh {
        return Vec::new();
    }
    let stale = |what| Finding::within(manual::PATH, format!("{what}: run `cargo xtask verify-env --write`"));
    let changed = VARIABLES.iter().filter_map(|variable| {
        let start = format!("| `{}` |", variable.name);
        let found = page.lines().find(|line| line.starts_with(&start));
        let wanted = fresh.lines().find(|line| line.starts_with(&start));
        if found == wanted {
            return None;
        }
        let problem = if found.is_some() { "has a stale row" } else { "is declared but not documented" };
        Some(stale(format!("{} {problem}", variable.name)))
    });
    changed.chain([stale("the tables differ from the declarations".into())]).collect()
}

fn undeclared(workspace: &Workspace) -> Vec<Finding> {
    // These tests are about names that don't exist.
    let is_exempt =
        |source: &Source| source.is_test() && matches!(source.role(), Role::EnvConfig | Role::Xtask);
    let sources: Vec<_> = workspace.sources.iter().filter(|source| !is_exempt(source)).collect();
    let mut known: BTreeSet<_> = VARIABLES.iter().map(|variable| variable.name).collect();
    // A kernel's macro, or a constant that a build script hands to rustc, may share a prefix.
    for definition in ["#define ", "rustc-env="] {
        let rests = sources.iter().flat_map(|source| source.text.split(definition).skip(1));
        known.extend(rests.filter_map(|rest| names(rest).next()));
    }
    // A name that ends in an underscore stands for a family, as in `CELER_*`.
    let is_variable =
        |name: &&str| PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !name.ends_with('_');
    let mut findings = Vec::new();
    for source in sources {
        for (number, line) in source.lines() {
            for name in names(line).filter(is_variable).filter(|name| !known.contains(name)) {
                let message =
                    format!("{name} is not declared in crates/env-config, so it is not documented or read");
                findings.push(Finding::at(source, number, message));
            }
        }
    }
    findings
}

/// A variable that is said to take effect must reach a setting that some other crate reads.
fn unread(workspace: &Workspace) -> Vec<Finding> {
    let is_reader = |source: &&Source| !matches!(source.role(), Role::EnvConfig | Role::Xtask);
    let accessed: BTreeSet<_> = (workspace.sources.iter().filter(is_reader))
        .flat_map(|source| source.product.windows(3))
        .filter(|three| three[0].text == "." && !three[2].is_any(&["(", "="]))
        .map(|three| three[1].text.as_str())
        .collect();
    let unread = VARIABLES.iter().filter_map(|variable| {
        let field = variable.field().filter(|field| !field.split('.').all(|part| accessed.contains(part)))?;
        let message =
            format!("{} is declared effective, but no other crate reads `settings.{field}`", variable.name);
        Some(Finding::within("crates/env-config/src", message))
    });
    unread.collect()
}

fn direct_access(workspace: &Workspace) -> Vec<Finding> {
    const MESSAGE: &str = "only crates/env-config touches the environment: take `Settings` as an argument";
    // A build script's environment is the compiler's, like that of `env!`.
    let is_bound = |source: &&Source| {
        !matches!(source.role(), Role::EnvConfig | Role::Xtask)
            && !workspace.packages.iter().any(|package| source.path == format!("{}/build.rs", package.folder))
    };
    let mut findings = Vec::new();
    for source in workspace.sources.iter().filter(is_bound) {
        let lines: Vec<_> = match source.language {
            Language::Rust => accesses(&source.tokens).map(|token| token.line).collect(),
            Language::Kernel => {
                let reads = |line| names(line).any(|name| LIBRARY_ACCESS.contains(&name));
                source.lines().filter(|&(_, line)| reads(line)).map(|(number, _)| number).collect()
            }
            _ => continue,
        };
        for line in lines {
            let code = source.text.lines().nth(line - 1).unwrap_or_default().trim();
            findings.push(Finding::at(source, line, format!("`{code}`: {MESSAGE}")));
        }
    }
    findings
}

fn accesses(tokens: &[Token]) -> impl Iterator<Item = &Token> {
    let inside = |pattern: &[&str]| {
        let skip = pattern.len();
        let found = occurrences(tokens, pattern);
        found.into_iter().flat_map(move |rest| group(&rest[skip..]))
    };
    let by_path = inside(&["env", "::"]).filter(|token| token.is_any(STD_ACCESS));
    let by_clap = inside(&["#", "[", "arg"]).filter(|token| token.text == "env");
    // After these imports, a read would go by a name that is not looked for.
    let disguised = [&["env", "::", "*"][..], &["env", "as"]]
        .into_iter()
        .flat_map(|pattern| occurrences(tokens, pattern));
    let by_library = tokens.iter().filter(|token| token.is_any(LIBRARY_ACCESS));
    by_path.chain(by_clap).chain(disguised.map(|rest| &rest[0])).chain(by_library)
}
