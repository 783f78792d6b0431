//! `celer chat`: a conversation in the terminal.

mod entry;
mod saved;
mod set;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use celer::{ChatEvent, ChatReply, Conversation, Image, Loader, Model, Settings};

use self::entry::{Entry, Terminal};
use crate::adapters::with_sole_adapter;
use crate::args::ModelArg;
use crate::conversation::{self, ConversationArgs};
use crate::inputs::Inputs;
use crate::output::{ClosedPipe, bad_usage};
use crate::reply::{Advice, ReasoningPrinter, ReplyArgs, report_speed};

const GREETING: &str = "Type a message. /help lists the commands, and /bye or Ctrl-D leaves.";
const HELP: &str = r#"  """              Start a message of several lines, and end it
  /image FILE      Add a picture to the next message
  /set NAME VALUE  Change the system message or a sampling setting; /set lists them
  /save FILE       Save the conversation and its settings
  /load FILE       Go on from a saved conversation
  /clear           Start over, with the same settings
  //TEXT           Send a message that starts with a slash
  /bye             Leave, as Ctrl-D does. Ctrl-C stops a reply"#;
const ADVICE: Advice = Advice {
    full_context: "/clear starts over, and --ctx-size gives more room",
    looping: "try `/set temperature 0.7`, or `/set max_tokens N` to let it go on",
};
/// How soon Ctrl-C is noticed while a long prompt is being read.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    conversation: ConversationArgs,
}

struct Chat {
    model: Model,
    conversation: Conversation,
    settings: ReplyArgs,
    /// These two go with the next message.
    texts: Vec<String>,
    images: Vec<Image>,
    /// What `/save` must not write over.
    inputs: Inputs,
    home: Option<PathBuf>,
}

pub(crate) fn run(args: Args, settings: Settings) -> Result<()> {
    hold(&args.model.path, args.conversation, settings)
}

/// Answers messages from stdin until it ends.
pub(crate) fn hold(model: &Path, args: ConversationArgs, settings: Settings) -> Result<()> {
    let mut chat = Chat::start(model, args, settings)?;
    let mut terminal = Terminal::new()?;
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed)).context("cannot catch Ctrl-C")?;
    if terminal.is_interactive() {
        notice!("{GREETING}");
    }
    while let Some(entry) = terminal.next_entry()? {
        // A script can't put these right, and would lose something by going on.
        let (result, is_vital) = match entry {
            Entry::Message(text) => (chat.answer(text), true),
            Entry::Command { name, .. } if ["bye", "exit", "quit"].contains(&name.as_str()) => break,
            Entry::Command { name, argument } => {
                (chat.obey(&name, &argument), name == "image" || name == "save")
            }
        };
        match result {
            Err(error) if error.is::<ClosedPipe>() || is_vital && !terminal.is_interactive() => {
                return Err(error);
            }
            Err(error) => notice!("error: {error:#}"),
            Ok(()) => {}
        }
    }
    if !chat.texts.is_empty() {
        tracing::warn!("the file of -f was not sent, since no message followed it");
    }
    Ok(())
}

impl Chat {
    fn start(name: &Path, args: ConversationArgs, settings: Settings) -> Result<Self> {
        args.reply.sampling.check()?;
        if args.reads_stdin() {
            return Err(bad_usage("-f can't read stdin, which has the chat's messages"));
        }
        let (conversation, texts, images) = (args.opening()?, args.texts()?, args.images()?);
        let home = settings.home.clone();
        let mut options = with_sole_adapter(args.load.options(settings))?;
        options.image_tokens = args.vision.image_tokens;
        options.prefix_cache = true;
        options.speculation = args.draft.speculation(options.synthetic);
        let loader = Loader::open(name, options.clone())?;
        let prompter = args.reply.prompter(&loader)?;
        ensure!(
            prompter.template.is_some(),
            "the model has no chat template; give it one with --chat-template FILE, or use `celer generate --raw`"
        );
        if !images.is_empty() {
            prompter.require_sight()?;
        }
        let inputs = Inputs::of_model(name, &options)?;
        let model = Model::start(prompter, loader.engine()?)?;
        Ok(Self { model, conversation, settings: args.reply, texts, images, inputs, home })
    }

    /// A command that fails changes nothing.
    fn obey(&mut self, name: &str, argument: &str) -> Result<()> {
        match name {
            "help" | "?" => notice!("{HELP}"),
            "clear" => self.clear(),
            "image" => {
                self.model.prompter().require_sight()?;
                self.images.push(Image::open(self.path(argument, "/image photo.jpg")?)?);
            }
            "set" => self.set(argument)?,
            "save" => self.save(&self.path(argument, "/save chat.json")?)?,
            "load" => self.load(&self.path(argument, "/load chat.json")?)?,
            _ => bail!("unknown command /{name:.40}; /help lists them, and // starts a message with a slash"),
        }
        Ok(())
    }

    fn clear(&mut self) {
        let system_messages = usize::from(self.system_message().is_some());
        self.conversation.request.messages.truncate(system_messages);
        (self.texts, self.images) = (Vec::new(), Vec::new());
    }

    fn system_message(&self) -> Option<&str> {
        let first = self.conversation.request.messages.first()?;
        (first.role() == "system").then(|| first.text())
    }

    /// A terminal quotes or escapes the path of a file that is dropped on it, as it would for a shell.
    fn path(&self, argument: &str, example: &str) -> Result<PathBuf> {
        ensure!(!argument.is_empty(), "give a file, as in `{example}`");
        let unquoted =
            shlex::split(argument).filter(|words| words.len() == 1 && !Path::new(argument).exists());
        let path = Path::new(unquoted.as_ref().map_or(argument, |words| &words[0]));
        Ok(match (path.strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path.into(),
        })
    }

    /// A message that fails is left out, since the conversation so far is worth more.
    fn answer(&mut self, text: String) -> Result<()> {
        let text = conversation::join(self.texts.drain(..).chain([text]));
        let images = std::mem::take(&mut self.images);
        conversation::refuse_far_too_long(&text, self.model.prompter(), self.model.context())?;
        self.conversation.push_with_images("user", text, &images);
        let reply = self.model.chat_with(&self.conversation, &self.settings.options(&self.model));
        match reply.and_then(|reply| stream(reply, &self.settings)) {
            Ok(answer) => self.conversation.push("assistant", answer),
            Err(error) => {
                self.conversation.request.messages.pop();
                return Err(error.context("the message was left out (/clear starts over)"));
            }
        }
        Ok(())
    }
}

/// Prints a reply until it ends or is interrupted, with its reasoning on stderr, and gives its answer.
fn stream(mut reply: ChatReply, args: &ReplyArgs) -> Result<String> {
    INTERRUPTED.store(false, Ordering::Relaxed);
    let mut answer = String::new();
    let mut reasoning = ReasoningPrinter::default();
    let mut finish = None;
    while let Some(event) = next_event(&mut reply).transpose()? {
        reasoning.see(&event);
        match event {
            ChatEvent::Text(text) => {
                out!("{text}")?;
                answer += &text;
            }
            ChatEvent::Finished(end) => finish = Some(end.finish),
            // No tool is offered, so there are no calls.
            _ => {}
        }
    }
    outln!("")?;
    args.report_cut(reply.usage(), finish.as_ref(), &ADVICE);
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
