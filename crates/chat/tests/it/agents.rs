//! Whatever an agent sends back is taken, all of it reaches the prompt, and the prompt's start stays the same.

use celer_chat::{Chat, ReplyRules};
use celer_template::ChatTemplate;
use celer_text_fixtures::byte_level;
use celer_text_fixtures::families::{FAMILIES, request, template};
use serde_json::{Value, json};

fn said(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

/// Every kind of turn that the model can take. Its words end with the step's number.
fn replies(step: usize) -> Vec<Value> {
    let call = |letter| {
        let arguments = json!({"city": format!("CITY_{letter}{step}")}).to_string();
        json!({"id": format!("call_{letter}{step}"), "function": {"name": "weather", "arguments": arguments}})
    };
    let mut replies = Vec::new();
    for calls in [json!([]), json!([call("A")]), json!([call("A"), call("B")])] {
        for (thinks, speaks) in [(false, true), (true, true), (true, false), (false, false)] {
            let reasoning = thinks.then(|| format!("thought {step}"));
            let text = speaks.then(|| format!("TEXT_{step}"));
            replies.push(json!({"role": "assistant", "reasoning_content": reasoning, "content": text, "tool_calls": calls}));
        }
    }
    replies
}

fn results(reply: &Value) -> Vec<Value> {
    let result = |call: &Value| {
        let text = call["id"].as_str().unwrap().replace("call", "RESULT");
        json!({"role": "tool", "tool_call_id": call["id"], "content": text})
    };
    reply["tool_calls"].as_array().unwrap().iter().map(result).collect()
}

/// The words in capitals, which must all reach the prompt.
fn words(messages: &[Value]) -> Vec<String> {
    let text = json!(messages).to_string();
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with(|c: char| c.is_ascii_uppercase())).map(str::to_owned).collect()
}

/// What goes wrong in an agent's conversations with this template.
pub(crate) fn faults(template: &ChatTemplate) -> Vec<String> {
    let chat = Chat::new(byte_level(&[], &[]), template.clone()).unwrap();
    // Templates trip over schemas like these.
    let odd = json!({"type": "object", "properties": {"a": {"type": ["string", "null"]}, "b": true, "c": {"type": "array"}}});
    let city =
        json!({"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}});
    let render = |messages: &[Value], schema: &Value| {
        let tools = json!([{"name": "weather", "description": "DESCRIPTION", "parameters": schema}]);
        let prompt =
            chat.prepare(request(json!({"messages": messages, "tools": tools})), &ReplyRules::default());
        let text = prompt.map_err(|error| format!("{error:#} in {}", json!(messages)))?.text;
        let lost = Vec::from_iter(
            words(messages).into_iter().chain(["DESCRIPTION".into()]).filter(|word| !text.contains(word)),
        );
        if lost.is_empty() { Ok(text) } else { Err(format!("{lost:?} lost from {}", json!(messages))) }
    };
    let start = [said("system", "SYSTEM_0"), said("developer", "DEVELOPER_0"), said("user", "USER_0")];
    let mut faults = Vec::from_iter(render(&start, &odd).err());

    let user = said("user", "USER_1");
    let system = said("system", "SYSTEM_1");
    let orphan = said("tool", "ORPHAN_1");
    for reply in replies(1) {
        let results = results(&reply);
        let results = if results.is_empty() { vec![orphan.clone()] } else { results };
        let mut followers = vec![
            results.clone(),
            vec![user.clone()],
            vec![system.clone()],
            vec![system.clone(), user.clone()],
        ];
        followers.extend([
            [&results[..], std::slice::from_ref(&user)].concat(),
            [&results[..], std::slice::from_ref(&system)].concat(),
        ]);
        for follower in followers {
            let messages = [&start[..], std::slice::from_ref(&reply), &follower].concat();
            let answered = [&messages[..], &[said("assistant", "TEXT_2"), said("user", "USER_2")]].concat();
            faults.extend(render(&messages, &city).and_then(|_| render(&answered, &city)).err());
        }
    }

    // A system turn after each result changes the start of the prompt no more than the template does without.
    let keeps_start = |with_notes: bool| {
        let step = |number| {
            let reply = replies(number).swap_remove(5);
            let note = with_notes.then(|| said("system", &format!("SYSTEM_{number}")));
            Vec::from_iter([reply.clone()].into_iter().chain(results(&reply)).chain(note))
        };
        let first = [&start[..], &step(1)].concat();
        let second = step(2);
        let before = render(&first, &city)?;
        let after = render(&[first, second].concat(), &city)?;
        let last = if with_notes { "SYSTEM_1" } else { "RESULT_A1" };
        Ok::<_, String>(
            after.starts_with(&before[..before.rfind(last).unwrap() + last.len()])
                && before.rfind(last) > before.find("CITY_A1"),
        )
    };
    match (keeps_start(false), keeps_start(true)) {
        (Ok(true), Ok(false)) => faults.push("a later system turn changes the prompt's start".into()),
        (plain, with_notes) => faults.extend(plain.and(with_notes).err()),
    }
    faults.truncate(2);
    faults
}

/// Templates that insist on what published ones do.
const STRICT_TEMPLATES: [&str; 4] = [
    // Turns alternate, not counting calls and results, and the system prompt goes before a last user turn.
    "{% set ns = namespace(turns=0) %}{{ tools | tojson }}{% for m in messages %}\
     {% if m.role == 'system' %}{{ raise_exception('No') if not loop.first }}\
     {% elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>\
     {% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]\
     {% else %}{{ raise_exception('No') if (m.role == 'user') != (ns.turns is even) or (m.role != 'user' and not m.content) }}\
     {% set ns.turns = ns.turns + 1 %}{% if m.role == 'user' %}[INST]\
     {{ messages[0].content ~ '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]\
     {% else %}{{ m.content }}</s>{% endif %}{% endif %}{% endfor %}",
    // A call goes with reasoning or with text, and a result needs a call.
    "{% for t in tools or [] %}{{ t.function.description }}{{ t.function.name }}\
     {% for p in t.function.parameters.properties.values() %}{{ p.type + '' }}{% endfor %}{% endfor %}\
     {% for m in messages %}{% if m.tool_calls %}{{ raise_exception('No') if m.content and m.thinking }}\
     {% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}\
     {% set f = m.tool_calls[0].function %}\
     <|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>\
     {% elif m.role != 'system' or loop.first %}\
     {{ raise_exception('No') if m.role == 'tool' and not messages | selectattr('tool_calls') | list }}\
     <|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}\
     {% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}",
    // Reasoning is a part of the content.
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}\
     {% for part in m.content %}{{ '[THINK]' ~ part.thinking ~ '[/THINK]' if part.thinking else part.text }}{% endfor %}\
     {% endif %}{% endfor %}",
    // Nothing but a user and a model, in turns.
    "{% for m in messages %}{{ raise_exception('No') if m.role != ['user', 'assistant'][loop.index0 % 2] }}[{{ m.content }}]{% endfor %}",
];

#[test]
fn no_conversation_is_refused_or_loses_a_part() {
    let families = FAMILIES.iter().map(|(name, _)| template(name));
    for template in families.take(4).chain(STRICT_TEMPLATES.map(ChatTemplate::new)) {
        assert_eq!(faults(&template), [""; 0], "{}", template.source(true).unwrap());
    }
}

fn render(source: &str, messages: &[Value]) -> String {
    let chat = Chat::new(byte_level(&[], &[]), ChatTemplate::new(source)).unwrap();
    let tools = json!([{"name": "weather"}]);
    chat.prepare(request(json!({"messages": messages, "tools": tools})), &ReplyRules::default()).unwrap().text
}

#[test]
fn what_a_template_has_no_place_for_goes_where_the_model_wrote_it() {
    let reply = replies(1).swap_remove(5);
    let round = [vec![said("system", "S"), said("user", "U"), reply.clone()], results(&reply)].concat();
    let call = r#"TEXT_1[TOOL_CALLS][{"name": "weather", "arguments": {"city": "CITY_A1"}}]</s>[RESULT]RESULT_A1[/RESULT]"#;
    assert!(render(STRICT_TEMPLATES[0], &round).ends_with(&format!("[INST]S\n\nU[/INST]{call}")));
    let interrupted = render(STRICT_TEMPLATES[0], &[&round[..], &[said("user", "V")]].concat());
    assert!(interrupted.ends_with(&format!("[INST]U[/INST]{call}</s>[INST]S\n\nV[/INST]")), "{interrupted}");

    let expected = "<|start|>assistant<|channel|>analysis<|message|>thought 1<|end|>\
        <|start|>assistant<|channel|>commentary<|message|>TEXT_1<|end|><|start|>assistant to=functions.weather";
    assert!(render(STRICT_TEMPLATES[1], &round).contains(expected));
    assert!(render(STRICT_TEMPLATES[2], &round).contains("[assistant][THINK]thought 1[/THINK]TEXT_1"));
    let inline = "{# <think></think> #}{% for m in messages %}[{{ m.content }}]{% endfor %}";
    assert!(render(inline, &round).contains("[<think>\nthought 1\n</think>\nTEXT_1"));
}

#[test]
fn a_replayed_number_keeps_every_digit() {
    let numbers =
        "[123456789012345678901234567890123456789012345, -0.12345678901234567890123, 1e400, 7310946285]";
    let call = json!({"function": {"name": "weather", "arguments": format!(r#"{{"n": {numbers}}}"#)}});
    let prompt = render(
        template("hermes").source(true).unwrap(),
        &[said("user", "U"), json!({"role": "assistant", "tool_calls": [call]})],
    );
    assert!(prompt.contains(numbers), "{prompt}");
}
