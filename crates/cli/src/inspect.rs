//! `celer inspect`: a model's sizes and kernels, with no weight read.

use anyhow::Result;
use celer::{Bytes, KvCache, Loader, Settings};
use celer_checkpoint::Checkpoint;
use celer_core::DType;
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
    let mut summary = checkpoint.summary(options.quantize)?;
    if options.kv_cache == KvCache::Int8 {
        // Only the weights could show a layer that must keep its floats.
        let mut states = checkpoint.graph()?.0.states;
        states.int8.extend(0..states.paged.len());
        summary.kv_bytes_per_token = states.bytes_per_token(DType::Bf16) as u64;
    }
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
