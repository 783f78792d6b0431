//! Rules about packages: who depends on whom, what a manifest may say, and what gets linked.

use toml::{Table, Value};

use super::{Finding, names};
use crate::source::{Language, occurrences};
use crate::workspace::{Dependency, Package, Role, Workspace};

/// Whether a crate of one role may depend on a crate of another. Its tests may use any.
fn may_use(user: Role, used: Role) -> bool {
    use Role::*;
    match user {
        _ if used == StandIn => user == Xtask,
        _ if matches!(used, Fuzz | Python) => false,
        Fuzz => true,
        _ if used == Fixtures => false,
        EnvConfig | HostMemory | Allowance | GgufFile | StandIn => false,
        _ if used == HostMemory => !matches!(user, Layers | Model),
        Core | Xtask => matches!(used, EnvConfig),
        Hub => matches!(used, EnvConfig | Allowance | GgufFile),
        Gguf => matches!(used, Core | GgufFile),
        Checkpoint => matches!(used, EnvConfig | Core | Gguf | Tokenizer),
        GpuRuntime | Engine => matches!(used, EnvConfig | Core),
        GpuKernels => matches!(used, EnvConfig | Core | GpuRuntime),
        Layers => matches!(used, Core | Checkpoint),
        Model => matches!(used, Core | Checkpoint | Layers | Model),
        Backend => matches!(used, EnvConfig | Core | GpuRuntime | GpuKernels),
        Conformance => matches!(used, EnvConfig | Core | Checkpoint | Backend),
        Extension => matches!(used, EnvConfig | Core | GpuRuntime | GpuKernels | Backend),
        Tokenizer => matches!(used, Allowance | GgufFile),
        Template => matches!(used, Allowance | Tokenizer),
        Tools => matches!(used, Allowance | Tokenizer | Template),
        Chat => matches!(used, Allowance | Tokenizer | Template | Tools),
        Image => matches!(used, Allowance | Core),
        Fixtures => matches!(used, GgufFile | Tokenizer | Template | Tools | Chat),
        Front => !matches!(used, Server | Cli | Xtask),
        Python => matches!(used, EnvConfig | Allowance | Front | Cli),
        // Plugins reach these two through the front alone, so there is one list of them.
        Server | Cli => {
            !matches!(used, Layers | Model | GpuRuntime | GpuKernels | Backend | Extension | Cli | Xtask)
        }
    }
}

pub(crate) fn dependencies(workspace: &Workspace) -> Vec<Finding> {
    let mut findings = Vec::new();
    for user in &workspace.packages {
        for used in workspace.packages.iter().filter(|used| depends_on(user, used)) {
            if !may_use(user.role(), used.role()) {
                let message = format!("{} must not depend on {}, except in its tests", user.name, used.name);
                findings.push(Finding::within(user.manifest(), message));
            }
        }
    }
    findings
}

fn depends_on(user: &Package, used: &Package) -> bool {
    user.product_dependencies().any(|dependency| dependency.name == used.name)
}

/// Versions, dependencies and lints are declared once, at the root, and packages are named by folder.
pub(crate) fn manifests(workspace: &Workspace) -> Vec<Finding> {
    let mut findings = Vec::new();
    for source in workspace.sources.iter().filter(|source| source.path.ends_with("/Cargo.toml")) {
        let mut report = |message: String| findings.push(Finding::within(&source.path, message));
        let Some(package) = workspace.packages.iter().find(|package| package.manifest() == source.path)
        else {
            if source.path.starts_with("crates/") && !source.is_test() {
                report("nothing checks this crate: add it to `members` in the root Cargo.toml".into());
            }
            continue;
        };
        let name = match package.role() {
            Role::Front | Role::Cli | Role::Xtask => package.short_name().into(),
            _ => format!("celer-{}", package.short_name()),
        };
        if package.name != name {
            report(format!("the package in this folder must be named {name}"));
        }
        match source.text.parse() {
            Ok(manifest) => not_inherited(&manifest).iter().for_each(|key| {
                report(format!(
                    "`{key}` must be declared in the root Cargo.toml, with `workspace = true` here"
                ));
            }),
            Err(error) => report(format!("{error}")),
        }
    }
    findings
}

fn not_inherited(manifest: &Table) -> Vec<String> {
    fn entries(table: Option<&Value>) -> impl Iterator<Item = (&String, &Value)> {
        table.and_then(Value::as_table).into_iter().flatten()
    }
    let mut values = vec![("lints", manifest.get("lints"))];
    for key in ["version", "edition", "rust-version", "license"] {
        values.push((key, manifest.get("package").and_then(|package| package.get(key))));
    }
    let targets = entries(manifest.get("target")).filter_map(|(_, target)| target.as_table());
    for table in targets.chain([manifest]) {
        for kind in ["dependencies", "dev-dependencies", "build-dependencies"] {
            values.extend(entries(table.get(kind)).map(|(name, value)| (name.as_str(), Some(value))));
        }
    }
    let inherited = |value: Option<&Value>| value?.get("workspace")?.as_bool();
    values
        .into_iter()
        .filter(|&(_, value)| inherited(value) != Some(true))
        .map(|(key, _)| key.into())
        .collect()
}

/// A dependency that is never named is not linked, and its registrations vanish without a word.
pub(crate) fn plugins_linked(workspace: &Workspace) -> Vec<Finding> {
    let has = |package: &Package, pattern: &[&str]| {
        let mut sources = workspace.sources.iter().filter(|source| package.holds(source));
        sources.any(|source| !occurrences(&source.product, pattern).is_empty())
    };
    let is_plugin = |package: &&Package| match package.role() {
        Role::Model | Role::Backend => true,
        Role::Extension => has(package, &["submit", "!"]),
        _ => false,
    };
    let unlinked = |plugin: &Package| {
        let name = plugin.name.replace('-', "_");
        let links = |front| depends_on(front, plugin) && has(front, &[&name, "as", "_"]);
        let message = format!("{} is not linked: depend on it here, and add `use {name} as _;`", plugin.name);
        (!workspace.with_role(Role::Front).any(links)).then(|| Finding::within("crates/celer", message))
    };
    workspace.packages.iter().filter(is_plugin).filter_map(unlinked).collect()
}

/// How the names of GPU libraries, and of the crates that link them, start.
const GPU_LIBRARIES: &[&str] =
    &["cuda", "cublas", "cudnn", "nvrtc", "nccl", "amdhip", "hip", "rocblas", "rccl", "vulkan"];

fn is_gpu(name: &str) -> bool {
    GPU_LIBRARIES.iter().any(|library| name.starts_with(library))
}

/// What to change, if a dependency would link a GPU library at build time.
fn linking_fault(dependency: &Dependency) -> Option<&'static str> {
    let Dependency { name, features, .. } = dependency;
    if name == "cudarc" {
        let loads = features.iter().any(|feature| feature == "dynamic-loading");
        let links = features.iter().any(|feature| feature.ends_with("-linking"));
        if !loads || links || dependency.uses_default_features {
            return Some("must have `dynamic-loading`, no default features and no `-linking` one");
        }
    } else if is_gpu(name) && name.ends_with("-sys") && !dependency.optional {
        return Some("links a GPU library at build time: make it optional");
    }
    None
}

/// GPU libraries are loaded at run time, so that one binary starts anywhere.
pub(crate) fn gpu_libraries(workspace: &Workspace) -> Vec<Finding> {
    let mut findings = Vec::new();
    for package in &workspace.packages {
        for dependency in package.product_dependencies() {
            if let Some(fault) = linking_fault(dependency) {
                findings.push(Finding::within(package.manifest(), format!("{} {fault}", dependency.name)));
            }
        }
    }
    for source in workspace.written_in(Language::Rust).filter(|source| source.role() != Role::Xtask) {
        let attributes = occurrences(&source.product, &["#", "[", "link", "(", "name", "="]);
        let directives = source.product.iter().filter(|token| token.text.contains("rustc-link-lib"));
        for token in attributes.iter().map(|rest| &rest[6]).chain(directives) {
            if let Some(library) = names(&token.text).find(|name| is_gpu(name)) {
                findings.push(Finding::at(
                    source,
                    token.line,
                    format!("{library} must be loaded at run time"),
                ));
            }
        }
    }
    findings
}
