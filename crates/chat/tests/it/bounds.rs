//! That preparing a conversation costs only what it is allowed to.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use celer_allowance::Stopped;
use celer_chat::{Chat, ReplyRules};
use celer_template::{ChatRequest, ChatTemplate};
use celer_text_fixtures::byte_level;
use serde_json::{Value, json};

#[test]
fn preparing_stops_at_its_allowance_and_when_it_is_cancelled() {
    let template = ChatTemplate::new("{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}");
    let chat = Chat::new(byte_level(&[], &[]), template).unwrap();
    let prepare = |request: &Value, is_cancelled: bool| {
        let request: ChatRequest = serde_json::from_value(request.clone()).unwrap();
        let work = || chat.prepare(request, &ReplyRules::default()).is_ok();
        celer_allowance::within(4 << 20, &Arc::new(AtomicBool::new(is_cancelled)), work)
    };
    let calling = |numbers: usize| {
        let call = json!({"name": "f", "arguments": json!({"a": vec![0; numbers]}).to_string()});
        json!({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]})
    };
    assert_eq!(prepare(&calling(10), false), Ok(true));
    assert_eq!(prepare(&calling(10), true), Err(Stopped::Cancelled));
    assert_eq!(prepare(&calling(50_000), false), Err(Stopped::OutOfMemory));
}
