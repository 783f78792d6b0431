//! A conversation and its tools, through repair, rendering and the grammar of each dialect.

use std::sync::LazyLock;

use arbitrary::{Arbitrary, Unstructured};
use celer_chat::{ReplyRules, ToolChoice};
use celer_template::ChatRequest;
use celer_text_fixtures::families::tool_request;
use celer_tools::Grammars;
use serde_json::{Value, json};

use crate::edit::Samples;
use crate::fixtures::{CHATS, TOKENIZER};

/// No template here prints it, so its id could only come from a message.
const CONTROL: &str = "<|endoftext|>";

/// A request file, and whether a call is forced.
#[derive(Debug)]
pub struct Conversation {
    family: usize,
    forced: bool,
    request: Value,
}

impl Arbitrary<'_> for Conversation {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        static SAMPLES: LazyLock<Samples> = LazyLock::new(|| {
            let question = json!(tool_request(true));
            let call =
                |id, arguments| json!({"id": id, "function": {"name": "book", "arguments": arguments}});
            let mut history = question.clone();
            history["messages"] = json!([
                {"role": "developer", "content": "Be brief."},
                {"role": "user", "content": [{"type": "text", "text": CONTROL}]},
                {"role": "user", "content": "Go."},
                {"role": "assistant", "reasoning_content": "Hmm.", "tool_calls": [call("a", "{'day': 1}"), call("b", "")]},
                {"role": "tool", "tool_call_id": "b", "content": CONTROL},
                {"role": "tool", "content": "Full."},
            ]);
            history["chat_template_kwargs"] = json!({"continue_final_message": false});
            let text = json!({"type": "string", "minLength": 1, "pattern": "^a+$", "format": "date"});
            history["tools"][1] =
                json!({"name": "f", "strict": false, "parameters": {"anyOf": [{"properties": {"a": text}}]}});
            Samples::new(vec![history, question])
        });
        let family = u.choose_index(CHATS.len())?;
        let forced = u.arbitrary()?;
        Ok(Self { family, forced, request: SAMPLES.draw(u)?.1 })
    }
}

impl Conversation {
    /// Only a system turn can spell a control token, and a grammar takes each token that its mask allows.
    pub fn check(&self) -> bool {
        let Ok(request) = serde_json::from_value::<ChatRequest>(self.request.clone()) else { return false };
        let is_trusted = request.messages.iter().any(|message| {
            ["system", "developer"].contains(&message.role()) && json!(message).to_string().contains(CONTROL)
        });
        let tool_choice = if self.forced { ToolChoice::Required } else { ToolChoice::Auto };
        let rules = ReplyRules { tool_choice, ..ReplyRules::default() };
        let Ok(prompt) = CHATS[self.family].prepare(request, &rules) else { return false };
        assert!(is_trusted || !prompt.ids.contains(&TOKENIZER.token_id(CONTROL).unwrap()), "{}", prompt.text);

        static GRAMMARS: LazyLock<Grammars> = LazyLock::new(|| {
            Grammars::new(&TOKENIZER, TOKENIZER.vocab_size(), TOKENIZER.end_tokens()).unwrap()
        });
        let Some(grammar) = prompt.grammar else { return true };
        let Ok(mut matcher) = GRAMMARS.start(&grammar) else { return false };
        for _ in 0..24 {
            let Ok(Some(mask)) = matcher.mask() else { return false };
            let allows = |id: &u32| {
                mask[*id as usize / 32] >> (id % 32) & 1 == 1 && !TOKENIZER.end_tokens().contains(id)
            };
            let Some(token) = (0..TOKENIZER.vocab_size() as u32).rfind(allows) else { break };
            matcher.accept(token).unwrap();
        }
        true
    }
}
