//! Unrolls the loops that a kernel marks.
//!
//! WGSL has no hint for this, and an array that a rolled loop indexes cannot stay in registers.

use anyhow::{Context, Result};

/// Ends the first line of a loop `for (var i = 0u; i < N; i++) {`.
const MARKER: &str = "// unroll";

/// Replaces each marked loop in a WGSL module with a copy of its body for each iteration.
pub(crate) fn unroll(module: &str) -> Result<String> {
    let lines: Vec<&str> = module.lines().collect();
    unroll_lines(&lines, module)
}

fn unroll_lines(mut lines: &[&str], module: &str) -> Result<String> {
    let mut text = String::new();
    while let [line, rest @ ..] = lines {
        if !line.ends_with(MARKER) {
            text.push_str(line);
            text.push('\n');
            lines = rest;
            continue;
        }
        let marked = Loop::parse(line, rest, module).with_context(|| format!("can't unroll `{line}`"))?;
        let body = unroll_lines(&rest[..marked.body_lines], module)?;
        for index in 0..marked.count {
            text += &format!("{{ let {} = {index}u;\n{body}}}\n", marked.variable);
        }
        lines = &rest[marked.body_lines + 1..];
    }
    Ok(text)
}

struct Loop<'a> {
    variable: &'a str,
    count: usize,
    /// The lines before its closing brace.
    body_lines: usize,
}

impl<'a> Loop<'a> {
    fn parse(first_line: &'a str, following: &[&str], module: &str) -> Option<Self> {
        let (indent, rest) = first_line.split_once("for (var ")?;
        let (variable, rest) = rest.split_once(" = 0u; ")?;
        let (_, rest) = rest.split_once(" < ")?;
        let (bound, _) = rest.split_once(';')?;
        let literal = constant_value(bound, module).unwrap_or(bound);
        let count = literal.strip_suffix('u')?.parse().ok()?;
        let body_lines = following.iter().position(|line| line.strip_prefix(indent) == Some("}"))?;
        Some(Self { variable, count, body_lines })
    }
}

/// The expression in `const NAME = ...;`.
fn constant_value<'a>(name: &str, module: &'a str) -> Option<&'a str> {
    let (_, rest) = module.split_once(&format!("const {name} = "))?;
    let (value, _) = rest.split_once(';')?;
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marked_loops_are_unrolled() {
        let lines = [
            "const N = 2u;",
            "for (var i = 0u; i < N; i++) {  // unroll",
            "  for (var j = 0u; j < 1u; j++) {  // unroll",
            "    f(i, j);",
            "  }",
            "}",
            "g();",
        ];
        let body = "{ let j = 0u;\n    f(i, j);\n}\n";
        let expected = format!("const N = 2u;\n{{ let i = 0u;\n{body}}}\n{{ let i = 1u;\n{body}}}\ng();\n");
        assert_eq!(unroll(&lines.join("\n")).unwrap(), expected);
    }

    #[test]
    fn a_count_that_is_not_a_literal_is_an_error() {
        let marked = "for (var i = 0u; i < N; i++) {  // unroll\n}";
        assert!(unroll(marked).is_err());
        assert!(unroll(&format!("const N = 2u * 3u;\n{marked}")).is_err());
    }
}
