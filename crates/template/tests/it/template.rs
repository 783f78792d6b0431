//! Finding and rendering chat templates.

use celer_template::{ChatRequest, ChatTemplate, Date, Message};
use celer_text_fixtures::{assert_fails, folder, path, read_json};
use serde_json::json;

fn render(source: &str) -> anyhow::Result<String> {
    ChatTemplate::new(source).render(&ChatRequest::user("Hi"))
}

fn render_folder(files: &[(&str, &str)], request: &ChatRequest) -> String {
    ChatTemplate::load(folder(files)).unwrap().unwrap().render(request).unwrap()
}

#[test]
fn snippets_render_as_in_transformers() {
    let reference = read_json(&path("crates/template/tests/data/snippets.json"));
    let request: ChatRequest = serde_json::from_value(reference["request"].clone()).unwrap();
    let date = reference["date"].as_str().unwrap().parse().ok();
    let snippets: Vec<_> = include_str!("../data/snippets.txt").lines().collect();
    let prompts = reference["prompts"].as_array().unwrap();
    assert_eq!(snippets.len(), prompts.len(), "run record_snippets.py");

    let differences = snippets.iter().zip(prompts).filter_map(|(snippet, expected)| {
        let template = ChatTemplate::new(snippet.replace('⏎', "\n").replace('␍', "\r")).with_date(date);
        let ours = template.render(&request).map_err(|error| error.to_string());
        (ours.as_deref().ok() != expected.as_str())
            .then(|| format!("{snippet}\n  ours   {ours:?}\n  theirs {:?}\n", expected.as_str()))
    });
    let differences: String = differences.collect();
    assert!(differences.is_empty(), "\n{differences}");
}

#[test]
fn a_template_is_found_in_each_of_its_homes() {
    let jinja = ("chat_template.jinja", "\u{FEFF}jinja\r\n{{ bos_token }}\r\n");
    let config = ("tokenizer_config.json", r#"{"chat_template": "config", "bos_token": {"content": "<s>"}}"#);
    let side = ("chat_template.json", "\u{FEFF}{\"chat_template\": \"side\", \"max\": -Infinity}");
    let request = ChatRequest::user("Hi");
    assert_eq!(render_folder(&[jinja, config, side], &request), "jinja\n<s>");
    assert_eq!(render_folder(&[config, side], &request), "config");
    assert_eq!(render_folder(&[side], &request), "side");
    assert!(ChatTemplate::load(folder(&[("tokenizer_config.json", "{}")])).unwrap().is_none());

    assert_fails(
        ChatTemplate::load(folder(&[("tokenizer_config.json", "{")])),
        "config.json is not valid JSON",
    );
    assert_fails(
        ChatTemplate::load(folder(&[("chat_template.json", r#"{"chat_template": 1}"#)])),
        "a string",
    );
}

#[test]
fn tools_choose_the_tool_use_template() {
    let named = json!({"chat_template": [
        {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]})
    .to_string();
    let in_config = [("tokenizer_config.json", named.as_str())];
    let in_files = [("chat_template.jinja", "plain"), ("additional_chat_templates/tool_use.jinja", "tools")];
    for files in [&in_config[..], &in_files] {
        let mut request = ChatRequest::user("Hi");
        assert_eq!(render_folder(files, &request), "plain");
        request.tools = Some(Vec::new());
        assert_eq!(render_folder(files, &request), "tools");
    }
}

#[test]
fn special_tokens_come_from_both_files_and_the_request() {
    let files = [
        (
            "chat_template.jinja",
            "{{ bos_token }} {{ eos_token }} {{ pad_token is defined }} {{ image_token }}",
        ),
        ("tokenizer_config.json", r#"{"bos_token": "old", "pad_token": null, "image_token": "<i>"}"#),
        ("special_tokens_map.json", r#"{"bos_token": {"content": "<s>"}, "eos_token": "</s>"}"#),
    ];
    let mut request = ChatRequest::user("Hi");
    assert_eq!(render_folder(&files, &request), "<s> </s> False <i>");
    request.chat_template_kwargs.insert("eos_token".into(), "!".into());
    assert_eq!(render_folder(&files, &request), "<s> ! False <i>");
}

#[test]
fn the_last_message_can_be_continued() {
    let mut request = ChatRequest::new(vec![Message::new("assistant", "It is ")]);
    request.chat_template_kwargs.insert("continue_final_message".into(), true.into());
    let render = |source| ChatTemplate::new(source).render(&request);
    assert_eq!(render("[{{ messages[0].content }}]{{ add_generation_prompt }}").unwrap(), "[It is ");
    assert_eq!(render("[{{ messages[0].content | trim }}]").unwrap(), "[It is");
    assert_fails(render("nothing"), "drops the message");
}

#[test]
fn failures_say_what_and_where() {
    let refusal = "{% macro m() %}{{ raise_exception('Roles must alternate') }}{% endmacro %}{{ m() }}";
    assert_fails(render(refusal), "refuses this conversation: Roles must alternate");
    assert_fails(render("a\n\n{% if %}"), "at line 3: syntax error");
    assert_fails(render("a\n{{ x.y }}"), "at line 2: undefined value");
    assert_fails(ChatTemplate::new("").render(&ChatRequest::default()), "no messages");
    for date in ["2026-02-30", "25/12/2026", "2026-12-25T00:00", ""] {
        assert_fails(date.parse::<Date>(), "YYYY-MM-DD");
    }
}

#[test]
fn a_template_cannot_loop_or_allocate_without_bound() {
    let repeat = |body: &str| {
        format!(
            "{{% set ns = namespace(x='a') %}}{{% for i in range(99999) %}}{body}{{% endfor %}}{{{{ ns.x }}}}"
        )
    };
    for source in [
        repeat("{% for j in range(99999) %}{% endfor %}"),
        repeat("{% set ns.x = ns.x ~ ns.x %}"),
        repeat("{% set ns.x = [ns.x] %}"),
        repeat("{% set ns.x = [ns.x, ns.x] %}"),
        repeat("{% set ns.x = ns %}"),
        repeat("{{ 'a' * 9999999 }}"),
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}".into(),
        "{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}".into(),
        "{{ (['a' * 9999999] * 9999) | tojson }}".into(),
        "{{ (['a' * 9999999] * 9999) | join }}".into(),
        "{{ ''.join(['a' * 9999999] * 9999) }}".into(),
        "{{ '' ~ ['a' * 9999] * 99999999 }}".into(),
        "{{ 'a'.center(999999999999) }}".into(),
        "{{ [1] | tojson(indent=999999999999) }}".into(),
        "{{ '{:>999999999999}'.format(1) }}".into(),
        "{{ ('{0}' * 9999).format('a' * 9999999) }}".into(),
        "{{ ('%(a)s' * 9999) % {'a': 'a' * 9999999} }}".into(),
        "{{ ('a' * 99999) | replace('a', 'b' * 999999) }}".into(),
        "{{ ('a\n' * 99999) | indent(999999) }}".into(),
        "{{ (['a' * 9999999] * 9999) | upper }}".into(),
        "{{ (['a' * 9999999] * 9999) | replace('a', '') }}".into(),
        "{{ (['a' * 9999999] * 9999) | title }}".into(),
        "{{ (['a' * 9999999] * 9999) | pprint }}".into(),
        "{{ range(99999) | map(attribute='a', default='a' * 9999999) | title }}".into(),
        format!("{{% set a, b = [], [] %}}{}{{{{ a == b }}}}", "{% set a, b = [a, a], [b, b] %}".repeat(99)),
        "{% set a = [a] %}".repeat(50000),
        format!("{{% if x %}}{}{{% endif %}}{{{{ x.y }}}}", "{% elif x %}".repeat(50000)),
        format!(
            "{{% if x %}}{}{{{{ x{} }}}}{{% endif %}}{{{{ x.y }}}}",
            "{% elif x %}".repeat(300),
            "+x".repeat(300)
        ),
        format!("{{{{ x{} }}}}", ".x".repeat(300)),
        format!("{{{{ x{} }}}}", " + x".repeat(300)),
        "{{ '%999999999999s' % 1 }}".into(),
        "{% include 'other.jinja' %}".into(),
        format!("{{{{ {}1{} }}}}", "(".repeat(9999), ")".repeat(9999)),
        format!("{{{{ x{} }}}}", " + x".repeat(99999)),
    ] {
        assert_fails(render(&source), "the chat template");
    }
}

#[test]
fn what_minijinja_does_not_count_is_bounded_too() {
    const SPENT: &str = "limit of time and memory";
    const OPAQUE: &str = "can't hold a namespace, a loop or a function";
    let big = |expression: &str| format!("{{% set big = 'a' * 9999999 %}}{{{{ {expression} }}}}");
    let constant = format!("['{}']", "a".repeat(9999));
    for (source, expected) in [
        // Constants are worked out as the template compiles.
        (format!("{{{{ '' ~ {constant} * 99999999 }}}}"), SPENT),
        (format!("{{{{ (99999999 * {constant}) | pprint }}}}"), SPENT),
        (format!("{{% block b %}}{}{{% endblock %}}", big("([big] * 9999) | pprint")), SPENT),
        (
            format!("{{% set d = dict %}}{}{{{{ a | pprint }}}}", "{% set a = d(x=a, y=a) %}".repeat(99)),
            SPENT,
        ),
        ("{% set ns = namespace() %}{% set ns.x = ns %}{{ ns | pprint }}".into(), OPAQUE),
        ("{% set ns = namespace() %}{% for x in [1] %}{% set ns.x = loop %}{% endfor %}".into(), OPAQUE),
        ("{% for x in [1] %}{{ loop.changed(loop) }}{% endfor %}".into(), OPAQUE),
        ("{% set a = cycler(a) %}".repeat(2), OPAQUE),
        ("{% set a = {'k': a}.items %}".repeat(2), OPAQUE),
        ("{% for x in [1] %}{{ loop.cycle() }}{% endfor %}".into(), "needs a value"),
        ("{{ '{: >999999999999}'.format(1) }}".into(), "width and precision"),
        ("{{ '% 999999999999d' % 1 }}".into(), "width and precision"),
        ("{{ '%(a b).70000f' % {'a b': 1.5} }}".into(), "width and precision"),
        ("{{ strftime_now('%255d' * 999999) }}".into(), "a date's format"),
        (big("big.split('a')"), SPENT),
        (big("big.strip(big)"), SPENT),
        (big("range(999) | join(attribute=big)"), SPENT),
        (big("range(9999) | selectattr(big) | list"), SPENT),
        (big("range(9999) | groupby('a', default=big)"), SPENT),
    ] {
        assert_fails(render(&source), expected);
    }
}

#[test]
fn a_format_may_hold_any_text_but_in_its_keys() {
    for source in ["'%(é)s' % {'é': 1}", "'%(a%%é' % {}", "'{0[é]}'.format({'é': 1})", "'{0[}é'.format(1)"]
    {
        assert_fails(render(&format!("{{{{ {source} }}}}")), "must be ASCII");
    }
    assert_eq!(render("{{ '%%(é) %(a)s (é)' % {'a': 1} }}").unwrap(), "%(é) 1 (é)");
    assert_eq!(render("{{ '{{[é] {0[a]} [é]'.format({'a': 1}) }}").unwrap(), "{[é] 1 [é]");
}

#[test]
fn a_slice_takes_the_least_stride() {
    let source =
        "{% set by = -9223372036854775807 - 1 %}{{ 'abé'[::by] }} {{ [1, 2][::by] }} {{ 'abc'[1:] }}";
    assert_eq!(render(source).unwrap(), "é [2] bc");
}

#[test]
fn a_chain_of_lazy_lists_does_not_overflow_the_stack() {
    for step in ["ns.x * 1", "ns.x[:]", "ns.x | reverse", "ns.x | chain", "[ns.x] | map('reverse') | first"] {
        let source = format!(
            "{{% set ns = namespace(x=range(2)) %}}{{% for i in range(10000) %}}{{% set ns.x = {step} %}}\
             {{% endfor %}}{{{{ ns.x | list }}}}"
        );
        assert_eq!(render(&source).unwrap(), "[0, 1]", "{step}");
    }
    assert_eq!(
        render("{{ 7 // 2 * 3 * -1 ** 2 }} {{ range(*[1, 2 * 2]) | join }} {{ 2 * 'a' }}").unwrap(),
        "9 123 aa"
    );
}

#[test]
fn a_long_conversation_is_within_the_budget() {
    let rescans = "{% for m in messages %}{% for later in messages[loop.index:] %}\
                   {% if later.role == 'tool' %}!{% endif %}{% endfor %}{{ m.content | trim }}{% endfor %}";
    let request = ChatRequest::new(vec![Message::new("user", "x".repeat(1000)); 900]);
    assert_eq!(ChatTemplate::new(rescans).render(&request).unwrap().len(), 900_000);
}

#[test]
fn a_request_file_reads_as_people_save_it() {
    let text = "{\r\n\"messages\": [{\"role\": \"user\", \"content\": \"é\"}], \"tools\": null,\r\n\
                \"chat_template_kwargs\": null, \"model\": \"ignored\"}\r\n";
    let marked = format!("\u{FEFF}{text}");
    let dir = folder(&[("plain", text), ("marked", &marked), ("list", "[[]]"), ("other", "{\"prompt\": 1}")]);
    let wide: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    std::fs::write(dir.path().join("wide"), wide).unwrap();
    let load = |name| ChatRequest::load(dir.path().join(name));
    for name in ["plain", "marked", "wide"] {
        assert_eq!(load(name).unwrap(), ChatRequest::user("é"));
    }
    assert_fails(load("list"), "is not a request like");
    assert_fails(load("other"), "missing field `messages`");
    #[cfg(target_os = "linux")]
    assert_fails(ChatRequest::load("/dev/zero"), "over the limit");
    assert_fails(load("absent"), "there is no request file");
}
