//! Writes grammars in llguidance's dialect of Lark.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::MAX_GRAMMAR_BYTES;
use crate::Tokenizer;
use crate::tool::{Tool, types};

pub(crate) const ANY_TEXT: &str = "/(?s:.*)/";
/// Longer than any special token.
const MAX_SPELLING_BYTES: usize = 128;

/// A grammar being written. Each method gives an expression, adding the rules that it needs.
pub(crate) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
    properties: Vec<usize>,
    /// What has been written so far, in rules and in fields.
    bytes: usize,
}

impl<'a> Lark<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rules: Vec::new(), properties: Vec::new(), bytes: 0 }
    }

    pub(crate) fn finish(self, start: &str) -> super::Grammar {
        let lark = format!("start: {start}\n{}", self.rules.join("\n"));
        super::Grammar { lark, properties: self.properties }
    }

    /// A name in capitals makes a terminal, and one in small letters a rule.
    fn define(&mut self, kind: &str, options: &str, body: &str) -> String {
        let name = format!("{kind}_{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {body}"));
        self.bytes += body.len();
        name
    }

    fn special(&self, spelling: &str) -> Option<String> {
        self.tokenizer
            .token_id(spelling)
            .filter(|&id| self.tokenizer.is_special(id))
            .map(|id| format!("<[{id}]>"))
    }

    /// Exactly this text. Where it spells a special token, that token stands for it.
    pub(crate) fn text(&self, text: &str) -> String {
        let quoted = |text: &str| (!text.is_empty()).then(|| json!(text).to_string());
        let (mut parts, mut written) = (Vec::new(), 0);
        for (at, _) in text.match_indices(['<', '[']) {
            let ahead = &text[at..text.floor_char_boundary(at + MAX_SPELLING_BYTES)];
            let Some(last) = ahead.find(['>', ']']).filter(|_| at >= written) else { continue };
            if let Some(token) = self.special(&ahead[..=last]) {
                parts.extend(quoted(&text[written..at]).into_iter().chain([token]));
                written = at + last + 1;
            }
        }
        parts.extend(quoted(&text[written..]));
        parts.join(" ")
    }

    /// Any text, up to and including the first `marker`.
    pub(crate) fn until(&mut self, marker: &str) -> String {
        self.matching_until(ANY_TEXT, marker)
    }

    /// The same, for text that holds none of the `banned` strings.
    pub(crate) fn until_avoiding(&mut self, marker: &str, banned: &[&str]) -> String {
        let banned: Vec<_> = banned.iter().map(|text| json!(text).to_string()).collect();
        self.matching_until(
            &format!("{ANY_TEXT} & ~({ANY_TEXT} ({}) {ANY_TEXT})", banned.join(" | ")),
            marker,
        )
    }

    fn matching_until(&mut self, pattern: &str, marker: &str) -> String {
        let spelled = json!(marker);
        // The parser reads text, so the marker must not slip in as ordinary tokens either.
        let body = self.define("TEXT", "", &format!("({pattern}) & ~({ANY_TEXT} {spelled} {ANY_TEXT})"));
        match self.special(marker) {
            Some(token) => format!("{body} {token}"),
            None => self.define("until", "[lazy]", &format!("{body} {spelled}")),
        }
    }

    /// Compact JSON that fits a schema. Unless `lenient`, a keyword that cannot be enforced is an error.
    pub(crate) fn json(&mut self, schema: &Value, lenient: bool) -> String {
        self.properties.push(count_properties(schema));
        let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
        schema["x-guidance"] =
            json!({"whitespace_flexible": false, "lenient": lenient, "coerce_one_of": lenient});
        self.define("json", "", &format!("%json {schema}"))
    }

    /// A tool's arguments. Unless it is strict, its schema was written to be read, and is taken leniently.
    pub(crate) fn arguments(&mut self, tool: &Tool) -> String {
        let mut schema = tool.parameters.clone();
        // Nobody who lists a function's parameters wants others made up.
        let combines =
            ["additionalProperties", "allOf", "anyOf", "oneOf"].iter().any(|key| schema.get(key).is_some());
        if schema.get("properties").is_some() && !combines {
            schema["additionalProperties"] = false.into();
        }
        self.json(&schema, !tool.strict)
    }

    /// A call to any one of the tools.
    pub(crate) fn any(&mut self, tools: &[Tool], call: impl Fn(&mut Self, &Tool) -> String) -> String {
        let calls: Vec<_> = tools.iter().map(|tool| call(self, tool)).collect();
        self.define("call", "", &calls.join(" | "))
    }

    /// A call to any one of the tools, with its arguments as JSON between a head and a tail.
    pub(crate) fn any_call(&mut self, tools: &[Tool], head: impl Fn(&str) -> String, tail: &str) -> String {
        self.any(tools, |lark, tool| {
            format!("{} {} {}", lark.text(&head(&tool.name)), lark.arguments(tool), lark.text(tail))
        })
    }

    /// The item once or, if `several`, any number of times.
    pub(crate) fn series(&self, item: &str, separator: &str, several: bool) -> String {
        if several { format!("{item} ({} {item})*", self.text(separator)) } else { item.to_owned() }
    }

    /// A tool's arguments as bare text, in the schema's order: each is `head`, value, `pad`, `close`, newline.
    pub(crate) fn fields(
        &mut self,
        tool: &Tool,
        head: impl Fn(&str) -> String,
        pad: &str,
        close: &str,
    ) -> String {
        let root = &tool.parameters;
        let required: HashSet<_> =
            root["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        self.properties.extend(root["properties"].as_object().map(|listed| listed.len()));
        let mut fields = String::new();
        for (key, schema) in root["properties"].as_object().into_iter().flatten() {
            // Each field can repeat all of the schema's definitions. The grammar will be refused as it is.
            if self.bytes > MAX_GRAMMAR_BYTES {
                break;
            }
            let (head, value) = (self.text(&head(key)), self.bare_value(schema, root, pad, close));
            self.bytes += value.len();
            fields += &format!(
                r#" ({head} {value} "\n"){}"#,
                if required.contains(key.as_str()) { "" } else { "?" }
            );
        }
        fields
    }

    fn bare_value(&mut self, schema: &Value, root: &Value, pad: &str, close: &str) -> String {
        let schema =
            schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)).unwrap_or(schema);
        let options: Vec<_> =
            schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")).collect();
        if !options.is_empty() {
            let bare = |option: &&Value| option.as_str().map_or_else(|| option.to_string(), str::to_owned);
            let options: Vec<_> =
                options.iter().map(|option| self.text(&(bare(option) + pad + close))).collect();
            return format!("({})", options.join(" | "));
        }
        if types(schema, root).contains(&"string") {
            let most = schema["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
            let least = schema["minLength"].as_u64().unwrap_or(0);
            return self.matching_until(&format!("/(?s:.{{{least},{most}}})/ {}", self.text(pad)), close);
        }
        let mut schema = json!({"allOf": [schema]});
        for key in ["$defs", "definitions"] {
            if let Some(definitions) = root.get(key) {
                schema[key] = definitions.clone();
            }
        }
        format!("{} {}", self.json(&schema, true), self.text(&[pad, close].concat()))
    }
}

fn count_properties(schema: &Value) -> usize {
    let listed = schema["properties"].as_object().map_or(0, |properties| properties.len());
    let own = listed.max(schema["required"].as_array().map_or(0, Vec::len));
    let parts = schema.as_object().into_iter().flat_map(|object| object.values());
    own + parts.chain(schema.as_array().into_iter().flatten()).map(count_properties).sum::<usize>()
}
