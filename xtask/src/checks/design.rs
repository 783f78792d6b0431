//! Rules about Rust code that keep models, backends and the core apart.

use std::collections::BTreeSet;

use super::{Finding, names};
use crate::source::{Language, Source, Token, group, occurrences};
use crate::workspace::{Role, Workspace};

const BACKENDS: &[&str] = &["cpu", "cuda", "rocm", "hip", "metal", "vulkan"];
const DEVICE_WORDS: &[&str] = &["backend", "gpu", "wgpu", "simd", "avx2", "avx512", "neon"];
const FORMAT_WORDS: &[&str] = &["f16", "bf16", "fp8", "int4", "int8", "q4", "q8", "mxfp4", "mxfp8", "nvfp4"];
const FORMAT_NAMES: &[&str] = &["DType", "Format", "WeightFormat", "Affine", "group_size", "block_table"];

/// The names of today's backends and of any that the workspace has gained.
fn backends(workspace: &Workspace) -> BTreeSet<&str> {
    let crates = workspace.with_role(Role::Backend).map(|package| package.short_name());
    crates.map(|name| name.trim_start_matches("backend-")).chain(BACKENDS.iter().copied()).collect()
}

/// The lower-case words of a token, split at underscores and at capitals.
fn words(token: &Token) -> Vec<String> {
    let mut spaced = String::new();
    for c in token.text.chars() {
        if c.is_ascii_uppercase() && spaced.ends_with(|last: char| last.is_ascii_lowercase()) {
            spaced.push(' ');
        }
        spaced.push(if c == '_' { ' ' } else { c });
    }
    names(&spaced).map(str::to_ascii_lowercase).collect()
}

/// A model names no device, weight format or cache layout.
pub(crate) fn model_vocabulary(workspace: &Workspace) -> Vec<Finding> {
    let backends = backends(workspace);
    let forbidden = |word: &str| {
        backends.contains(word)
            || DEVICE_WORDS.contains(&word)
            || FORMAT_WORDS.contains(&word)
            || word.contains("quantiz")
    };
    let mut findings = Vec::new();
    for source in
        workspace.sources.iter().filter(|source| matches!(source.role(), Role::Model | Role::Layers))
    {
        for token in &source.product {
            if token.is_any(FORMAT_NAMES) || words(token).iter().any(|word| forbidden(word)) {
                let message =
                    format!("`{}`: a model names no device, weight format or cache layout", token.text);
                findings.push(Finding::at(source, token.line, message));
            }
        }
    }
    findings
}

/// Nothing asks which backend it has; a backend states its abilities and defaults as data.
pub(crate) fn backend_identity(workspace: &Workspace) -> Vec<Finding> {
    let backends = backends(workspace);
    let is_backend = |name: &str| backends.contains(name.to_ascii_lowercase().as_str());
    let mut findings = Vec::new();
    for source in workspace.sources.iter().filter(|source| source.role() != Role::Xtask) {
        for (index, token) in source.product.iter().enumerate() {
            let before = &source.product[..index];
            let after = &source.product[index + 1..];
            let compares = token.string().is_some_and(is_backend) && is_compared(before, after);
            if compares || token.text.strip_prefix("is_").is_some_and(is_backend) {
                let message =
                    format!("`{}` tests a backend's identity: ask for the ability instead", token.text);
                findings.push(Finding::at(source, token.line, message));
            }
        }
    }
    findings
}

/// Whether the literal between these tokens is an operand of a comparison, or a pattern.
fn is_compared(before: &[Token], after: &[Token]) -> bool {
    const METHODS: &[&str] = &["eq", "ne", "eq_ignore_ascii_case", "contains", "starts_with", "ends_with"];
    let previous = before.iter().rfind(|token| !token.is_any(&["(", "Some", "&"]));
    let next = after.iter().find(|token| token.text != ")");
    let in_matches = occurrences(before, &["matches", "!"])
        .last()
        .is_some_and(|rest| group(&rest[2..]).len() == rest.len() - 2);
    previous.is_some_and(|token| token.is_any(&["==", "!="]) || token.is_any(METHODS))
        || next.is_some_and(|token| token.is_any(&["==", "!=", "=>", "|", "if"]))
        || in_matches
}

/// `core` has no enum of backends or models, so adding one never edits it.
pub(crate) fn open_core(workspace: &Workspace) -> Vec<Finding> {
    const NAMES: &[&str] = &["Backend", "BackendKind", "Model", "ModelKind", "ModelType", "Architecture"];
    let models = workspace.with_role(Role::Model).map(|package| package.short_name()).collect();
    let plugins = [backends(workspace), models];
    let mut findings = Vec::new();
    for source in workspace.sources.iter().filter(|source| source.role() == Role::Core) {
        for rest in occurrences(&source.product, &["enum"]) {
            let Some(open) = rest.iter().position(|token| token.text == "{") else { continue };
            let body: BTreeSet<_> =
                group(&rest[open..]).iter().map(|token| token.text.to_lowercase()).collect();
            // One such variant is innocent: a kind of RoPE scaling is named after Llama 3.
            let lists =
                |names: &BTreeSet<&str>| names.iter().filter(|&&name| body.contains(name)).count() > 1;
            if rest[1].is_any(NAMES) || plugins.iter().any(lists) {
                let message = format!("`{}` lists backends or models: register them instead", rest[1].text);
                findings.push(Finding::at(source, rest[1].line, message));
            }
        }
    }
    findings
}

/// The `unsafe_code` lint is denied at the root, but any file could allow it again.
pub(crate) fn unsafe_code(workspace: &Workspace) -> Vec<Finding> {
    let maps_files = |source: &Source| source.tokens.iter().any(|token| token.text == "memmap2");
    let may_be_unsafe = |source: &Source| match source.role() {
        Role::Backend | Role::GpuRuntime | Role::GpuKernels => true,
        Role::Checkpoint => maps_files(source),
        _ => false,
    };
    let mut findings = Vec::new();
    for source in workspace.written_in(Language::Rust).filter(|source| !may_be_unsafe(source)) {
        for rest in occurrences(&source.tokens, &["unsafe"]) {
            findings.push(Finding::at(
                source,
                rest[0].line,
                "`unsafe` belongs in backends and the file mapping",
            ));
        }
    }
    findings
}
