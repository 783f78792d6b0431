//! `celer inspect`: a model's sizes and kernels, for which a config is enough.

use anyhow::Result;
use celer::{Bytes, KvCache, Loader, Settings};
use celer_checkpoint::{BindOptions, Checkpoint, Companions, is_gguf};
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
    let path = Hub::new(&settings.hub).fetch(&args.model.path, Files::Config)?;
    let mut options = args.load.options(settings);
    let checkpoint = Checkpoint::open_for(&path, options.task, &Companions::NONE)?;
    let mut summary = checkpoint.summary(options.quantize)?;
    // Where the weights are at hand, they decide; otherwise the config does.
    let mut files = path.read_dir().into_iter().flatten().flatten();
    let has_safetensors = files.any(|file| file.path().extension().is_some_and(|end| end == "safetensors"));
    options.synthetic |= !has_safetensors && !is_gguf(&path);
    if options.kv_cache == KvCache::Int8 {
        summary.kv_bytes_per_token = int8_bytes_per_token(&checkpoint, options.synthetic)?;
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
        out!("\n{}", Loader::open(&path, options)?.plan()?)?;
    }
    Ok(())
}

fn int8_bytes_per_token(checkpoint: &Checkpoint, synthetic: bool) -> Result<u64> {
    let mut module = checkpoint.describe()?;
    if synthetic {
        tracing::info!("the cache may be larger: only the weights show which layers must keep floats");
        module.states.int8.extend(0..module.states.paged.len());
    } else {
        checkpoint.bind(&mut module, &BindOptions::default())?;
        module.use_int8_cache()?;
    }
    Ok(module.states.bytes_per_token(DType::Bf16) as u64)
}
