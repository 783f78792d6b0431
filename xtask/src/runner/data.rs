//! Works out which of the repository's files a package's tests may read while they run.
//!
//! They are the files that are not Rust in the package and in those that it depends on, and whatever a string
//! literal in that code names, such as `"../../testdata/oracle"`. What `include_str!` reads needs no rule, because it
//! is part of the executable.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use crate::source::Token;
use crate::workspace::{Package, Workspace};

pub(super) struct TestData {
    mentions: Vec<Mention>,
}

/// A file or a folder that a package's code names.
struct Mention {
    package: String,
    /// From the workspace's root.
    path: PathBuf,
    /// The packages that depend on this one do not link its tests.
    is_in_product: bool,
}

impl TestData {
    pub(super) fn new(workspace: &Workspace) -> Self {
        let ancestors = workspace.files.iter().flat_map(|file| Path::new(file).ancestors());
        let existing: BTreeSet<&Path> = ancestors.filter(|path| !path.as_os_str().is_empty()).collect();
        let mut mentions = Vec::new();
        for package in &workspace.packages {
            for source in workspace.sources.iter().filter(|source| package.holds(source)) {
                for (tokens, is_in_product) in [(&source.tokens, false), (&source.product, true)] {
                    for path in named_paths(tokens, package) {
                        if existing.contains(path.as_path()) {
                            mentions.push(Mention { package: package.name.clone(), path, is_in_product });
                        }
                    }
                }
            }
        }
        Self { mentions }
    }

    pub(super) fn reached_by<'a>(&self, workspace: &'a Workspace, package: &str) -> Vec<&'a str> {
        let linked = linked_into_tests(workspace, package);
        let mut reached: BTreeSet<&Path> = linked.iter().map(|linked| Path::new(&linked.folder)).collect();
        for mention in &self.mentions {
            let is_linked =
                mention.is_in_product && linked.iter().any(|linked| linked.name == mention.package);
            if is_linked || mention.package == package {
                reached.insert(&mention.path);
            }
        }
        let is_reached = |file: &&str| {
            let path = Path::new(file);
            // Code that is compiled is covered by the executable, so it counts only where it is named in full.
            let is_code = file.ends_with(".rs") || path.ends_with("Cargo.toml");
            reached.contains(path) || (!is_code && path.ancestors().any(|folder| reached.contains(folder)))
        };
        workspace.files.iter().map(String::as_str).filter(is_reached).collect()
    }
}

/// The package, what it and its tests depend on in the workspace, and what those depend on in turn.
fn linked_into_tests<'a>(workspace: &'a Workspace, package: &str) -> Vec<&'a Package> {
    let mut linked: Vec<&Package> = Vec::new();
    let mut pending = vec![package];
    while let Some(name) = pending.pop() {
        let Some(found) = workspace.packages.iter().find(|known| known.name == name) else { continue };
        if linked.iter().any(|known| known.name == name) {
            continue;
        }
        linked.push(found);
        if name == package {
            pending.extend(found.dependencies.iter().map(|dependency| dependency.name.as_str()));
        } else {
            pending.extend(found.product_dependencies().map(|dependency| dependency.name.as_str()));
        }
    }
    linked
}

/// Every path that the string literals could mean, from the package's folder or from the workspace's root.
fn named_paths(tokens: &[Token], package: &Package) -> BTreeSet<PathBuf> {
    let mut paths = BTreeSet::new();
    // A format string names what stands between its placeholders.
    for piece in tokens.iter().filter_map(Token::string).flat_map(|text| text.split(['{', '}'])) {
        paths.insert(resolve(&package.folder, piece));
        paths.insert(resolve("", piece));
    }
    paths
}

/// Joins two paths, and takes out each `..` with the part before it.
fn resolve(folder: &str, relative: &str) -> PathBuf {
    let mut path = PathBuf::from(folder);
    for component in Path::new(relative).components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::ParentDir => _ = path.pop(),
            _ => {}
        }
    }
    path
}
