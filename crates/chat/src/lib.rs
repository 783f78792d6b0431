//! Turns any client's conversation into a prompt that suits the model, with the means to read its reply.
//!
//! A [`Chat`] joins a tokenizer, a chat template and a tool-call dialect. It mends what the template would refuse
//! or drop, renders and encodes the result, and gives the reader and the grammar for the reply.

mod abilities;
mod chat;
mod guard;
mod normalize;
mod opening;
mod pictures;
mod repair;
mod rules;
mod stand_ins;

pub use chat::{Chat, Prompt, ReasoningMarks};
pub use pictures::{PictureTokens, picture_part};
pub use rules::{ReplyRules, ToolChoice};
