//! Fill-in-the-middle: the prompt with which a code model writes what belongs at a cursor.

use anyhow::{Context, Result};
use celer_tokenizer::{Controls, Guard};

use crate::{Prompter, Request, Tokenizer};

/// A file with a gap in it. Start from [`Infill::new`] and set what differs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Infill<'a> {
    /// The text before the gap.
    pub prefix: &'a str,
    /// The text after the gap.
    pub suffix: &'a str,
    /// The names and texts of other files that the model may draw on.
    pub other_files: Vec<(&'a str, &'a str)>,
}

impl<'a> Infill<'a> {
    pub fn new(prefix: &'a str, suffix: &'a str) -> Self {
        Self { prefix, suffix, other_files: Vec::new() }
    }
}

/// The tokens that one family was trained with.
struct Layout {
    prefix: &'static str,
    suffix: &'static str,
    /// What the gap's text follows. Without it, that text goes straight on from the prefix.
    middle: Option<&'static str>,
    suffix_comes_first: bool,
}

impl Layout {
    const fn prefix_first(prefix: &'static str, suffix: &'static str, middle: &'static str) -> Self {
        Self { prefix, suffix, middle: Some(middle), suffix_comes_first: false }
    }

    fn of(tokenizer: &Tokenizer) -> Option<&'static Self> {
        LAYOUTS.iter().find(|layout| layout.tokens().all(|spelling| tokenizer.token_id(spelling).is_some()))
    }

    fn tokens(&self) -> impl Iterator<Item = &'static str> {
        [self.prefix, self.suffix].into_iter().chain(self.middle)
    }
}

const LAYOUTS: &[Layout] = &[
    // Qwen, CodeGemma, Granite 4 and OLMo.
    Layout::prefix_first("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    // StarCoder and Granite 3.
    Layout::prefix_first("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    Layout::prefix_first("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    // GLM.
    Layout::prefix_first("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    // Code Llama.
    Layout::prefix_first("▁<PRE>", "▁<SUF>", "▁<MID>"),
    // Mistral.
    Layout { prefix: "[PREFIX]", suffix: "[SUFFIX]", middle: None, suffix_comes_first: true },
];

/// What starts each file, in the models that were trained on whole repositories.
const FILE_SEPARATORS: [&str; 3] = ["<|file_sep|>", "<file_sep>", "<|file_separator|>"];
/// What else a model may write once it has filled the gap. A chat model's own end tokens often leave these out.
const ENDINGS: [&str; 7] =
    ["<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "▁<EOT>"];

impl Prompter {
    /// Whether the tokenizer has the tokens that [`infill`](Self::infill) needs.
    pub fn can_infill(&self) -> bool {
        Layout::of(&self.tokenizer).is_some()
    }

    /// Asks for the text between a prefix and a suffix. If a file spells a special token, the model sees those
    /// characters and not the token.
    pub fn infill(&self, infill: &Infill) -> Result<Request> {
        let tokenizer = &self.tokenizer;
        let layout = Layout::of(tokenizer)
            .context("the model has no fill-in-the-middle tokens; use a code model, such as Qwen2.5-Coder")?;
        let markup = Vec::from_iter(layout.tokens().chain(FILE_SEPARATORS).chain(ENDINGS));
        let controls = Controls::new(tokenizer, &markup.concat())?;
        let files = infill.other_files.iter().flat_map(|&(name, text)| [name, text]);
        let all_text = String::from_iter(files.chain([infill.prefix, infill.suffix]));
        let guard = Guard::new(&controls, &all_text)?;
        let as_text = |text: &str| guard.marked(text, &[]);

        let separator = FILE_SEPARATORS.into_iter().find(|spelling| tokenizer.token_id(spelling).is_some());
        let as_file = |&(name, text): &(&str, &str)| {
            let end = if text.ends_with('\n') { "" } else { "\n" };
            format!("{}{}", separator.unwrap_or("\n"), as_text(&format!("{name}\n{text}{end}")))
        };
        let mut other_files = String::from_iter(infill.other_files.iter().map(as_file));
        if !other_files.is_empty() {
            other_files += &format!("{}\n", separator.unwrap_or_default());
        }
        // A model that knows no separator was trained with nothing before its first token.
        let (outside, inside) = if separator.is_some() { (&*other_files, "") } else { ("", &*other_files) };
        let mut halves = [
            format!("{}{inside}{}", layout.prefix, as_text(infill.prefix)),
            format!("{}{}", layout.suffix, as_text(infill.suffix)),
        ];
        if layout.suffix_comes_first {
            halves.reverse();
        }
        let text = [outside, &halves[0], &halves[1], layout.middle.unwrap_or_default()].concat();

        let mut prompt = tokenizer.encode_with_specials("")?;
        prompt.retain(|&id| Some(id) == tokenizer.bos());
        prompt.extend(guard.encode(tokenizer, &text)?.1);
        let stop_tokens = markup.iter().filter_map(|spelling| tokenizer.token_id(spelling)).collect();
        Ok(Request { stop_tokens, ..self.tokens(prompt) })
    }
}
