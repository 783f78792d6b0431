//! The little Markdown that the declarations are written in.

use std::fmt::Display;

/// The words as code, with commas between them.
pub(crate) fn code_list(words: impl IntoIterator<Item = impl Display>) -> String {
    let quoted: Vec<_> = words.into_iter().map(|word| format!("`{word}`")).collect();
    quoted.join(", ")
}

/// The text as a terminal shows it.
pub(crate) fn plain(markdown: &str) -> String {
    markdown.replace('`', "")
}
