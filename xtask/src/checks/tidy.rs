//! Every file of code says what it is for, and stays short enough to have one job.

use super::Finding;
use crate::source::Language;
use crate::workspace::Workspace;

const MAX_LINES: usize = 600;

pub(crate) fn files(workspace: &Workspace) -> Vec<Finding> {
    let mut findings = Vec::new();
    for source in &workspace.sources {
        let opening = match source.language {
            Language::Rust => "//!",
            Language::Kernel => "//",
            Language::Python => "\"\"\"",
            Language::Markdown | Language::Toml | Language::Shell => continue,
        };
        let first = source.text.lines().find(|line| !line.is_empty() && !line.starts_with("#!"));
        if !first.is_some_and(|line| line.starts_with(opening)) {
            findings.push(Finding::at(
                source,
                1,
                format!("start with a `{opening}` line that gives the file's job"),
            ));
        }
        let lines = source.text.lines().count();
        if lines > MAX_LINES {
            findings
                .push(Finding::within(&source.path, format!("{lines} lines is over {MAX_LINES}: split it")));
        }
    }
    findings
}
