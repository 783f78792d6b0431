//! The library's results, as the dictionaries from which the Python half makes its own classes.

use std::io::Write;

use celer::{AssistantTurn, ChatEvent, Finish, ToolCall};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use serde_json::Value;

/// A tool's name, and its arguments as JSON.
type Call = (String, String);

#[derive(IntoPyObject)]
pub(crate) struct Turn {
    text: String,
    reasoning: String,
    tool_calls: Vec<Call>,
    finish_reason: &'static str,
    usage: Usage,
    /// As JSON.
    message: String,
}

#[derive(Default, IntoPyObject)]
struct Usage {
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
    reasoning_tokens: usize,
}

impl From<AssistantTurn> for Turn {
    fn from(turn: AssistantTurn) -> Self {
        let finish_reason = match turn.end.as_ref().map(|end| &end.finish) {
            Some(Finish::Length) => "length",
            Some(Finish::Loop) => "loop",
            _ if !turn.tool_calls.is_empty() => "tool_calls",
            _ => "stop",
        };
        let usage = turn.end.as_ref().map(|end| Usage {
            prompt_tokens: end.usage.prompt_tokens,
            cached_tokens: end.usage.cached_tokens,
            completion_tokens: end.usage.generated_tokens,
            reasoning_tokens: end.reasoning_tokens,
        });
        Self {
            message: Value::Object(turn.to_message().0).to_string(),
            text: turn.text,
            reasoning: turn.reasoning,
            tool_calls: turn.tool_calls.into_iter().map(call).collect(),
            finish_reason,
            usage: usage.unwrap_or_default(),
        }
    }
}

/// What became of one prompt among many.
#[derive(IntoPyObject)]
pub(crate) enum Outcome {
    Replied(Turn),
    Failed(String),
}

impl From<anyhow::Result<AssistantTurn>> for Outcome {
    fn from(turn: anyhow::Result<AssistantTurn>) -> Self {
        turn.map_or_else(|error| Self::Failed(format!("{error:#}")), |turn| Self::Replied(turn.into()))
    }
}

/// A piece of a stream. The first is empty, and says that the prompt was accepted. The last has the whole turn.
#[derive(Default, IntoPyObject)]
pub(crate) struct Piece {
    text: String,
    reasoning: String,
    tool_call: Option<Call>,
    turn: Option<Turn>,
}

impl Piece {
    /// There is none for the parts of a call that is still being written.
    pub(crate) fn of(event: ChatEvent, so_far: &AssistantTurn) -> Option<Self> {
        Some(match event {
            ChatEvent::Text(text) | ChatEvent::BrokenCall(text) => Self { text, ..Self::default() },
            ChatEvent::Reasoning(reasoning) => Self { reasoning, ..Self::default() },
            ChatEvent::ToolCall(whole) => Self { tool_call: Some(call(whole)), ..Self::default() },
            ChatEvent::Finished(_) => Self { turn: Some(so_far.clone().into()), ..Self::default() },
            _ => return None,
        })
    }
}

fn call(ToolCall { name, arguments, .. }: ToolCall) -> Call {
    (name, arguments)
}

/// Rows of floats, which become one `bytearray` for NumPy to take over.
pub(crate) struct Rows(pub(crate) Vec<Vec<f32>>);

impl<'py> IntoPyObject<'py> for Rows {
    type Target = PyByteArray;
    type Output = Bound<'py, PyByteArray>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let length = self.0.iter().map(|row| size_of_val(&row[..])).sum();
        PyByteArray::new_with(py, length, |mut rest| {
            self.0.iter().try_for_each(|row| Ok(rest.write_all(bytemuck::cast_slice(row))?))
        })
    }
}
