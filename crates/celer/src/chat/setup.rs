//! What the stages of a chat hand to each other.

use std::sync::Arc;

use celer_chat::ReasoningMarks;
use celer_tools::{Grammar, ReplyCheck, ReplyParser};

use super::constraint::CompiledGrammar;
use crate::{Detokenizer, Tile};

/// A conversation as a prompt, from [`Model::prepare_chat`](crate::Model::prepare_chat).
#[non_exhaustive]
pub struct PreparedChat {
    /// The prompt, for showing. Encoding it again would make special tokens out of text that a user typed.
    pub text: String,
    pub ids: Vec<u32>,
    pub setup: ReplySetup,
}

/// A prompt's pictures, and how the replies to it are constrained and parsed. One setup can start any number of replies.
#[derive(Clone)]
pub struct ReplySetup {
    pub(super) tiles: Vec<Tile>,
    pub(super) detokenizer: Detokenizer,
    /// Without one, the whole reply is text.
    pub(super) parser: Option<ReplyParser>,
    /// What encloses the reply's reasoning, if it may have any.
    pub(super) reasoning: Option<ReasoningMarks>,
    /// The grammar moves from this field to the next when it is compiled.
    pub(super) uncompiled: Option<Grammar>,
    pub(super) compiled: Option<CompiledGrammar>,
    /// The parts of a strict schema that a grammar can't enforce token by token.
    pub(super) check: Option<Arc<ReplyCheck>>,
}

impl ReplySetup {
    pub(super) fn new(detokenizer: Detokenizer, grammar: Option<Grammar>) -> Self {
        let check = grammar.as_ref().map(|grammar| Arc::new(grammar.check().clone()));
        Self {
            tiles: Vec::new(),
            detokenizer,
            parser: None,
            reasoning: None,
            uncompiled: grammar,
            compiled: None,
            check,
        }
    }

    /// Whether a grammar constrains the replies. If not, [`Model::compile_grammar`](crate::Model::compile_grammar) has
    /// nothing to do.
    pub fn has_grammar(&self) -> bool {
        self.uncompiled.is_some() || self.compiled.is_some()
    }

    /// About how much memory the grammar takes: its source until it is compiled, and its compiled form after that.
    /// The replies share it.
    pub fn grammar_bytes(&self) -> usize {
        match (&self.uncompiled, &self.compiled) {
            (Some(grammar), _) => grammar.source_bytes(),
            (None, Some(grammar)) => grammar.size.bytes(),
            (None, None) => 0,
        }
    }

    /// The memory that the prompt's pictures take. The replies share it.
    pub fn picture_bytes(&self) -> usize {
        self.tiles.iter().map(Tile::bytes).sum()
    }

    /// The size of the text that each reply's parser starts with, which is its own copy of the end of the prompt.
    pub fn parser_bytes(&self) -> usize {
        self.parser.as_ref().map_or(0, ReplyParser::held_bytes)
    }
}
