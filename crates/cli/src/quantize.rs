//! `celer quantize`: a smaller copy of a model.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use celer::{LoadOptions, Quantization, Settings};
use celer_checkpoint::{Mode, check_output_folder};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::args::{ModelArg, ProjectorArg};
use crate::output::bad_usage;
use crate::stop;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// A new or empty folder
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Bits a weight: 2, 3, 4, 5, 6 or 8 [default: 4, or the mode's own]
    #[arg(long)]
    bits: Option<u8>,
    /// Weights that share a scale: 32, 64 or 128 [default: 64, or the mode's own]
    #[arg(long, value_name = "N")]
    group_size: Option<usize>,
    /// affine, mxfp4, mxfp8 or nvfp4
    #[arg(long, default_value_t)]
    mode: Mode,
    #[command(flatten)]
    projector: ProjectorArg,
}

pub(crate) fn run(args: Args, settings: &Settings) -> Result<()> {
    let quantization = Quantization::new(args.mode, args.bits, args.group_size).map_err(bad_usage)?;
    quantization.check_writable().map_err(bad_usage)?;
    // Before the model is downloaded.
    check_output_folder(&args.output)?;
    let mut options = LoadOptions::new(settings.clone());
    options.projector = args.projector.mmproj;
    let checkpoint = celer::open_checkpoint(&args.model.path, &options)?;
    let style = ProgressStyle::with_template("quantizing {wide_bar} {bytes} of {total_bytes}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    // Stopping through an error deletes the unfinished copy.
    static INTERRUPTED: AtomicBool = AtomicBool::new(false);
    stop::on_signal(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
    checkpoint.write_quantized(&args.output, quantization, move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
        ensure!(!INTERRUPTED.load(Ordering::Relaxed), "it was interrupted, and nothing was kept");
        Ok(())
    })?;
    tracing::info!("wrote {}", args.output.display());
    Ok(())
}
