//! Tool calls and reasoning: how a model writes them, how they are read back, and how they are enforced.
//!
//! A [`Dialect`] describes one model's markup, and is found by rendering sample conversations with a
//! [`probe::Probe`]. A [`ReplyParser`] follows the dialect to split a streamed reply into events. [`Demands`] on a
//! reply become a [`Grammar`], which masks the tokens that would break them.

mod dialect;
mod grammar;
pub mod probe;
mod regex;
mod reply;
mod schema;
mod tool;

pub use dialect::{Dialect, Found, Frame, PreambleMarkup};
pub use grammar::{Demands, Format, Grammar, GrammarMatcher, Grammars, ReplyCheck, Thinking};
pub use reply::literal::parse as parse_literal;
pub use reply::{ParserSetup, ReplyEvent, ReplyParser};
pub use tool::{Tool, ToolCall};
