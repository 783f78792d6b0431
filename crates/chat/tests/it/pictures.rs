//! Each picture's text goes where its part stood, whatever the template knows of pictures.

use celer_chat::{Chat, PictureTokens, Prompt, ReplyRules, picture_part};
use celer_template::ChatTemplate;
use celer_text_fixtures::byte_level;
use celer_text_fixtures::families::request;
use serde_json::{Value, json};

const PLACEHOLDER: &str = "<|pad|>";
const TEXTS: [&str; 2] = ["1<|pad|>", "2<|pad|><|pad|>"];
const AS_TEXT: &str = "{{ m.content }}";
const BY_PARTS: &str = "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}\
    {{ '((<|pad|>))' if p.type == 'image' else p.text }}{% endfor %}{% endif %}";

/// The prompt, and the placeholders among its ids.
fn prepare(content: &str, messages: Value) -> (Prompt, usize) {
    let tokenizer = byte_level(&[PLACEHOLDER], &[]);
    let id = tokenizer.token_id(PLACEHOLDER).unwrap();
    let template =
        ChatTemplate::new(format!("{{% for m in messages %}}[{{{{ m.role }}}}:{content}]{{% endfor %}}"));
    let tokens = PictureTokens {
        placeholder: PLACEHOLDER.into(),
        marker: PLACEHOLDER.into(),
        around_marker: ["(".into(), ")".into()],
    };
    let chat = Chat::with_pictures(tokenizer, template, Some(tokens)).unwrap();
    let conversation = request(json!({"messages": messages}));
    let prompt = chat.prepare_with_pictures(conversation, &ReplyRules::default(), &TEXTS).unwrap();
    let placeholders = prompt.ids.iter().filter(|&&token| token == id).count();
    (prompt, placeholders)
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

#[test]
fn a_template_prints_its_own_marker_if_it_has_one() {
    let messages = json!([{"role": "user", "content": [picture_part(), text("or"), picture_part()]}]);
    assert_eq!(prepare(BY_PARTS, messages.clone()).0.text, "[user:((1<|pad|>))or((2<|pad|><|pad|>))]");
    assert_eq!(prepare(AS_TEXT, messages).0.text, "[user:(1<|pad|>)or(2<|pad|><|pad|>)]");
}

#[test]
fn pictures_follow_the_results_that_are_put_in_the_order_of_their_calls() {
    let call = |id| json!({"id": id, "function": {"name": "f", "arguments": "{}"}});
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": [picture_part()]});
    let messages = json!([
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": null, "tool_calls": [call("x"), call("y")]},
        result("y"),
        result("x"),
    ]);
    for content in [AS_TEXT, BY_PARTS] {
        let (prompt, placeholders) = prepare(content, messages.clone());
        let mut by_place = vec![0, 1];
        by_place.sort_by_key(|&picture| prompt.text.find(TEXTS[picture]).unwrap());
        assert_eq!((prompt.pictures, placeholders), (by_place, 3), "{}", prompt.text);
    }
}

#[test]
fn no_text_can_spell_a_placeholder() {
    let messages = json!([
        {"role": "system", "content": PLACEHOLDER},
        {"role": "user", "content": [text("<|pa"), picture_part(), text(PLACEHOLDER), picture_part()]},
        {"role": "assistant", "content": PLACEHOLDER},
        {"role": "user", "content": [text("<|pa"), text("d|>")]},
    ]);
    for content in [AS_TEXT, BY_PARTS] {
        assert_eq!(prepare(content, messages.clone()).1, 3);
    }
}
