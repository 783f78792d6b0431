//! `celer template`: the prompt exactly as the chat template renders it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use celer::{ChatTemplate, Date, Settings};
use celer_hub::{Files, Hub};

use crate::args::{ModelArg, TemplateArg};
use crate::request_file::RequestFile;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// A JSON file, or - for stdin: {"messages", "tools", "chat_template_kwargs"}
    #[arg(long, value_name = "FILE")]
    request: PathBuf,
    /// The date that the template sees [default: today]
    #[arg(long, value_name = "YYYY-MM-DD")]
    date: Option<Date>,
    #[command(flatten)]
    template: TemplateArg,
}

pub(crate) fn run(args: Args, settings: &Settings) -> Result<()> {
    let conversation = RequestFile::read(&args.request)?.conversation;
    let model = Hub::new(&settings.hub).fetch(&args.model.path, Files::Template)?;
    let template = match args.template.chat_template {
        Some(file) => ChatTemplate::load_file(&file, &model)?,
        None => ChatTemplate::load(&model)?.with_context(|| {
            let name = args.model.path.display();
            format!("{name} has no chat template; give it one with --chat-template FILE, or use an instruction-tuned model")
        })?,
    };
    out!("{}", template.with_date(args.date).render(&conversation)?)
}
