//! Text in and out of a model: its tokenizer, its chat template, and its reply as that streams.
//!
//! ```no_run
//! use celer_chat::{ChatRequest, ChatTemplate, Detokenizer, StopStrings, Tokenizer};
//!
//! # fn generate(_: &[u32]) -> Vec<u32> { Vec::new() }
//! # fn main() -> anyhow::Result<()> {
//! let tokenizer = Tokenizer::load("model")?;
//! let template = ChatTemplate::load("model")?.expect("a chat model");
//! let prompt = tokenizer.encode(&template.render(&ChatRequest::user("Why is the sky blue?"))?)?;
//!
//! let (mut text, mut stops) = (Detokenizer::new(&tokenizer), StopStrings::new(["\n\n"]));
//! for id in generate(&prompt) {
//!     print!("{}", stops.push(&text.push(id)));
//! }
//! println!("{}{}", stops.push(&text.finish()), stops.finish());
//! # Ok(())
//! # }
//! ```
//!
//! That renders a conversation exactly as it is given. A server wants [`Chat`], which takes whatever
//! clients send and also gives a [`ReplyParser`] for reasoning and tool calls, and a [`Grammar`].

pub mod allowance;
mod chat;
mod config;
mod contain;
mod dialect;
mod files;
mod grammar;
mod json_size;
mod probe;
mod regex;
mod reply;
mod request;
mod scan;
mod schema;
mod stop;
mod template;
mod tokenizer;
mod tool;

pub use chat::{Chat, Prompt, ReasoningMarks, ReplyRules, ToolChoice};
pub use files::decode_text;
pub use grammar::{Format, Grammar, GrammarMatcher, Grammars, ReplyCheck};
pub use json_size::JsonSize;
pub use reply::{ReplyEvent, ReplyParser};
pub use request::{ChatRequest, Message};
pub use stop::StopStrings;
pub use template::{ChatTemplate, Date};
pub use tokenizer::{Detokenizer, Tokenizer};
pub use tool::ToolCall;
