//! The launches that draw a step's tokens on the device.

use anyhow::Result;

use crate::{Builder, KernelSource, Launcher, kernel_file};

/// Tokens that one block of sample.cu takes, and bins in its histogram.
const BINS: usize = 2048;
/// The size of its `Search`.
const SEARCH_BYTES: usize = 8 * BINS + 32;
/// Launches that find one floor.
const LEVELS: usize = 3;

pub(crate) fn build(builder: &mut Builder) -> Result<Launcher> {
    let logits = builder.tensor(&builder.plan.logits);
    let searches = builder.zeroed(builder.plan.limits.outputs * SEARCH_BYTES)?;
    let [pick, narrow] = ["pick", "narrow"].map(|entry| KernelSource::new(kernel_file!("sample.cu"), entry));
    Ok(Box::new(move |step, out| {
        let draws = step.shape.sampling;
        let launch = |kernel: &KernelSource| {
            let launch = kernel.launch([step.shape.outputs, logits.width.div_ceil(BINS), 1], 256);
            launch.arg(step.rows).arg(step.draws).arg(logits).arg(searches).arg(step.chosen)
        };
        out.extend(draws.token.then(|| launch(&pick).int(0)));
        for (by_mass, wanted) in [draws.top_k, draws.top_p].into_iter().enumerate() {
            if wanted {
                out.extend((0..LEVELS).map(|level| launch(&narrow).int(by_mass).int(level)));
            }
        }
        out.extend(draws.noise.then(|| launch(&pick).int(1)));
    }))
}
