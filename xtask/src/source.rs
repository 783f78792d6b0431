//! A text file of the workspace. Rust is also split into tokens, so that comments never trip a check.

use anyhow::{Result, anyhow};
use proc_macro2::{Delimiter, Spacing, TokenStream, TokenTree};

use crate::workspace::Role;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Language {
    Rust,
    Kernel,
    Markdown,
    Python,
    Toml,
    Shell,
}

impl Language {
    pub(crate) fn of(path: &str) -> Option<Self> {
        Some(match path.rsplit_once('.')?.1 {
            "rs" => Self::Rust,
            "cu" | "cuh" | "hip" | "h" | "hpp" | "c" | "cpp" | "ptx" | "wgsl" | "metal" => Self::Kernel,
            "md" => Self::Markdown,
            "py" | "pyi" => Self::Python,
            "toml" => Self::Toml,
            "sh" => Self::Shell,
            _ if path == ".ci/run" => Self::Shell,
            _ => return None,
        })
    }
}

pub(crate) struct Source {
    /// From the workspace's root.
    pub(crate) path: String,
    pub(crate) language: Language,
    pub(crate) text: String,
    /// Every Rust token, without comments.
    pub(crate) tokens: Vec<Token>,
    /// The same, without tests, benchmarks and examples.
    pub(crate) product: Vec<Token>,
}

/// A name, a literal with its quotes, an operator such as `==`, or one bracket.
#[derive(Clone)]
pub(crate) struct Token {
    pub(crate) text: String,
    pub(crate) line: usize,
}

impl Source {
    pub(crate) fn new(path: String, language: Language, text: &str) -> Result<Self> {
        let text = text.replace("\r\n", "\n");
        let mut source = Self { path, language, text, tokens: Vec::new(), product: Vec::new() };
        if language == Language::Rust {
            let stream = source
                .text
                .parse::<TokenStream>()
                .map_err(|error| anyhow!("{}:{}: not valid Rust", source.path, error.span().start().line))?;
            let mut tokens = Vec::new();
            flatten(stream, &mut tokens);
            // The lexer hands doc comments over as attributes.
            source.tokens = without(&tokens, |rest| {
                let hash = [&["#", "[", "doc"][..], &["#", "!", "[", "doc"]]
                    .into_iter()
                    .find(|p| begins(rest, p))?;
                Some(hash.len() - 2 + group(&rest[hash.len() - 2..]).len())
            });
            if !source.is_test() {
                source.product = without(&source.tokens, test_item);
            }
        }
        Ok(source)
    }

    pub(crate) fn role(&self) -> Role {
        Role::of(&self.path)
    }

    pub(crate) fn is_test(&self) -> bool {
        self.path.split('/').any(|part| ["tests", "tests.rs", "benches", "examples"].contains(&part))
    }

    /// Each line with its number.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (usize, &str)> {
        (1..).zip(self.text.lines())
    }
}

impl Token {
    /// The text between a string literal's quotes.
    pub(crate) fn string(&self) -> Option<&str> {
        Some(self.text.split_once('"')?.1.rsplit_once('"')?.0)
    }

    pub(crate) fn is_any(&self, texts: &[&str]) -> bool {
        texts.contains(&self.text.as_str())
    }
}

/// Whether the tokens start with these texts.
pub(crate) fn begins(tokens: &[Token], pattern: &[&str]) -> bool {
    tokens.len() >= pattern.len() && tokens.iter().zip(pattern).all(|(token, text)| token.text == *text)
}

/// The tokens from each place where the pattern occurs to the end.
pub(crate) fn occurrences<'a>(tokens: &'a [Token], pattern: &[&str]) -> Vec<&'a [Token]> {
    (0..tokens.len()).map(|start| &tokens[start..]).filter(|rest| begins(rest, pattern)).collect()
}

/// The first token or, if that opens a bracket, everything up to the one that closes it.
pub(crate) fn group(tokens: &[Token]) -> &[Token] {
    let mut depth = 0;
    let last = tokens.iter().position(|token| {
        depth += i32::from(token.is_any(&["(", "[", "{"])) - i32::from(token.is_any(&[")", "]", "}"]));
        depth <= 0
    });
    &tokens[..last.map_or(tokens.len(), |last| last + 1)]
}

/// The length of the `#[cfg(test)]` item that the tokens start with, if they do.
fn test_item(tokens: &[Token]) -> Option<usize> {
    if !begins(tokens, &["#", "[", "cfg", "(", "test", ")", "]"]) {
        return None;
    }
    let end = tokens.iter().position(|token| token.is_any(&["{", ";"]))?;
    Some(end + group(&tokens[end..]).len())
}

/// The tokens without the runs whose length `run` gives.
fn without(mut tokens: &[Token], run: impl Fn(&[Token]) -> Option<usize>) -> Vec<Token> {
    let mut kept = Vec::new();
    while let Some(first) = tokens.first() {
        let length = run(tokens).unwrap_or_else(|| {
            kept.push(first.clone());
            1
        });
        tokens = &tokens[length..];
    }
    kept
}

fn flatten(stream: TokenStream, tokens: &mut Vec<Token>) {
    const OPERATORS: &[&str] = &["::", "==", "!=", "=>", "..", "||"];
    let mut joined = false;
    for tree in stream {
        let line = tree.span().start().line;
        match (&tree, tokens.last_mut()) {
            (TokenTree::Group(group), _) => {
                let (open, close) = match group.delimiter() {
                    Delimiter::Brace => ("{", "}"),
                    Delimiter::Bracket => ("[", "]"),
                    Delimiter::Parenthesis | Delimiter::None => ("(", ")"),
                };
                tokens.push(Token { text: open.into(), line });
                flatten(group.stream(), tokens);
                tokens.push(Token { text: close.into(), line: group.span_close().start().line });
            }
            (TokenTree::Punct(punct), Some(last))
                if joined && OPERATORS.contains(&&*format!("{}{punct}", last.text)) =>
            {
                last.text.push(punct.as_char())
            }
            _ => tokens.push(Token { text: tree.to_string(), line }),
        }
        joined = matches!(&tree, TokenTree::Punct(punct) if punct.spacing() == Spacing::Joint);
    }
}
