//! `celer generate`: one reply.

use std::path::PathBuf;

use anyhow::Result;
use celer::{
    Conversation, Date, Finish, Image, Loader, Model, Prompter, ReplyOptions, Request, Settings, Speed, Task,
    Usage,
};
use serde_json::json;

use crate::args::{DraftArgs, LoadArgs, ModelArg, SamplingArgs, VisionArgs};
use crate::input;
use crate::request_file::RequestFile;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("input").required(true)))]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The user's message, or - to read it from stdin
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A JSON file, or - for stdin: {"messages", "tools", "chat_template_kwargs"}, and any sampling fields
    #[arg(long, value_name = "FILE", group = "input")]
    request: Option<PathBuf>,
    /// A picture to show before the message: PNG, JPEG, WebP or GIF. May be repeated
    #[arg(long, value_name = "FILE", conflicts_with_all = ["request", "raw"])]
    image: Vec<PathBuf>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with = "request")]
    raw: bool,
    /// Go on past an end token, without banning it
    #[arg(long)]
    ignore_eos: bool,
    /// Print only {"prompt_ids", "ids", "text", "finish_reason", "prefill_tok_s", "decode_tok_s"}
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    vision: VisionArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    load: LoadArgs,
}

/// What `generate` and `chat` both take.
#[derive(clap::Args)]
pub(crate) struct ReplyArgs {
    /// The most tokens in a reply [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End a reply just before this text. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// The date that the chat template sees [default: today]
    #[arg(long, value_name = "YYYY-MM-DD")]
    date: Option<Date>,
    #[command(flatten)]
    pub(crate) sampling: SamplingArgs,
}

impl ReplyArgs {
    /// The model's prompter, with the flags in place of its defaults.
    pub(crate) fn prompter(&self, loader: &Loader) -> Result<Prompter> {
        let mut prompter = loader.prompter()?;
        prompter.require(Task::Generate)?;
        prompter.template = prompter.template.map(|template| template.with_date(self.date));
        prompter.sampling = self.sampling.over(&prompter.sampling);
        Ok(prompter)
    }

    /// The options for a chat reply. The model's prompter already has the sampling flags.
    pub(crate) fn options(&self, model: &Model) -> ReplyOptions {
        let mut options = model.reply_options();
        options.max_tokens = self.max_tokens.unwrap_or(usize::MAX);
        options.stop = self.stop.clone();
        options
    }

    fn bound(&self, mut request: Request) -> Request {
        request.max_tokens = self.max_tokens.unwrap_or(usize::MAX);
        request.stop = self.stop.clone();
        request
    }

    /// Says so if the context has ended a reply before its own limit did.
    pub(crate) fn report_cut(&self, usage: Usage, finish: Option<&Finish>, advice: &str) {
        if finish == Some(&Finish::Length)
            && self.max_tokens.is_none_or(|limit| usage.generated_tokens < limit)
        {
            let context = usage.prompt_tokens + usage.generated_tokens;
            tracing::warn!("the reply was cut short, as the context of {context} tokens is full; {advice}");
        }
    }

    /// Takes from a request file what no flag has set, and refuses what is left of it.
    fn fill_from(&mut self, file: &mut RequestFile) -> Result<()> {
        self.max_tokens = self.max_tokens.or(file.max_tokens()?);
        self.stop.extend(file.stop()?);
        self.sampling.fill_from(file)?;
        file.refuse_unused()?;
        file.refuse_media()?;
        file.read_pictures()
    }
}

pub(crate) fn run(mut args: Args, settings: Settings) -> Result<()> {
    let mut file = args.request.as_deref().map(RequestFile::read).transpose()?;
    if let Some(file) = &mut file {
        args.reply.fill_from(file)?;
    }
    args.reply.sampling.check()?;
    let text = args.prompt.map(input::prompt).transpose()?.unwrap_or_default();
    let images = args.image.iter().map(Image::open).collect::<Result<Vec<_>>>()?;
    let mut options = args.load.options(settings);
    let has_pictures = !images.is_empty() || file.as_ref().is_some_and(RequestFile::has_pictures);
    options.image_tokens = args.vision.image_tokens_if(has_pictures);
    options.speculation = args.draft.speculation(options.synthetic);
    let loader = Loader::open(&args.model.path, options)?;

    let prompter = args.reply.prompter(&loader)?;
    if has_pictures {
        prompter.require_sight()?;
    }
    let mut request = args.reply.bound(match file {
        Some(file) => {
            if let Some(template) = &prompter.template {
                file.refuse_dropped(template)?;
            }
            prompter.chat_verbatim(&file.conversation)?
        }
        None if args.raw => prompter.text(&text)?,
        None => {
            let mut conversation = Conversation::default();
            conversation.push_with_images("user", text, &images);
            prompter.chat(&conversation.request)?
        }
    });
    request.ignore_eos = args.ignore_eos;
    request.check(loader.context(), loader.vocab())?;
    let prompt_ids = request.prompt.clone();
    let engine = loader.for_length(prompt_ids.len().saturating_add(request.max_tokens.max(1))).engine()?;
    let mut reply = Model::start(prompter, engine)?.generate(request)?;

    let mut ids = Vec::new();
    let mut text = String::new();
    let mut finish = None;
    for piece in &mut reply {
        let piece = piece?;
        if !args.json {
            out!("{}", piece.text)?;
        }
        ids.extend(piece.token);
        text += &piece.text;
        finish = piece.finish;
    }
    if !args.json {
        outln!("")?;
    }
    args.reply.report_cut(reply.usage(), finish.as_ref(), "shorten the prompt or raise --ctx-size");
    if !args.json {
        report_speed(reply.usage(), reply.speed());
        return Ok(());
    }
    let result = json!({
        "prompt_ids": prompt_ids,
        "ids": ids,
        "text": text,
        "finish_reason": if finish == Some(Finish::Length) { "length" } else { "stop" },
        "prefill_tok_s": reply.speed().prefill,
        "decode_tok_s": reply.speed().decode,
    });
    outln!("{result}")
}

pub(crate) fn report_speed(usage: Usage, speed: Speed) {
    let mut line = format!("prompt: {} tokens", usage.prompt_tokens);
    if usage.cached_tokens > 0 {
        line += &format!(" ({} cached)", usage.cached_tokens);
    }
    line += &format!(
        ", {:.1} tok/s; reply: {} tokens, {:.1} tok/s",
        speed.prefill, usage.generated_tokens, speed.decode
    );
    if usage.drafted_tokens > 0 {
        line += &format!("; drafts: {} of {} accepted", usage.accepted_tokens, usage.drafted_tokens);
    }
    notice!("{line}");
}
