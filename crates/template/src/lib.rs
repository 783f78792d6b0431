//! Chat templates, rendered byte for byte as transformers renders them.
//!
//! ```
//! use celer_template::{ChatRequest, ChatTemplate};
//!
//! let template = ChatTemplate::new("{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}");
//! assert_eq!(template.render(&ChatRequest::user("Hello"))?, "user: Hello");
//! # anyhow::Ok(())
//! ```
//!
//! A conversation is rendered exactly as it is given. `celer-chat` first mends whatever a client sends.

mod budget;
mod builtins;
mod filters;
mod jinja;
mod json;
mod methods;
mod operators;
mod repr;
mod request;
mod source;
mod tekken;
mod template;

pub use jinja::OverBudget;
pub use request::{ChatRequest, Message, REASONING_FIELDS};
pub use template::{ChatTemplate, Date};
