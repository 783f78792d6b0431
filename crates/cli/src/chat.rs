//! `celer chat`: a conversation in the terminal.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use celer::{ChatRequest, Loader, Message, Model, Reply, Settings};
use celer_chat::{Chat, ReplyRules};
use celer_tools::{ReplyEvent, ReplyParser};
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
    (options.prefix_cache, options.speculation) = (true, args.draft.speculation());
    let loader = Loader::open(&args.model.path, options)?;
    let prompter = args.reply.prompter(&loader)?;
    let template =
        prompter.template.clone().context("the model has no chat template; use `celer generate --raw`")?;
    let chat = Chat::new(prompter.tokenizer.clone(), template)?;
    let model = Model::start(prompter, loader.engine()?)?;

    let mut editor = DefaultEditor::new()?;
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed)).context("cannot catch Ctrl-C")?;
    let interactive = std::io::stdin().is_terminal();
    if interactive {
        notice!("{HELP}");
    }
    let opening = ChatRequest::new(args.system.iter().map(|text| Message::new("system", text)).collect());
    let mut conversation = opening.clone();
    loop {
        let line = match editor.readline(if interactive { "> " } else { "" }) {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            line => line.context("cannot read the next message")?,
        };
        editor.add_history_entry(&line)?;
        match line.trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(()),
            "/help" => notice!("{HELP}"),
            "/clear" => conversation = opening.clone(),
            text => {
                conversation.messages.push(Message::new("user", text));
                let started = chat.prepare(conversation.clone(), &ReplyRules::default()).and_then(|prompt| {
                    let mut request = args.reply.bound(model.prompter().tokens(prompt.ids));
                    request.detokenizer = prompt.detokenizer;
                    Ok((model.generate(request)?, prompt.parser))
                });
                match started {
                    Ok((reply, parser)) => conversation
                        .messages
                        .push(Message::new("assistant", stream(reply, parser, &args.reply)?)),
                    // The conversation so far is worth more than this one message.
                    Err(error) if interactive => {
                        conversation.messages.pop();
                        notice!("error: {error:#}\n{HELP}");
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

/// Prints a reply until it ends or is interrupted, with its reasoning on stderr, and gives its answer.
fn stream(mut reply: Reply, mut parser: ReplyParser, args: &ReplyArgs) -> Result<String> {
    INTERRUPTED.store(false, Ordering::Relaxed);
    let (mut answer, mut reasoning) = (String::new(), false);
    let mut show = |event| {
        match event {
            ReplyEvent::Reasoning(text) => {
                reasoning = true;
                _ = write!(std::io::stderr(), "{text}");
            }
            ReplyEvent::Content(text) => {
                if std::mem::take(&mut reasoning) {
                    notice!("\n");
                }
                out!("{text}")?;
                answer += &text;
            }
            // No tool is offered, so no text is read as a call.
            _ => {}
        }
        anyhow::Ok(())
    };
    let mut finish = None;
    while !INTERRUPTED.load(Ordering::Relaxed) {
        let Some(piece) = reply.next_within(POLL_INTERVAL).transpose()? else { break };
        parser.push(&piece.text).into_iter().try_for_each(&mut show)?;
        finish = piece.finish;
    }
    parser.finish().into_iter().try_for_each(show)?;
    outln!("")?;
    args.report_cut(&reply, finish.as_ref(), "/clear starts over, and --ctx-size gives more room");
    report_speed(&reply);
    Ok(answer)
}
