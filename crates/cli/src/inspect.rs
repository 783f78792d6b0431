//! `celer inspect`: a model's sizes and kernels, with no weight read.

use anyhow::Result;
use celer::{Bytes, Loader, Settings};
use celer_checkpoint::Checkpoint;
use celer_hub::{Files, Hub};

use crate::args::{LoadArgs, ModelArg};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Print {"model_type", "parameters", "weight_bytes", "kv_bytes_per_token", "context"}
    #[arg(long, conflicts_with = "plan")]
    json: bool,
    /// List each op with the kernel chosen and why
    #[arg(long)]
    plan: bool,
    #[command(flatten)]
    load: LoadArgs,
}

pub(crate) fn run(args: Args, settings: Settings) -> Result<()> {
    let path = Hub::new(&settings.hub).resolve(&args.model.path, Files::Config)?;
    let mut options = args.load.options(settings);
    let checkpoint = Checkpoint::open(&path)?;
    let summary = checkpoint.summary(options.quantize)?;
    if args.json {
        return outln!("{}", serde_json::to_string(&summary)?);
    }
    outln!("model type  {}", summary.model_type)?;
    outln!("parameters  {}", summary.parameters)?;
    outln!("weights     {}", Bytes(summary.weight_bytes))?;
    outln!("KV a token  {}", Bytes(summary.kv_bytes_per_token))?;
    outln!("context     {} tokens", summary.context)?;
    if args.plan {
        // Where the weights are at hand, their own formats decide; otherwise the config's do.
        let mut files = path.read_dir().into_iter().flatten().flatten();
        options.synthetic |=
            !files.any(|file| file.path().extension().is_some_and(|end| end == "safetensors"));
        out!("\n{}", Loader::open(&path, options)?.plan()?)?;
    }
    Ok(())
}
