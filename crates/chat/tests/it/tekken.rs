//! The built-in template of a folder that has only a `tekken.json`, against mistral-common's prompts.

use celer_chat::{Chat, ReplyRules};
use celer_template::{ChatRequest, ChatTemplate};
use celer_text_fixtures::families::request;
use celer_text_fixtures::folder;
use celer_text_fixtures::tekken::{self, RecordedChat, recordings};
use celer_tokenizer::Tokenizer;
use serde_json::{Value, json};

fn template(file: &Value) -> ChatTemplate {
    ChatTemplate::load(tekken::folder(file)).unwrap().unwrap()
}

#[test]
fn every_version_gives_the_ids_of_mistral_common() {
    for recording in recordings() {
        let tokenizer = Tokenizer::load(tekken::folder(&recording.file)).unwrap();
        let chat = Chat::new(tokenizer.clone(), template(&recording.file)).unwrap();
        assert!(chat.notes().is_empty(), "{:?}", chat.notes());
        for RecordedChat { name, request, ids } in recording.chats {
            let prompt = chat.prepare(request, &ReplyRules::default()).unwrap();
            let bytes = Vec::from_iter(ids.iter().flat_map(|&id| tokenizer.token_bytes(id)).copied());
            assert_eq!(prompt.text, String::from_utf8(bytes).unwrap(), "v{}: {name}", recording.version);
            assert_eq!(prompt.ids, ids, "v{}: {name}", recording.version);
        }
    }
}

#[test]
fn every_version_carries_an_agents_conversation() {
    for recording in recordings() {
        assert_eq!(crate::agents::faults(&template(&recording.file)), [""; 0], "v{}", recording.version);
    }
}

#[test]
fn only_an_id_that_the_model_would_not_know_is_replaced() {
    let file = tekken::file(11);
    let chat = Chat::new(Tokenizer::load(tekken::folder(&file)).unwrap(), template(&file)).unwrap();
    let calls = ["call_from_a_client", "abcDEF123"].map(|id| json!({"id": id, "function": {"name": "f"}}));
    let conversation = request(json!({"messages": [
        {"role": "user", "content": "U"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_from_a_client", "content": "R"},
    ]}));
    assert_eq!(
        chat.prepare(conversation, &ReplyRules::default()).unwrap().text,
        "<s>[INST]U[/INST][TOOL_CALLS]f[CALL_ID]call00000[ARGS]{}[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{}</s>\
         [TOOL_RESULTS]call00000[TOOL_CONTENT]R[/TOOL_RESULTS]"
    );
}

#[test]
fn an_effort_becomes_one_that_the_model_has() {
    let template = template(&tekken::file(15));
    for (variables, effort) in [
        (json!({"reasoning_effort": "medium"}), "high"),
        (json!({"enable_thinking": true}), "high"),
        (json!({"reasoning_effort": "low", "enable_thinking": false}), "none"),
    ] {
        let messages = json!([{"role": "user", "content": "U"}]);
        let prompt =
            template.render(&request(json!({"messages": messages, "chat_template_kwargs": variables})));
        let settings = format!(r#"[MODEL_SETTINGS]{{"reasoning_effort": "{effort}"}}[/MODEL_SETTINGS]"#);
        assert_eq!(prompt.unwrap(), format!("<s>{settings}[INST]U[/INST]"));
    }
}

#[test]
fn a_folders_own_template_wins_and_is_given_the_special_tokens() {
    let file = tekken::file(13);
    let own = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}";
    let base = folder(&[("tekken.json", &file.to_string()), ("chat_template.jinja", own)]);
    let adapter = tekken::folder(&file);
    for template in [ChatTemplate::load(&base), ChatTemplate::load_over(adapter.path(), base.path())] {
        assert_eq!(template.unwrap().unwrap().render(&ChatRequest::user("U")).unwrap(), "<s>U</s>");
    }
}

#[test]
fn an_unknown_version_has_a_tokenizer_but_no_template() {
    let mut file = tekken::file(15);
    file["config"]["version"] = "v99".into();
    let dir = tekken::folder(&file);
    assert_eq!(Tokenizer::load(&dir).unwrap().encode("[INST]").unwrap(), [3]);
    assert!(ChatTemplate::load(&dir).unwrap().is_none());
}
