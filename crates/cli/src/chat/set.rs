//! `/set`, in celer's spellings and in Ollama's.

use anyhow::{Context, Result, bail, ensure};
use celer::{Format, Message};
use serde_json::{Map, Number, Value, json};

use super::Chat;
use super::entry::{first_word, in_quotes};

/// The fields of a request file that take a number.
const NUMBERS: [&str; 9] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "max_tokens",
];
const USAGE: &str = r#"  /set system TEXT            The system message, or "" for none
  /set NAME VALUE             A sampling setting, or `default` to undo it
  /set stop TEXT...           End each reply just before any of these
  /set think, /set nothink    Whether a model that can reason does
  /set format json, /set noformat"#;

impl Chat {
    pub(super) fn set(&mut self, argument: &str) -> Result<()> {
        let (name, value) = match first_word(argument) {
            ("parameter", rest) => first_word(rest),
            plain => plain,
        };
        match (name, value) {
            ("", _) => return self.show_settings(),
            ("system", "") => bail!(r#"give the system message, or "" for none"#),
            ("system", text) => self.set_system(text),
            ("think" | "nothink", "") => {
                self.conversation
                    .request
                    .chat_template_kwargs
                    .insert("enable_thinking".into(), (name == "think").into());
            }
            ("format", "json") => {
                self.conversation.format =
                    Some(Format::Json { schema: json!({"type": "object"}), strict: false });
            }
            ("noformat", "") => self.conversation.format = None,
            ("think" | "nothink" | "format" | "noformat", _) => {
                bail!("`/set {name}` can't take {value:?}; /set says what can")
            }
            _ => self.set_field(name, value)?,
        }
        notice!("set {name}");
        Ok(())
    }

    fn set_system(&mut self, typed: &str) {
        let on_one_line = || typed.strip_prefix('"')?.strip_suffix('"').filter(|text| !text.contains('"'));
        let text = in_quotes(typed).or_else(on_one_line).unwrap_or(typed);
        let old = usize::from(self.system_message().is_some());
        let new = (!text.is_empty()).then(|| Message::new("system", text));
        self.conversation.request.messages.splice(..old, new);
    }

    fn set_field(&mut self, name: &str, typed: &str) -> Result<()> {
        let name = name.replace('-', "_");
        let field = match name.as_str() {
            "temp" => "temperature",
            "repeat_penalty" => "repetition_penalty",
            "num_predict" | "n_predict" => "max_tokens",
            "num_ctx" | "ctx_size" => {
                bail!("the context is fixed when the model loads; start again with --ctx-size N")
            }
            field if field == "stop" || NUMBERS.contains(&field) => field,
            _ => bail!("there is no setting {name:.40}; /set lists them"),
        };
        ensure!(!typed.is_empty(), "give a value for {name}, or `default`");
        let value = match (field, typed) {
            (_, "default") | ("max_tokens" | "seed", "-1") => Value::Null,
            ("stop", _) => shlex::split(typed).context("a quote is not closed")?.into(),
            _ => number(typed)
                .with_context(|| format!("{name} takes a number, such as 1 or 0.7, not {typed:.40}"))?
                .into(),
        };
        let changed = self.settings.with_fields(Map::from_iter([(field.into(), value)]));
        self.settings = changed.with_context(|| format!("{name} can't be {typed}"))?;
        Ok(())
    }

    fn show_settings(&self) -> Result<()> {
        notice!("{USAGE}\n  The names are {}.", NUMBERS.join(", "));
        if let Some(text) = self.system_message() {
            notice!("system is {text:?}");
        }
        for (name, value) in self.settings.fields()? {
            notice!("{name} is {value}");
        }
        Ok(())
    }
}

fn number(text: &str) -> Option<Number> {
    text.parse::<u64>().map(Number::from).ok().or_else(|| Number::from_f64(text.parse().ok()?))
}
