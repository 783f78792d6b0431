//! The licences of the crates that a binary is built from, and of the libraries that its chat page carries.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::process;
use crate::workspace::Workspace;

const FILE_PREFIXES: [&str; 5] = ["LICENSE", "LICENCE", "UNLICENSE", "COPYING", "NOTICE"];
/// It has a folder for each of the chat page's libraries.
const PAGE_LIBRARIES: &str = "crates/server/page/vendor/";

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Crate>,
}

#[derive(Deserialize)]
struct Crate {
    name: String,
    version: String,
    license: Option<String>,
    manifest_path: PathBuf,
}

/// A list of the crates and their licences, then each distinct text once, under the crates that carry it.
pub(super) fn of_dependencies(workspace: &Workspace, package: &str, host: &str) -> Result<String> {
    // `metadata` knows where each crate's files are, but only `tree` resolves features for one package.
    let tree =
        process::read(&mut workspace.cargo(&["tree", "-p", package, "--edges=normal", "--prefix=none"]))?;
    let used: BTreeSet<_> = tree.lines().filter_map(|line| line.split(" (").next()).collect();
    let json =
        process::read(&mut workspace.cargo(&["metadata", "--format-version=1", "--filter-platform", host]))?;
    let metadata: Metadata = serde_json::from_str(&json).context("cannot read cargo's metadata")?;

    let mut notice = String::from("celer is built from these crates, under these licences:\n\n");
    let mut texts = BTreeMap::<_, Vec<_>>::new();
    for dependency in &metadata.packages {
        let label = format!("{} v{}", dependency.name, dependency.version);
        if !used.contains(label.as_str()) || workspace.packages.iter().any(|own| own.name == dependency.name)
        {
            continue;
        }
        notice += &format!("{label}: {}\n", dependency.license.as_deref().unwrap_or("see its text below"));
        for entry in dependency.manifest_path.with_file_name("").read_dir()? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().to_uppercase();
            if entry.path().is_file() && FILE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                let text = String::from_utf8_lossy(&fs::read(entry.path())?).into_owned();
                texts.entry(text).or_default().push(label.clone());
            }
        }
    }
    for path in &workspace.files {
        if let Some(label) = path.strip_prefix(PAGE_LIBRARIES).filter(|name| name.contains("/LICENSE")) {
            let text = fs::read_to_string(workspace.root.join(path))?;
            texts.entry(text).or_default().push(format!("the chat page's {label}"));
        }
    }
    for (text, labels) in texts {
        notice += &format!("\n==== {} ====\n\n{text}", labels.join(", "));
    }
    Ok(notice)
}
