//! How a model marks its reasoning and writes its tool calls.
//!
//! A dialect is data. It comes from the checkpoint's `response_template`, from the few that are written by hand,
//! or from what the chat template renders for sample calls. One reader and one grammar writer serve them all.

mod atoms;
mod declared;
mod derive;
mod frame;
mod known;
mod leads;
mod pattern;
mod syntax;

use std::sync::Arc;

use celer_tokenizer::Tokenizer;
use serde_json::{Value, json};

use self::declared::Declared;
use self::derive::Samples;
pub use self::frame::Frame;
use self::known::{HERMES, Known};
use self::leads::Lead;
pub(crate) use self::pattern::{ID, NAME, Pattern, Piece};
pub(crate) use self::syntax::{Arguments, Envelope, Fields, Notation, Padding, Syntax, Wrapper, spaced_json};
use crate::ReplyEvent;
use crate::probe::{KEYS, Probe, RESULT, TOOLS, VALUES, definition, question};
use crate::reply::{ParserSetup, ReplyParser};
use crate::tool::Tool;

/// One model's markup for reasoning and tool calls.
pub struct Dialect {
    /// `template`, `response_template` or the name of a hand-written one.
    pub name: &'static str,
    pub frame: Frame,
    /// The first is the one that is written.
    pub(crate) syntaxes: Vec<Syntax>,
    /// In the order in which the reader tries them.
    pub(crate) leads: Vec<Lead>,
}

/// A model's dialect, and how it stands to the template.
pub struct Found {
    pub dialect: Dialect,
    /// The model's own syntax is unknown, so it has to be taught this one.
    pub is_taught: bool,
    /// The template writes earlier calls in it.
    pub is_rendered: bool,
    /// Why the checkpoint's `response_template` is not used.
    pub declared_error: Option<anyhow::Error>,
}

/// What sets the text that comes before a turn's calls apart from them.
pub struct PreambleMarkup {
    pub before: String,
    pub after: String,
    /// The first text of the calls, which the preamble goes in front of.
    pub calls_start: String,
}

impl Dialect {
    /// Finds the dialect of the probe's template.
    pub fn find(probe: &Probe, tokenizer: &Tokenizer) -> Found {
        let source = probe.template.sources();
        let tool_round = probe.after_question(&[probe.caller(&[json!({})]), probe.result(0, RESULT)], false);
        let spelled = Frame::spelled_in(&source, &tool_round.unwrap_or_default());
        let samples = Samples::new(probe, tokenizer, spelled);
        let evidence = source + &probe.render(&[question()]);
        let own = Self::of_template(&samples, &evidence);
        let is_taught = own.is_none();
        let mut dialect = own.unwrap_or_else(|| Self::of_known(&HERMES, &samples.frame));

        let mut declares_calls = false;
        let mut declared_error = None;
        match probe.template.response_template().map(Declared::read) {
            Some(Ok(declared)) => {
                declares_calls = !declared.syntaxes.is_empty();
                dialect = dialect.with_declared(declared);
            }
            Some(Err(error)) => declared_error = Some(error),
            None => {}
        }
        let is_rendered =
            samples.call(&plain_arguments()).is_some_and(|call| dialect.reads(&call, &plain_arguments()));
        dialect.leads.extend(Lead::slips(&dialect.syntaxes));
        Found { dialect, is_taught: is_taught && !declares_calls, is_rendered, declared_error }
    }

    /// It has no leads for slips, so that it reads only what is really in its syntax.
    fn new(name: &'static str, frame: Frame, syntaxes: Vec<Syntax>) -> Self {
        Self { name, frame, leads: Lead::own(&syntaxes), syntaxes }
    }

    fn of_known(known: &Known, frame: &Frame) -> Self {
        Self::new(known.name, known.frame.map_or_else(|| frame.clone(), |frame| frame()), (known.syntaxes)())
    }

    fn of_template(samples: &Samples, evidence: &str) -> Option<Self> {
        let mut known =
            Known::candidates(evidence).into_iter().map(|known| Self::of_known(known, &samples.frame));
        // These show whether the template escapes strings as the hand-written dialect expects.
        let awkward = json!({KEYS[0]: "a\"b\\n\nc"});
        let Some(call) = samples.call(&awkward) else {
            return match known.next() {
                None if HERMES.is_seen_in(evidence) => Some(Self::of_known(&HERMES, &samples.frame)),
                first => first,
            };
        };
        if let Some(known) = known.find(|known| known.reads(&call, &awkward)) {
            return Some(known);
        }
        let derived = Self::new("template", samples.frame.clone(), vec![samples.syntax()?]);
        let plain_call = samples.call(&plain_arguments())?;
        if derived.reads(&plain_call, &plain_arguments()) { Some(derived) } else { None }
    }

    /// The declaration has the last word. But where it reads the calls that this dialect writes, this one is kept,
    /// since it also knows the model's spacing, and which white space is part of a value.
    fn with_declared(self, declared: Declared) -> Self {
        let frame = declared.frame(self.frame);
        let declared = Self::new("response_template", frame.clone(), declared.syntaxes);
        let arguments = plain_arguments();
        let agrees = |own: &Syntax| declared.reads(&own.write(&[(TOOLS[0], &arguments)]), &arguments);
        if declared.syntaxes.is_empty() || self.syntaxes.iter().any(agrees) {
            return Self::new(self.name, frame, self.syntaxes);
        }
        declared
    }

    /// Whether it finds the probe's call, with these arguments, in the text.
    fn reads(&self, text: &str, arguments: &Value) -> bool {
        let Ok(tool) = Tool::complete(&mut definition(TOOLS[0])) else { return false };
        let dialect = Arc::new(Self::new(self.name, self.frame.clone(), self.syntaxes.clone()));
        let setup =
            ParserSetup { tools: [tool].into(), opening: String::new(), max_calls: 1, trims_content: true };
        let mut parser = ReplyParser::new(dialect, setup);
        let events = [parser.push(text), parser.finish()].concat();
        let is_right = |json: &str| serde_json::from_str::<Value>(json).is_ok_and(|read| read == *arguments);
        events.iter().any(|event| matches!(event, ReplyEvent::ToolCall(call) if is_right(&call.arguments)))
    }

    /// Every fixed text in its calls.
    pub fn call_texts(&self) -> Vec<&str> {
        self.syntaxes.iter().flat_map(Syntax::texts).collect()
    }

    /// A series of calls, each a name with its arguments, as the model would write it.
    pub fn write_calls(&self, calls: &[(&str, &Value)]) -> String {
        self.syntaxes[0].write(calls)
    }

    /// The marker that opens a series of calls, if there is one.
    pub fn series_marker(&self) -> Option<&str> {
        self.syntaxes[0].opens[0].marker()
    }

    /// How the model writes the text that comes before its calls.
    pub fn preamble_markup(&self) -> PreambleMarkup {
        let lead = self.syntaxes[0].leads().next().unwrap_or_default();
        let header = self.frame.answer_opens.first();
        // A space that parts a message's header from the role before it must stay with each message.
        let is_spaced = header.into_iter().chain([&lead]).any(|start| start.write("", 0).starts_with(' '));
        let space = if is_spaced { " " } else { "" };
        let calls_start = [space, lead.first_text().unwrap_or_default()].concat();
        let Some(header) = header else {
            let after = if lead.marker().is_none() { "\n" } else { "" };
            return PreambleMarkup { before: String::new(), after: after.to_owned(), calls_start };
        };
        let message_end = self.frame.breaks.first().cloned().unwrap_or_default();
        PreambleMarkup {
            before: header.write("", 0),
            after: message_end + &self.frame.next_message,
            calls_start,
        }
    }
}

fn plain_arguments() -> Value {
    json!({KEYS[0]: VALUES[0], KEYS[1]: VALUES[1]})
}
