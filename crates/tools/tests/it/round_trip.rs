//! Any arguments, as a model's own template renders them, pass its grammar and are read back as they were.

use celer_chat::{Chat, Prompt, ReplyRules, ToolChoice};
use celer_template::{ChatRequest, ChatTemplate, Message};
use celer_text_fixtures::byte_level;
use celer_text_fixtures::families::{FAMILIES, read, request, template};
use celer_tokenizer::Tokenizer;
use celer_tools::{GrammarMatcher, Grammars};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::grammar::{END, WIDTH, follows};

/// Stands for a number that is too long for a `Value`.
const SHORT_NUMBER: &str = "123454321";
const LONG_NUMBER: &str = "1234567890123456789012345678901234567890";

fn tools() -> Value {
    let described = |schema: Value| with(schema, "description", "An argument.".into());
    let text = described(json!({"type": "string"}));
    let point = json!({"type": "object", "properties": {"x": {"type": "number"}, "tags": {"type": "array", "items": text}}});
    let save = json!({"type": "object", "required": ["text", "path"], "additionalProperties": false, "properties": {"text": text, "path": with(text.clone(), "maxLength", 4096.into())}});
    let plot = json!({"type": "object", "required": ["count"], "$defs": {"point": point}, "properties": {
        "count": described(json!({"type": "integer", "minimum": 0})),
        "scale": described(json!({"type": "number"})),
        "visible": described(json!({"type": "boolean"})),
        "style": described(json!({"type": "string", "enum": ["7", "dashed line"]})),
        "day": described(json!({"type": "string", "format": "date"})),
        "label": described(json!({"anyOf": [{"type": "string", "maxLength": 20}, {"type": "null"}]})),
        "points": described(json!({"type": "array", "items": {"$ref": "#/$defs/point"}})),
        "extra": described(json!({"type": "object", "additionalProperties": {"type": "boolean"}})),
    }});
    let empty = json!({"type": "object", "properties": {}});
    let tool = |(name, schema)| json!({"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}});
    [("save", save), ("plot", plot), ("save_all", empty)].into_iter().map(tool).collect()
}

fn with(mut object: Value, key: &str, value: Value) -> Value {
    object[key] = value;
    object
}

fn question() -> ChatRequest {
    request(json!({"messages": [{"role": "user", "content": "Question"}], "tools": tools()}))
}

fn own_turn(content: Option<&str>) -> Message {
    serde_json::from_value(json!({"role": "assistant", "content": content, "reasoning_content": ""})).unwrap()
}

/// A model that writes its calls just as its template does.
struct Model<'a> {
    template: &'a ChatTemplate,
    tokenizer: Tokenizer,
    /// With a forced call, with no more than one, and with strict tools.
    matchers: Vec<GrammarMatcher>,
    prompt: Prompt,
}

impl<'a> Model<'a> {
    fn new(template: &'a ChatTemplate, special_tokens: &[&str]) -> Result<Self, String> {
        let tokenizer = byte_level(special_tokens, &[]);
        let chat = Chat::new(tokenizer.clone(), template.clone()).unwrap();
        let mut strict = question();
        strict.tools.iter_mut().flatten().for_each(|tool| tool["function"]["strict"] = true.into());
        let prepare = |request, rules| chat.prepare(request, &rules).map_err(|error| format!("{error:#}"));
        let prompts = [
            prepare(question(), ReplyRules { tool_choice: ToolChoice::Required, ..ReplyRules::default() })?,
            prepare(question(), ReplyRules { single_call: true, ..ReplyRules::default() })?,
            prepare(strict, ReplyRules::default())?,
        ];
        let grammars = Grammars::new(&tokenizer, WIDTH, &[END]).unwrap();
        let matchers = prompts.iter().map(|prompt| grammars.start(prompt.grammar.as_ref().unwrap()));
        let matchers = matchers.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
        let [prompt, ..] = prompts;
        Ok(Self { template, tokenizer, matchers, prompt })
    }

    /// What the template renders after the question, given this turn.
    fn render(&self, turn: Option<Message>) -> Option<String> {
        let mut request = question();
        request.chat_template_kwargs.insert("add_generation_prompt".into(), turn.is_none().into());
        request.messages.extend(turn);
        // Some templates can't show every schema, and some know an id by the name in it.
        let plain = json!({"type": "function", "function": {"name": "save", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}});
        request.tools = Some(vec![plain]);
        Some(self.template.render(&request).ok()?.split_once("Question")?.1.to_owned())
    }

    /// The model's own part of a turn with these calls, if the template shows them all.
    fn write(&self, calls: &[(&str, Value)]) -> Option<String> {
        let turn = |(content, named_ids, as_text): (Option<&str>, bool, bool)| {
            let call = |(number, (name, arguments)): (usize, &(&str, Value))| {
                let id = if named_ids {
                    format!("functions.{name}:{number}")
                } else {
                    format!("call0000{number}")
                };
                let arguments = if as_text { arguments.to_string().into() } else { arguments.clone() };
                json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
            };
            let mut message = own_turn(content);
            message.0.insert("tool_calls".into(), calls.iter().enumerate().map(call).collect());
            self.render(Some(message)).filter(|turn| {
                calls.iter().all(|(name, arguments)| {
                    turn.matches(name).count() > arguments.to_string().matches(name).count()
                })
            })
        };
        let turn = [None, Some("")]
            .into_iter()
            .flat_map(|content| [(content, false, false), (content, false, true), (content, true, false)])
            .find_map(turn)?;
        let invitation = self.render(None)?;
        let answered = self.render(Some(own_turn(Some("Answer"))))?;

        // The prompt has the turn's header. The template may repeat it, or lay empty reasoning out in another way.
        let name_at = turn.find(calls[0].0)?;
        let overlap = |end: &usize| turn.get(..*end).is_some_and(|start| ends_alike(&invitation, start));
        let mut own = &turn[(1..=name_at).rfind(overlap).unwrap_or(0)..];
        let marks = self.prompt.reasoning.as_ref();
        let close = marks.map_or("</think>", |marks| &marks.close);
        let before_name = &own[..own.find(calls[0].0)?];
        if let Some(at) = before_name.rfind(close).filter(|_| marks.is_none_or(|marks| marks.is_open)) {
            own = &own[at + close.len()..];
        }
        let turn_end = answered.rsplit_once("Answer")?.1;
        // The turn ends with the last tag after an answer, unless the template goes on to invite another.
        let own = own.strip_suffix(invitation.as_str()).unwrap_or(own);
        let last_tag = Some(turn_end[turn_end.rfind('<').unwrap_or(0)..].trim())
            .filter(|tag| !tag.is_empty() && !turn_end.ends_with(&invitation));
        let end_tokens = self
            .tokenizer
            .end_tokens()
            .iter()
            .map(|&id| str::from_utf8(self.tokenizer.token_bytes(id)).unwrap());
        let name_at = own.find(calls[0].0)?;
        let end = end_tokens
            .chain(last_tag)
            .filter_map(|end| {
                let in_values =
                    calls.iter().map(|(_, arguments)| arguments.to_string().matches(end).count()).sum();
                own[name_at..].match_indices(end).nth(in_values).map(|(at, _)| at)
            })
            .min();
        let own = &own[..end.map_or(own.len(), |end| name_at + end)];
        // Cohere's first template follows every turn with one of its own.
        let own = own.split("<|START_OF_TURN_TOKEN|>").next().unwrap();
        let close = if marks.is_some_and(|marks| marks.is_open) { close } else { "" };
        Some([close, own].concat().replace(SHORT_NUMBER, LONG_NUMBER))
    }

    fn check(&self, calls: &[(&str, Value)], matchers: &[GrammarMatcher]) -> Result<(), String> {
        let Some(text) = self.write(calls) else {
            // Some templates take one call in a turn.
            return if calls.len() > 1 { Ok(()) } else { Err(format!("it does not render {calls:?}")) };
        };
        let tokens = self.tokenizer.encode(&text).unwrap();
        for matcher in matchers {
            follows(matcher.clone(), &tokens).map_err(|count| {
                let allowed: Vec<u8> = tokens[..count]
                    .iter()
                    .flat_map(|&token| self.tokenizer.token_bytes(token))
                    .copied()
                    .collect();
                let (allowed, rest) = text.as_bytes().split_at(allowed.len());
                let before = &allowed[allowed.len().saturating_sub(80)..];
                format!(
                    "the grammar stops between {:?} and {:?}",
                    String::from_utf8_lossy(before),
                    String::from_utf8_lossy(rest)
                )
            })?;
        }
        let mut detokenizer = self.prompt.detokenizer.clone();
        let reply = read(self.prompt.parser.clone(), tokens.iter().map(|&token| detokenizer.push(token)));
        let parsed = reply.calls.iter().map(|call| {
            let (name, arguments) = call.split_once(' ').unwrap();
            (name, serde_json::from_str::<Value>(&arguments.replace(LONG_NUMBER, SHORT_NUMBER)).unwrap())
        });
        let is_same =
            parsed.eq(calls.iter().cloned()) && reply.content.is_empty() && reply.reasoning.is_empty();
        is_same.then_some(()).ok_or_else(|| format!("{reply:?} is read from {text:?}"))
    }

    fn sample(&self) -> Option<String> {
        self.write(&[("save", json!({"text": "VALUE", "path": "VALUE"}))])
    }

    /// The pieces of the model's markup, and longer stretches of it up to a whole call.
    fn markup(&self) -> Option<Vec<String>> {
        let sample = self.sample()?;
        let [head, middle, tail] = Vec::from_iter(sample.split("VALUE")).try_into().ok()?;
        let mut pieces = Vec::from_iter(tags(&sample).into_iter().map(str::to_owned));
        pieces.extend(
            [head, tail, &middle.replace("path", "nothing").replace("text", "nothing")].map(str::to_owned),
        );
        pieces.push(sample.clone());
        Some(pieces)
    }
}

fn ends_alike(text: &str, end: &str) -> bool {
    let solid = |text: &str| text.split_whitespace().collect::<String>();
    let text = solid(text);
    let end = solid(end);
    // A template may put a turn of its own, or the reasoning's marks, between the question and the reply.
    let last_tag = end.rfind(['<', '[']).map_or("", |at| &end[at..]);
    text.starts_with(&end)
        && (end.ends_with(['>', ']']) || text.len() == end.len() || text[end.len()..].starts_with('<'))
        || (end.ends_with('>') && text.ends_with(last_tag) && end.matches(last_tag).count() == 1)
}

/// All that looks like `<tag>` or `[TAG]`.
pub(crate) fn tags(text: &str) -> Vec<&str> {
    let tag = |(at, open): (usize, &str)| {
        let tag = &text[at..=at + text[at..].find(if open == "<" { '>' } else { ']' })?];
        let inside = &tag[1..tag.len() - 1];
        let is_tag = if open == "<" {
            !inside.contains(['<', ' ', '\n', '=', '['])
        } else {
            inside.chars().all(|c| c.is_ascii_uppercase() || c == '_')
        };
        (is_tag && !inside.is_empty()).then_some(tag)
    };
    let mut tags = Vec::from_iter(text.match_indices(['<', '[']).filter_map(tag));
    tags.sort_unstable();
    tags.dedup();
    tags
}

const AWKWARD_TEXTS: [&str; 9] = [
    "",
    " two  words ",
    "\nlines\n\n  indented\n",
    "7",
    "true",
    "{\"a\": [1]}",
    "it's \"so\" \\n C:\\new",
    "é🙂\t\u{1}",
    "a < b && c > d",
];

fn save(text: &str) -> (&'static str, Value) {
    ("save", json!({"text": text, "path": "a.txt"}))
}

/// A call with two arguments that are both `VALUE`.
pub(crate) fn sample(template: &ChatTemplate) -> Option<String> {
    Model::new(template, &[]).ok()?.sample()
}

/// `None` if the template renders no call.
pub(crate) fn check(template: &ChatTemplate) -> Option<Result<(), String>> {
    let plain = match Model::new(template, &[]) {
        Ok(model) => model,
        Err(error) => return Some(Err(error)),
    };
    let markup = plain.markup()?;
    let points = json!([{"tags": ["a 'b'", "\"c\""], "x": -1.5}, {"x": 1e-7}, {}]);
    let everything = json!({"points": points, "visible": false, "style": "7", "label": null, "day": "2028-02-29",
        "extra": {"z": true}, "scale": 2.5e20, "count": SHORT_NUMBER.parse::<u64>().unwrap()});
    let mut turns = vec![
        vec![("plot", everything)],
        vec![("plot", json!({"label": "nul", "count": 0, "points": [], "style": "dashed line"}))],
        vec![("save_all", json!({}))],
        vec![("save", json!({"path": "a.txt", "text": "hello"}))],
        vec![save("one"), ("save_all", json!({})), ("plot", json!({"count": 3}))],
    ];
    turns.extend(AWKWARD_TEXTS.map(|text| vec![save(text)]));

    let run = || {
        let sample =
            plain.write(&[save("x")]).unwrap_or_default() + &plain.write(&turns[4]).unwrap_or_default();
        let special = Model::new(template, &tags(&sample))?;
        for (model, calls) in
            [&plain, &special].into_iter().flat_map(|model| turns.iter().map(move |calls| (model, calls)))
        {
            let [forced, _, strict] = &model.matchers[..] else { unreachable!() };
            model.check(
                calls,
                &if calls.len() == 1 { model.matchers.clone() } else { vec![forced.clone(), strict.clone()] },
            )?;
        }
        // A strict tool's grammar takes an argument's end at its word.
        for piece in &markup {
            plain.check(&[save(piece)], &plain.matchers[..2])?;
            plain.check(&[("save", json!({"text": "a", "path": piece}))], &plain.matchers[..1])?;
            plain.check(
                &[("save", json!({"path": "a.txt", "text": format!("a {piece} b")}))],
                &plain.matchers[..2],
            )?;
        }
        Ok(())
    };
    Some(run())
}

#[test]
fn every_dialect_reads_back_what_its_template_renders() {
    let outcomes = FAMILIES.map(|(name, _)| (name, check(&template(name))));
    let faults = Vec::from_iter(
        outcomes.iter().filter(|(name, outcome)| *outcome != (*name != "granite").then_some(Ok(()))),
    );
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn any_text_among_the_dialects_own_tags_is_read_back() {
    for (name, _) in FAMILIES.iter().filter(|(name, _)| *name != "granite") {
        let template = template(name);
        let model = Model::new(&template, &[]).unwrap();
        let sample = model.write(&[save("x")]).unwrap();
        let words = ["\n", " ", "\"", "'", "\\", "é", "{", "}", "]", ",", "word", "path"];
        let pieces = Vec::from_iter(tags(&sample).into_iter().chain(words).map(str::to_owned));
        proptest!(ProptestConfig::with_cases(24), |(text in vec(select(pieces), 0..8))| {
            prop_assert_eq!(model.check(&[save(&text.concat())], &model.matchers[..1]), Ok(()));
        });
    }
}
