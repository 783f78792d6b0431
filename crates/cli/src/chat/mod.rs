//! `celer chat`: a conversation in the terminal.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use celer::{ChatEvent, ChatReply, Conversation, Image, Loader, Model, Settings};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::args::{DraftArgs, LoadArgs, ModelArg, VisionArgs};
use crate::generate::{ReplyArgs, report_speed};

const HELP: &str = "/image FILE adds a picture to the next message, /clear starts over, Ctrl-C stops a reply, and /exit or Ctrl-D leaves";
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
    /// A picture for the first message: PNG, JPEG, WebP or GIF. May be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    vision: VisionArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    load: LoadArgs,
}

pub(crate) fn run(args: Args, settings: Settings) -> Result<()> {
    args.reply.sampling.check()?;
    let mut images = args.image.iter().map(Image::open).collect::<Result<Vec<_>>>()?;
    let home = settings.home.clone();
    let mut options = args.load.options(settings);
    options.image_tokens = args.vision.image_tokens;
    options.prefix_cache = true;
    options.speculation = args.draft.speculation(options.synthetic);
    let loader = Loader::open(&args.model.path, options)?;
    let prompter = args.reply.prompter(&loader)?;
    ensure!(
        prompter.template.is_some(),
        "the model has no chat template; give it one with --chat-template FILE, or use `celer generate --raw`"
    );
    if !images.is_empty() {
        prompter.require_sight()?;
    }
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
            "/clear" => (conversation, images) = (opening.clone(), Vec::new()),
            command if command.split_whitespace().next() == Some("/image") => {
                match model
                    .prompter()
                    .require_sight()
                    .and_then(|()| open_image(&command["/image".len()..], home.as_deref()))
                {
                    Ok(image) => images.push(image),
                    Err(error) if interactive => notice!("error: {error:#}"),
                    Err(error) => return Err(error),
                }
            }
            text => {
                conversation.push_with_images("user", text, &std::mem::take(&mut images));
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

/// A terminal quotes or escapes the path of a file that is dropped on it, as it would for a shell.
fn open_image(argument: &str, home: Option<&Path>) -> Result<Image> {
    let argument = argument.trim();
    ensure!(!argument.is_empty(), "give the picture's file, as in `/image photo.jpg`");
    let unquoted = shlex::split(argument).filter(|words| words.len() == 1 && !Path::new(argument).exists());
    let path = Path::new(unquoted.as_ref().map_or(argument, |words| &words[0]));
    match (path.strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => Image::open(home.join(rest)),
        _ => Image::open(path),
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
