//! What a request demands of the reply.

use anyhow::{Context, Result, ensure};
use celer_tools::{Format, Tool};

/// Whether the model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It is not shown the tools.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// What a reply must be. The default demands nothing, beyond the schemas of tools marked `strict`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReplyRules {
    pub tool_choice: ToolChoice,
    /// No more than one call in the reply.
    pub single_call: bool,
    /// What an answer must be, if it is not a call.
    pub format: Option<Format>,
}

impl ReplyRules {
    /// The request's tools that the model may call.
    pub(crate) fn callable(&self, mut tools: Vec<Tool>) -> Result<Vec<Tool>> {
        match &self.tool_choice {
            ToolChoice::Auto => {}
            ToolChoice::None => tools.clear(),
            ToolChoice::Required => {
                ensure!(!tools.is_empty(), "tool_choice requires a call, but there are no tools")
            }
            ToolChoice::Named(name) => {
                let tool = tools.into_iter().find(|tool| tool.name == *name);
                tools =
                    vec![tool.with_context(|| {
                        format!("tool_choice names {name:?}, which is not among the tools")
                    })?];
            }
        }
        Ok(tools)
    }

    pub(crate) fn several_calls(&self) -> bool {
        !self.single_call && !matches!(self.tool_choice, ToolChoice::Named(_))
    }

    pub(crate) fn forces_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }
}
