//! Reads what the user types into messages and commands.

use std::io::IsTerminal;

use anyhow::{Context, Result, bail};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

/// What encloses a text of several lines.
const QUOTES: &str = r#"""""#;

pub(super) enum Entry {
    Message(String),
    /// `/NAME ARGUMENT`. An argument may end in a text of several lines, which keeps its quotes.
    Command {
        name: String,
        argument: String,
    },
}

pub(super) struct Terminal {
    editor: DefaultEditor,
    is_interactive: bool,
}

enum Line {
    Text(String),
    Interrupted,
    End,
}

impl Terminal {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { editor: DefaultEditor::new()?, is_interactive: std::io::stdin().is_terminal() })
    }

    pub(super) fn is_interactive(&self) -> bool {
        self.is_interactive
    }

    /// There is none once the input has ended.
    pub(super) fn next_entry(&mut self) -> Result<Option<Entry>> {
        // The lines of a text whose quotes are still open.
        let mut typed = String::new();
        loop {
            match self.read_line(if typed.is_empty() { "> " } else { "... " })? {
                Line::Text(line) => typed += &line,
                Line::End if typed.is_empty() => return Ok(None),
                Line::End if !self.is_interactive => {
                    bail!("the input ended before a text's closing {QUOTES}")
                }
                Line::End | Line::Interrupted => typed.clear(),
            }
            if is_open(&typed) {
                typed.push('\n');
                continue;
            }
            self.editor.add_history_entry(&typed)?;
            match Entry::parse(&typed) {
                Entry::Message(text) if text.trim().is_empty() => typed.clear(),
                entry => return Ok(Some(entry)),
            }
        }
    }

    fn read_line(&mut self, prompt: &str) -> Result<Line> {
        let line = match self.editor.readline(if self.is_interactive { prompt } else { "" }) {
            Err(ReadlineError::Interrupted) => return Ok(Line::Interrupted),
            Err(ReadlineError::Eof) => return Ok(Line::End),
            line => line.context("cannot read the next message")?,
        };
        // A piped file may start with a byte-order mark.
        Ok(Line::Text(encoding_rs::UTF_8.decode(line.as_bytes()).0.into_owned()))
    }
}

impl Entry {
    fn parse(typed: &str) -> Self {
        let typed = typed.trim();
        match typed.strip_prefix('/') {
            Some(escaped) if escaped.starts_with('/') => Self::Message(escaped.into()),
            Some(command) => {
                let (name, argument) = first_word(command);
                Self::Command { name: name.into(), argument: argument.into() }
            }
            None => Self::Message(in_quotes(typed).unwrap_or(typed).into()),
        }
    }
}

/// Whether a text in quotes has been started, and not ended. A pair of quotes within it, as in a docstring, is text.
fn is_open(typed: &str) -> bool {
    let typed = typed.trim();
    let Some((before, text)) = typed.split_once(QUOTES) else { return false };
    let is_quoting = before.is_empty() || before.split_whitespace().eq(["/set", "system"]);
    let is_closed = text.matches(QUOTES).count() % 2 == 1 && (text.ends_with(QUOTES) || !text.contains('\n'));
    is_quoting && !is_closed
}

/// The text between the quotes, with its indentation. The quotes may be on lines of their own.
pub(super) fn in_quotes(typed: &str) -> Option<&str> {
    Some(typed.strip_prefix(QUOTES)?.strip_suffix(QUOTES)?.trim_matches('\n'))
}

/// The first word, and all that follows it.
pub(super) fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}
