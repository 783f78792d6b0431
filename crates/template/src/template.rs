//! A model's chat template: where it is found, and the variables that it is given.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::request::REASONING_FIELDS;
use crate::{ChatRequest, Message, jinja, tekken};
use celer_tokenizer::TokenizerConfig;
use celer_tokenizer::files::{read_object, read_text};
use celer_tokenizer::gguf::is_gguf;

/// A day for templates that print the date, parsed from `YYYY-MM-DD`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Date(jiff::civil::Date);

impl FromStr for Date {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let date = jiff::civil::Date::strptime("%Y-%m-%d", text).ok().filter(|date| date.year() > 0);
        date.map(Self).with_context(|| format!("{text:?} is not a date; write it as YYYY-MM-DD"))
    }
}

/// A model's chat template, with the special tokens that it may print.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    /// By name. Nearly every model has only `default`; a few have `tool_use` too.
    sources: BTreeMap<String, String>,
    tokens: Map<String, Value>,
    date: Option<Date>,
    /// How the tokenizer's config says that replies are read.
    response_template: Option<Value>,
}

impl ChatTemplate {
    /// A template from its Jinja source.
    pub fn new(source: impl Into<String>) -> Self {
        let sources = [("default".into(), source.into())].into();
        Self { sources, tokens: Map::new(), date: None, response_template: None }
    }

    /// Loads the template in a model's folder or GGUF file, if it has one. A model whose tokenizer is Mistral's
    /// `tekken.json` otherwise gets the built-in template for that file's version.
    pub fn load(model: impl AsRef<Path>) -> Result<Option<Self>> {
        let model = model.as_ref();
        if is_gguf(model) {
            let config = TokenizerConfig::load(model)?;
            return Ok(Self::with_config(named_sources(config.get("chat_template"), model)?, &config));
        }
        match Self::load_own(model)? {
            None => Ok(tekken::source(model)?.map(Self::new)),
            own => Ok(own),
        }
    }

    /// Loads the Jinja source in `file`, to take the place of the template of the `model` whose special tokens it prints.
    pub fn load_file(file: &Path, model: &Path) -> Result<Self> {
        let name = file.display();
        let source = read_text(file)?.with_context(|| format!("the chat template {name} does not exist"))?;
        ensure!(source.contains("{{") || source.contains("{%"), "{name} holds no Jinja chat template");
        // A Jinja expression never starts with a dot, as Go's fields do.
        let is_go =
            ["{{ .", "{{- .", "{{."].iter().any(|field| source.contains(field)) && !source.contains("{%");
        ensure!(!is_go, "{name} is a Go template, as Ollama's are; give the model's Jinja template");
        let sources = [("default".into(), source)].into();
        Self::with_config(sources, &TokenizerConfig::load(model)?).with_context(|| format!("{name} is empty"))
    }

    fn load_own(dir: &Path) -> Result<Option<Self>> {
        ensure!(dir.is_dir(), "{} is not a folder", dir.display());
        let config = TokenizerConfig::load(dir)?;
        let mut sources = BTreeMap::new();
        for (name, file) in
            [("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja")]
        {
            sources.extend(read_text(&dir.join(file))?.map(|source| (name.to_owned(), source)));
        }
        if sources.is_empty() {
            sources = named_sources(config.get("chat_template"), &dir.join("tokenizer_config.json"))?;
        }
        if sources.is_empty() {
            let path = dir.join("chat_template.json");
            sources = named_sources(read_object(&path)?.get("chat_template"), &path)?;
        }
        Ok(Self::with_config(sources, &config))
    }

    /// There is no template if every source is blank.
    fn with_config(mut sources: BTreeMap<String, String>, config: &TokenizerConfig) -> Option<Self> {
        sources.retain(|_, source| !source.trim().is_empty());
        let tokens = config.named_tokens().map(|(name, token)| (name.to_owned(), token.into())).collect();
        let response_template = config.get("response_template").cloned();
        (!sources.is_empty()).then_some(Self { sources, tokens, date: None, response_template })
    }

    /// Loads the template that an adapter was saved with, or else its base model's. Special tokens that the adapter
    /// does not name are the base's.
    pub fn load_over(adapter: &Path, base: &Path) -> Result<Option<Self>> {
        Self::load_of_adapter(adapter, base)?.map_or_else(|| Self::load(base), |own| Ok(Some(own)))
    }

    /// The same, but gives `None` if the adapter has no template.
    pub fn load_of_adapter(adapter: &Path, base: &Path) -> Result<Option<Self>> {
        let Some(mut template) = Self::load_own(adapter)? else { return Ok(None) };
        for (name, token) in TokenizerConfig::load(base)?.named_tokens() {
            template.tokens.entry(name).or_insert_with(|| token.into());
        }
        Ok(Some(template))
    }

    /// How the tokenizer's config says that replies are read, if it says.
    pub fn response_template(&self) -> Option<&Value> {
        self.response_template.as_ref()
    }

    /// Defines a token variable, such as `bos_token`.
    #[must_use]
    pub fn with_token(mut self, name: &str, spelling: &str) -> Self {
        self.tokens.insert(name.to_owned(), spelling.into());
        self
    }

    /// Pins the template's clock to the start of a day. With `None` it reads the local time.
    #[must_use]
    pub fn with_date(self, date: Option<Date>) -> Self {
        Self { date, ..self }
    }

    /// The Jinja source that renders a request with tools, or one without.
    pub fn source(&self, with_tools: bool) -> Result<&str> {
        let source = match self.sources.get("tool_use") {
            Some(source) if with_tools => Some(source),
            _ => self.sources.get("default"),
        };
        source.map(String::as_str).with_context(|| {
            let names: Vec<_> = self.sources.keys().collect();
            format!("the model has the chat templates {names:?}, but none named \"default\"")
        })
    }

    /// All of its Jinja source, to search for markup.
    pub fn sources(&self) -> String {
        let without_tools = self.source(false).unwrap_or_default();
        let with_tools = self.source(true).unwrap_or_default();
        [without_tools, with_tools].concat()
    }

    /// Renders the request as it is given, ending with the opening of the model's turn.
    pub fn render(&self, request: &ChatRequest) -> Result<String> {
        request.validate()?;
        let mut messages: Vec<_> = request.messages.iter().map(template_view).collect();
        let continuing = request.continues();
        if continuing {
            let text = match messages.last_mut().and_then(|last| last.get_mut("content")) {
                Some(Value::Array(parts)) => parts.iter_mut().rev().find_map(|part| part.get_mut("text")),
                content => content,
            };
            let Some(Value::String(text)) = text else {
                bail!(
                    "continue_final_message needs a last message whose content is a string or has a text part"
                );
            };
            text.push_str(CUT);
        }

        let mut variables = self.tokens.clone();
        variables.insert("tools".into(), request.tools.clone().into());
        variables.insert("documents".into(), Value::Null);
        variables.insert("add_generation_prompt".into(), (!continuing).into());
        variables.extend(request.chat_template_kwargs.clone());
        variables.insert("messages".into(), messages.into());

        let now = self.date.map(|date| date.0.at(0, 0, 0, 0));
        let prompt = jinja::render(self.source(request.tools.is_some())?, &variables, now)?;
        if continuing { cut_open(&prompt) } else { Ok(prompt) }
    }
}

/// Marks where an unfinished message ends. Its space shows whether the template trims messages.
const CUT: &str = "\u{FFFF}CUT ";

fn cut_open(prompt: &str) -> Result<String> {
    let at = prompt.rfind(CUT.trim_end()).context("the chat template drops the message to continue")?;
    let (before, after) = prompt.split_at(at);
    Ok(if after.starts_with(CUT) { before } else { before.trim_end() }.to_owned())
}

/// A message as transformers hands it to a template: no null fields, and reasoning under both usual names.
fn template_view(message: &Message) -> Map<String, Value> {
    let mut fields = message.0.clone();
    fields.retain(|_, value| !value.is_null());
    let reasoning = REASONING_FIELDS.iter().find_map(|name| fields.get(*name));
    let Some(reasoning) = reasoning.cloned() else { return fields };
    let mut view = Map::from_iter([("thinking".to_owned(), reasoning.clone())]);
    view.extend(fields);
    view.insert("reasoning_content".into(), reasoning);
    view
}

/// Reads a `chat_template` field: one source, a list of `{"name", "template"}`, or an object by name.
fn named_sources(field: Option<&Value>, path: &Path) -> Result<BTreeMap<String, String>> {
    let entry = |name: &str, source: &Value| Some((name.to_owned(), source.as_str()?.to_owned()));
    let sources = match field {
        None | Some(Value::Null) => Some(BTreeMap::new()),
        Some(Value::Array(list)) => {
            list.iter().map(|item| entry(item["name"].as_str()?, &item["template"])).collect()
        }
        Some(Value::Object(named)) => named.iter().map(|(name, source)| entry(name, source)).collect(),
        Some(source) => entry("default", source).map(|only| [only].into()),
    };
    sources.with_context(|| {
        format!("{}: chat_template must be a string or a list of named templates", path.display())
    })
}
