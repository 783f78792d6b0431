//! The text of a kernel: its file, with includes resolved and marked loops written out.

use anyhow::{Context, Result};

macro_rules! files {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../kernels/", $name, ".wgsl")))),*]
    };
}

pub(crate) const FILES: &[(&str, &str)] = files![
    "append_int8",
    "attention",
    "cache",
    "cached_floats",
    "cached_int8",
    "common",
    "conv",
    "coop_attention",
    "coop_gemm",
    "delta_rule",
    "elementwise",
    "embed",
    "gate",
    "gemm",
    "gemv",
    "greedy",
    "matrix",
    "merge",
    "narrow",
    "norm",
    "product",
    "reduce",
    "rope",
    "route",
    "scores",
    "sort",
    "step",
    "tally",
    "tiles",
    "turn"
];

/// Ends the first line of a loop `for (var i = 0u; i < N; i++) {` whose count is a literal or a host's constant.
/// WGSL has no such hint, and an array that a rolled loop indexes can't stay in registers.
const UNROLL: &str = "// unroll";

/// One variant of a kernel. All that is compiled follows from these fields, so they are the cache's key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Source {
    pub(crate) file: &'static str,
    /// A snippet that the provider chose from several that define the same functions.
    pub(crate) chosen: Option<&'static str>,
    /// Directives, constants, bindings and their accessors.
    pub(crate) header: String,
    /// For each binding, whether it may be written.
    pub(crate) writable: Vec<bool>,
    /// Bytes of immediates.
    pub(crate) arg_bytes: usize,
}

impl Source {
    pub(crate) fn text(&self, unrolled: bool) -> Result<String> {
        let (mut lines, mut included) = (Vec::new(), Vec::new());
        for file in ["common", self.file].into_iter().chain(self.chosen) {
            include(file, &mut included, &mut lines)?;
        }
        let body = if unrolled { self.unroll(&lines)? } else { lines.join("\n") };
        Ok(format!("{}{body}", self.header))
    }

    fn unroll(&self, mut lines: &[&str]) -> Result<String> {
        let mut text = String::new();
        while let [line, rest @ ..] = lines {
            lines = rest;
            if !line.ends_with(UNROLL) {
                text.extend([line, "\n"]);
                continue;
            }
            let (name, count, len) =
                self.parse_loop(line, rest).with_context(|| format!("can't unroll `{line}`"))?;
            let body = self.unroll(&rest[..len])?;
            text.extend((0..count).map(|index| format!("{{ let {name} = {index}u;\n{body}}}\n")));
            lines = &rest[len + 1..];
        }
        Ok(text)
    }

    /// A loop's variable, its count and the lines in its body.
    fn parse_loop<'a>(&self, line: &'a str, rest: &[&str]) -> Option<(&'a str, usize, usize)> {
        let (indent, after) = line.split_once("for (var ")?;
        let (name, after) = after.split_once(" = 0u; ")?;
        let bound = after.split_once(" < ")?.1.split_once(';')?.0;
        let value = self.header.split_once(&format!("const {bound} = ")).map_or(bound, |(_, value)| value);
        let len = rest.iter().position(|line| line.strip_prefix(indent) == Some("}"))?;
        Some((name, value.split_once('u')?.0.parse().ok()?, len))
    }
}

/// Appends a file's lines, unless they are there already.
fn include(
    name: &'static str,
    included: &mut Vec<&'static str>,
    lines: &mut Vec<&'static str>,
) -> Result<()> {
    if included.contains(&name) {
        return Ok(());
    }
    included.push(name);
    let (_, text) =
        FILES.iter().find(|file| file.0 == name).with_context(|| format!("no kernel file is `{name}`"))?;
    for line in text.lines() {
        match line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix(".wgsl\"")) {
            Some(other) => include(other, included, lines)?,
            None => lines.push(line),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marked_loops_are_written_out() {
        let source = Source {
            file: "",
            chosen: None,
            header: "const N = 2u;".into(),
            writable: Vec::new(),
            arg_bytes: 0,
        };
        let lines = [
            "for (var i = 0u; i < N; i++) {  // unroll",
            "  for (var j = 0u; j < 1u; j++) {  // unroll",
            "    f(i, j);",
            "  }",
            "}",
            "g();",
        ];
        let body = "{ let j = 0u;\n    f(i, j);\n}\n";
        let expected = format!("{{ let i = 0u;\n{body}}}\n{{ let i = 1u;\n{body}}}\ng();\n");
        assert_eq!(source.unroll(&lines).unwrap(), expected);
        assert!(source.unroll(&["for (var i = 0u; i < UNKNOWN; i++) {  // unroll", "}"]).is_err());
    }
}
