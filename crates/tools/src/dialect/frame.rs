//! The markup that sets a reply's reasoning apart from its answer.

use super::pattern::Pattern;

#[derive(Clone, Debug)]
pub struct Frame {
    pub reasoning_open: String,
    pub reasoning_close: String,
    /// The template spells the reasoning's marks, so the model was trained to write them.
    pub reasons: bool,
    /// What starts the model's next message after its reasoning, beyond the closing mark.
    pub(crate) next_message: String,
    /// Headers that may stand before the answer. The first is the one for text that comes before a call.
    pub(crate) answer_opens: Vec<Pattern>,
    /// Markup that ends one message of the reply. Another may follow.
    pub(crate) breaks: Vec<String>,
}

/// Many templates leave reasoning out of the history, so trying them out does not show these marks.
const KNOWN_MARKS: [(&str, &str); 6] = [
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    CHANNEL_MARKS,
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    USUAL_MARKS,
];
/// Fine-tunes use these without their template saying so.
const USUAL_MARKS: (&str, &str) = ("<think>", "</think>");
/// Gemma 4 sometimes writes these again after its answer, with nothing between them, or only the second.
const CHANNEL_MARKS: (&str, &str) = ("<|channel>thought", "<channel|>");
/// What Granite 3 puts around an answer that follows reasoning.
const ANSWER_TAGS: (&str, &str) = ("<response>", "</response>");

impl Frame {
    pub(crate) fn new(reasoning_open: &str, reasoning_close: &str) -> Self {
        Self {
            reasoning_open: reasoning_open.into(),
            reasoning_close: reasoning_close.into(),
            reasons: true,
            next_message: String::new(),
            answer_opens: Vec::new(),
            breaks: Vec::new(),
        }
    }

    /// The frame whose marks a template's source spells, or else the usual one. `tool_round` is what it renders for
    /// a call and its result.
    pub(super) fn spelled_in(source: &str, tool_round: &str) -> Self {
        let spells = |&(open, close): &(&str, &str)| source.contains(open) && source.contains(close);
        let (open, close) = KNOWN_MARKS.into_iter().find(spells).unwrap_or(USUAL_MARKS);
        let mut frame =
            Self { reasons: source.contains(open) || source.contains(close), ..Self::new(open, close) };
        if (open, close) == CHANNEL_MARKS {
            frame.breaks.extend([open, close].map(String::from));
        }
        // MiniMax M2 puts the same tags around a tool's result, and in its answers they are only text.
        if frame.reasons && spells(&ANSWER_TAGS) && !tool_round.contains(ANSWER_TAGS.0) {
            frame.answer_opens.push(Pattern::new(ANSWER_TAGS.0));
            frame.breaks.push(ANSWER_TAGS.1.into());
        }
        frame
    }

    /// Whether a header may stand before the answer.
    pub fn has_answer_header(&self) -> bool {
        !self.answer_opens.is_empty()
    }

    /// Every fixed text in it.
    pub fn texts(&self) -> Vec<&str> {
        let own = [&self.reasoning_open, &self.reasoning_close].into_iter().chain(&self.breaks);
        own.map(String::as_str).chain(self.answer_opens.iter().flat_map(Pattern::texts)).collect()
    }
}
