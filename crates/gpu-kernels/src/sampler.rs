//! The launches that draw a step's tokens on the device. sample.cu describes the method.

use anyhow::Result;
use celer_core::View;

use crate::{Address, Builder, KernelSource, Launcher, RowsArg, kernel_file, kernel_struct};

const THREADS: usize = 256;
/// The bits of a logit that one level of the radix select decides.
const DIGIT_BITS: u32 = 11;
const LEVELS: u32 = u32::BITS.div_ceil(DIGIT_BITS);
/// The bins of a level's histogram, and also the tokens that one block takes.
const BINS: usize = 1 << DIGIT_BITS;

kernel_struct! {
    /// One output's progress, which only the kernels touch. `bins`, `best` and `arrivals` are zero between launches.
    struct Search {
        /// The count or mass of tokens for each value of a digit.
        bins: [u64; BINS],
        /// The best candidate so far.
        best: u64,
        /// How much of the filter's count or mass must still be found among the keys that start with `prefix`.
        wanted: u64,
        max_logit: f32,
        /// The sort key of the lowest logit that is kept so far.
        floor: u32,
        /// The bits of the next floor that are decided.
        prefix: u32,
        /// The blocks that have finished their share of a launch.
        arrivals: u32,
    }

    /// What both kernels work on. Each output has a draw, a row of logits, a search and a chosen token.
    struct Sampler {
        step_table: Address as "const u32*",
        draws: Address as "const Draw*",
        logits: RowsArg as "Rows<float>",
        searches: Address as "Search*",
        chosen: Address as "u32*",
    }

    struct PickArgs {
        sampler: Sampler,
        /// Zero to find the greatest logit, and one to sample.
        noisy: i32,
    }

    struct NarrowArgs {
        sampler: Sampler,
        /// Zero for top-k, and one for top-p.
        by_mass: i32,
        level: i32,
    }
}

pub(crate) fn build(builder: &mut Builder, logits: &View) -> Result<Launcher> {
    let logits = builder.tensor(logits);
    let searches = builder.zeroed(builder.plan.limits.outputs * size_of::<Search>())?;
    let pick = kernel("pick");
    let narrow = kernel("narrow");
    Ok(Box::new(move |step, out| {
        let stages = step.shape.sampling;
        let grid = [step.shape.outputs, logits.width.div_ceil(BINS), 1];
        let sampler = Sampler {
            step_table: step.rows,
            draws: step.draws,
            logits: logits.arg(),
            searches,
            chosen: step.chosen,
        };
        let pick = |noisy: bool| pick.launch(grid, THREADS).args(PickArgs { sampler, noisy: noisy.into() });
        let narrow = |by_mass: bool, level: u32| {
            narrow.launch(grid, THREADS).args(NarrowArgs {
                sampler,
                by_mass: by_mass.into(),
                level: level as i32,
            })
        };

        if stages.token {
            out.push(pick(false));
        }
        if stages.top_k {
            out.extend((0..LEVELS).map(|level| narrow(false, level)));
        }
        if stages.top_p {
            out.extend((0..LEVELS).map(|level| narrow(true, level)));
        }
        if stages.noise {
            out.push(pick(true));
        }
    }))
}

fn kernel(entry: &'static str) -> KernelSource {
    KernelSource::new(kernel_file!("sample.cu"), entry)
        .define("THREADS", THREADS)
        .define("DIGIT_BITS", DIGIT_BITS)
        .define("LEVELS", LEVELS)
        .declare::<Search>()
        .declare::<PickArgs>()
        .declare::<NarrowArgs>()
}
