//! `celer generate`: one reply.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use celer::{ChatReply, Conversation, Loader, Model, Request, Settings};

use crate::adapters::with_sole_adapter;
use crate::args::ModelArg;
use crate::conversation::{self, ConversationArgs};
use crate::input;
use crate::output::bad_usage;
use crate::printer::Printer;
use crate::request_file::RequestFile;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("input").args(["prompt", "request", "file"]).required(true).multiple(true)))]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    one_reply: OneReplyArgs,
}

/// What `run` takes too.
#[derive(clap::Args)]
pub(crate) struct OneReplyArgs {
    /// The user's message, or - to read it from stdin
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(crate) prompt: Option<String>,
    /// A JSON file, or - for stdin: {"messages", "tools", "chat_template_kwargs"}, and any sampling fields
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "file", "system", "image"])]
    pub(crate) request: Option<PathBuf>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["request", "system", "image"])]
    raw: bool,
    /// Go on past an end token, without banning it
    #[arg(long, conflicts_with = "json_schema")]
    ignore_eos: bool,
    /// Print only {"prompt_ids", "ids", "text", "finish_reason", "prefill_tok_s", "decode_tok_s"}
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub(crate) conversation: ConversationArgs,
}

impl OneReplyArgs {
    /// A flag that was given, and that a chat has no use for.
    pub(crate) fn flag_for_one_reply(&self) -> Option<&'static str> {
        let flags = [("--raw", self.raw), ("--ignore-eos", self.ignore_eos), ("--json", self.json)];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }
}

pub(crate) fn run(Args { model, one_reply: mut args }: Args, settings: Settings) -> Result<()> {
    let prompt = args.prompt.take();
    let prompt_is_stdin = prompt.as_deref() == Some(input::DASH);
    if prompt_is_stdin && args.conversation.reads_stdin() {
        return Err(bad_usage("-p and -f can't both read stdin"));
    }
    // A script's loop may be reading its own lines from stdin, so only `-` reads it.
    if args.request.is_none()
        && !prompt_is_stdin
        && !args.conversation.reads_stdin()
        && input::is_stdin_piped()
    {
        tracing::info!(
            "stdin is a pipe, and is not read; use `-p -` to take the prompt from it, or `celer run`"
        );
    }
    let mut texts = args.conversation.texts()?;
    texts.extend(prompt.map(input::prompt).transpose()?);
    reply_once(&model.path, conversation::join(texts), args, settings)
}

/// Prints the reply to `text`, or to the request file if there is one.
pub(crate) fn reply_once(
    model: &Path,
    text: String,
    mut args: OneReplyArgs,
    settings: Settings,
) -> Result<()> {
    let mut file = args.request.as_deref().map(RequestFile::read).transpose()?;
    if let Some(file) = &mut file {
        args.conversation.reply.fill_from(file)?;
        file.read_media()?;
    }
    let ConversationArgs { reply: reply_args, vision, draft, load, .. } = &args.conversation;
    reply_args.sampling.check()?;
    let (mut conversation, images) = (args.conversation.opening()?, args.conversation.images()?);
    let mut options = with_sole_adapter(load.options(settings))?;
    let has_pictures = !images.is_empty() || file.as_ref().is_some_and(RequestFile::has_pictures);
    options.image_tokens = vision.image_tokens_if(has_pictures);
    options.speculation = draft.speculation(options.synthetic);
    let loader = Loader::open(model, options)?;

    let prompter = reply_args.prompter(&loader)?;
    if has_pictures {
        prompter.require_sight()?;
    }
    conversation::refuse_far_too_long(&text, &prompter, loader.context())?;
    let request = match file {
        Some(file) => {
            if let Some(template) = &prompter.template {
                file.refuse_dropped(template)?;
            }
            conversation.request = file.conversation;
            prompter.chat_verbatim(&conversation.request)?
        }
        None if args.raw => prompter.text(&text)?,
        None => {
            conversation.push_with_images("user", text, &images);
            prompter.chat(&conversation.request)?
        }
    };
    let mut request = reply_args.applied_to(request, &prompter);
    request.ignore_eos = args.ignore_eos;
    request.stop_loops &= !args.ignore_eos;
    request.check(loader.context(), loader.vocab())?;

    let mut printer = Printer::new(args.json);
    if conversation.format.is_some() {
        let model = Model::start(prompter, loader.engine()?)?;
        let (prompt_ids, reply) = start_with_format(&model, conversation, request, &args)?;
        printer.print_answer(reply)?;
        printer.finish(&prompt_ids, reply_args)?;
        if printer.is_cut_short() {
            tracing::warn!("the JSON is not complete, so it doesn't fit the schema");
        }
        Ok(())
    } else {
        let prompt_ids = request.prompt.clone();
        let engine =
            loader.for_length(prompt_ids.len().saturating_add(request.max_tokens.max(1))).engine()?;
        printer.print_all(Model::start(prompter, engine)?.generate(request)?)?;
        printer.finish(&prompt_ids, reply_args)
    }
}

/// A format needs the stages of a chat, which let the model reason before it answers. Gives the prompt too.
fn start_with_format(
    model: &Model,
    conversation: Conversation,
    plain: Request,
    args: &OneReplyArgs,
) -> Result<(Vec<u32>, ChatReply)> {
    let (prompt, setup) = if args.raw {
        (plain.prompt, model.prepare_completion(conversation.format.as_ref())?)
    } else {
        let has_tools = conversation.request.tools.as_ref().is_some_and(|tools| !tools.is_empty());
        ensure!(!has_tools, "--json-schema can't go with the request's `tools`; send it to `celer serve`");
        let chat = model.prepare_chat(conversation)?;
        (chat.ids, chat.setup)
    };
    let options = args.conversation.reply.options(model);
    Ok((prompt.clone(), model.start_reply(prompt, &model.compile_grammar(setup)?, &options)?))
}
