//! `celer chat`: a conversation in the terminal.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use celer::{ChatEvent, ChatReply, Conversation, Loader, Model, Settings};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::args::{DraftArgs, LoadArgs, ModelArg};
use crate::generate::{ReplyArgs, report_speed};

const HELP: &str = "/clear starts over, Ctrl-C stops a reply, and /exit or Ctrl-D leaves";
/// How soon Ctrl-C is noticed while a long prompt is being read.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    load: LoadArgs,
}

pub(crate) fn run(args: Args, settings: Settings) -> Result<()> {
    args.reply.sampling.check()?;
    let mut options = args.load.options(settings);
    options.prefix_cache = true;
    options.speculation = args.draft.speculation(options.synthetic);
    let loader = Loader::open(&args.model.path, options)?;
    let prompter = args.reply.prompter(&loader)?;
    ensure!(prompter.template.is_some(), "the model has no chat template; use `celer generate --raw`");
    let model = Model::start(prompter, loader.engine()?)?;
    let reply_options = args.reply.options(&model);

    let mut editor = DefaultEditor::new()?;
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed)).context("cannot catch Ctrl-C")?;
    let interactive = std::io::stdin().is_terminal();
    if interactive {
        notice!("{HELP}");
    }
    let mut opening = Conversation::default();
    if let Some(text) = &args.system {
        opening.push("system", text);
    }
    let mut conversation = opening.clone();
    loop {
        let line = match editor.readline(if interactive { "> " } else { "" }) {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            line => line.context("cannot read the next message")?,
        };
        editor.add_history_entry(&line)?;
        // A piped file may start with a byte-order mark.
        let (line, ..) = encoding_rs::UTF_8.decode(line.as_bytes());
        match line.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(()),
            "/help" => notice!("{HELP}"),
            "/clear" => conversation = opening.clone(),
            text => {
                conversation.push("user", text);
                match model.chat_with(&conversation, &reply_options) {
                    Ok(reply) => conversation.push("assistant", stream(reply, &args.reply)?),
                    // The conversation so far is worth more than this one message.
                    Err(error) if interactive => {
                        conversation.request.messages.pop();
                        notice!("error: {error:#}\n{HELP}");
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

/// Prints a reply until it ends or is interrupted, with its reasoning on stderr, and gives its answer.
fn stream(mut reply: ChatReply, args: &ReplyArgs) -> Result<String> {
    INTERRUPTED.store(false, Ordering::Relaxed);
    let mut answer = String::new();
    let mut is_reasoning = false;
    let mut finish = None;
    while let Some(event) = next_event(&mut reply) {
        match event? {
            ChatEvent::Reasoning(text) => {
                is_reasoning = true;
                _ = write!(std::io::stderr(), "{text}");
            }
            ChatEvent::Text(text) => {
                if is_reasoning {
                    is_reasoning = false;
                    notice!("\n");
                }
                out!("{text}")?;
                answer += &text;
            }
            ChatEvent::Finished(end) => finish = Some(end.finish),
            // No tool is offered, so there are no calls.
            _ => {}
        }
    }
    outln!("")?;
    args.report_cut(reply.usage(), finish.as_ref(), "/clear starts over, and --ctx-size gives more room");
    report_speed(reply.usage(), reply.speed());
    Ok(answer)
}

/// Waits for the next event, and cancels the reply at Ctrl-C.
fn next_event(reply: &mut ChatReply) -> Option<Result<ChatEvent>> {
    loop {
        if INTERRUPTED.load(Ordering::Relaxed) {
            reply.cancel();
        }
        if reply.wait(POLL_INTERVAL) {
            return reply.next();
        }
    }
}
