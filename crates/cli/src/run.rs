//! `celer run`: one reply if there is something to answer, and otherwise a chat.

use std::ffi::OsString;
use std::io::IsTerminal;

use anyhow::Result;
use celer::Settings;

use crate::generate::{self, OneReplyArgs};
use crate::model_arg::LeadingModelArg;
use crate::output::bad_usage;
use crate::{chat, conversation, input};

const EXAMPLES: &str = "\
Examples:
  celer run HuggingFaceTB/SmolLM2-360M-Instruct     Download a small model, and chat with it
  celer run smollm2-360m \"Why is the sky blue?\"     One reply, from a model in the cache
  git diff | celer run smollm2-360m \"Sum this up\"   Piped input goes before the prompt
  celer run smollm2-360m -f letter.txt --json-schema address.json \"Who is it from?\"";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = "celer run [OPTIONS] <MODEL> [PROMPT]...")]
pub(crate) struct Args {
    #[command(flatten)]
    model: LeadingModelArg,
    /// The user's message. With none, and with no piped input or file, a chat starts
    #[arg(value_name = "PROMPT")]
    words: Vec<OsString>,
    #[command(flatten)]
    one_reply: OneReplyArgs,
}

pub(crate) fn run(Args { model, words, one_reply: mut args }: Args, settings: Settings) -> Result<()> {
    let (model, words) = model.split(words)?;
    if !words.is_empty() && (args.prompt.is_some() || args.request.is_some()) {
        let flag = if args.prompt.is_some() { "--prompt" } else { "--request" };
        return Err(bad_usage(format!("{:?} would be the prompt, which can't go with {flag}", words[0])));
    }
    if args.request.is_some() {
        return generate::reply_once(&model, String::new(), args, settings);
    }
    let prompt = args.prompt.take().or(sentence_of(words)?);
    let wants_stdin = prompt.as_deref() == Some(input::DASH) || !std::io::stdin().is_terminal();
    if prompt.is_none() && args.conversation.file.is_empty() && !wants_stdin {
        return match args.flag_for_one_reply() {
            Some(flag) => Err(bad_usage(format!("{flag} is for one reply, so it needs a prompt"))),
            None => chat::hold(&model, args.conversation, settings),
        };
    }
    let files = args.conversation.texts()?;
    let piped = (wants_stdin && !args.conversation.reads_stdin()).then(input::piped_prompt).transpose()?;
    let text =
        conversation::join(piped.into_iter().chain(files).chain(prompt.filter(|text| text != input::DASH)));
    if text.trim().is_empty() {
        return Err(bad_usage(
            "there is no prompt; give one after the model, or pipe one in, or chat at a terminal",
        ));
    }
    generate::reply_once(&model, text, args, settings)
}

/// A prompt need not be quoted.
fn sentence_of(words: Vec<OsString>) -> Result<Option<String>> {
    let words: Result<Vec<_>, _> = words.into_iter().map(OsString::into_string).collect();
    let words = words.map_err(|_| bad_usage("the prompt is not valid UTF-8"))?;
    Ok((!words.is_empty()).then(|| words.join(" ")))
}
