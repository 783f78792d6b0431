//! Rules about kernel source, in files of its own or in a backend's string literals.

use super::Finding;
use crate::source::Language;
use crate::workspace::{Role, Workspace};

/// Functions that add atomically to whatever type they are given.
const ATOMIC_SUMS: &[&str] =
    &["atomicadd", "atomicsub", "atomic_add", "atomic_fetch_add", "atomic_fetch_sub"];
const FLOAT_ATOMICS: &[&str] = &["atomic<f", "atomic_float", "atomic_fadd", "ds_fadd"];
const INTEGER_CASTS: &[&str] =
    &["(int)", "(unsigned", "int(", "unsigned(", "uint(", "u32(", "i32(", "u64(", "i64("];

/// Float atomics sum in whatever order the threads arrive, so two runs would not be bit-identical.
pub(crate) fn float_atomics(workspace: &Workspace) -> Vec<Finding> {
    let mut findings = Vec::new();
    for source in &workspace.sources {
        let texts = match (source.language, source.role()) {
            // It defines the atomics, and runs one thread at a time.
            (_, Role::StandIn) => continue,
            (Language::Kernel, _) => vec![(1, source.text.as_str())],
            (Language::Rust, Role::Backend | Role::GpuKernels | Role::Extension) => {
                source.product.iter().filter_map(|token| Some((token.line, token.string()?))).collect()
            }
            _ => continue,
        };
        for (number, line) in texts.into_iter().flat_map(|(first, text)| (first..).zip(text.lines())) {
            let code = line.split_once("//").map_or(line, |(code, _)| code).to_ascii_lowercase();
            if FLOAT_ATOMICS.iter().any(|name| code.contains(name)) || is_float_ptx(&code) {
                findings.push(Finding::at(source, number, "a float atomic: sum in a fixed order instead"));
            } else if sums_unknown_type(&code) {
                let message = "an atomic sum that may be of floats: make the addend an integer literal or a cast, as in `u32(x)`";
                findings.push(Finding::at(source, number, message));
            }
        }
    }
    findings
}

/// An `atom` or `red` instruction on a float type.
fn is_float_ptx(code: &str) -> bool {
    code.split(|c: char| !c.is_ascii_alphanumeric() && !".:_".contains(c)).any(|instruction| {
        let has = |wanted: fn(&str) -> bool| instruction.split('.').any(wanted);
        has(|part| ["atom", "red", "reduce"].contains(&part))
            && has(|part| ["f16", "bf16", "f32", "f64"].iter().any(|float| part.starts_with(float)))
    })
}

/// The type can't be told from the text, so the addend has to show that it is an integer.
fn sums_unknown_type(code: &str) -> bool {
    ATOMIC_SUMS.iter().flat_map(|name| code.match_indices(name)).any(|(start, _)| {
        let addend = code[start..].split_once(',').map_or("", |(_, rest)| rest.trim_start());
        let literal = addend.split([',', ')']).next().unwrap_or_default().trim().trim_end_matches(['u', 'l']);
        literal.parse::<i64>().is_err() && !INTEGER_CASTS.iter().any(|cast| addend.starts_with(cast))
    })
}
