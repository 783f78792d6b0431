//! The two launches that draw a step's tokens on the device. sample.cuh describes the method.
//!
//! The kernels read every setting from the step table, so a step's draws need no kernel or recording of their own.

use anyhow::Result;
use celer_core::View;
use celer_gpu_runtime::draws::{ABSENT, Adjustment, Draw, DrawLogprobs};

use crate::context::GpuContext;
use crate::{
    Address, Builder, DeviceStep, Handle, KernelSource, Launch, RowsArg, SourceFile, WARP_SIZE, kernel_file,
    kernel_struct,
};

/// The tokens that a warp reads at a time, and that are skipped or read together.
const GROUP_TOKENS: usize = 256;
const SUMMARIZE_THREADS: usize = 256;
/// A row has only one block, which must sometimes read all of it, so that is as large as a block can be.
const SAMPLE_THREADS: usize = 1024;

kernel_struct! {
    /// What changes the logits of one group, beside the mask.
    struct GroupAdjustments {
        /// The range of the draw's adjustments that are for the group's tokens.
        first: i32,
        end: i32,
        /// The token that the step before chose, if it counts and is in this group, and otherwise `NO_TOKEN`.
        pending_token: u32,
    }

    /// The notes on one group of tokens. Only those that the draw needs are made.
    struct Group {
        /// The best candidate by its adjusted logit.
        likeliest: u64,
        /// The best candidate by its adjusted logit with noise.
        luckiest: u64,
        /// The best candidate by the model's own logit.
        raw_likeliest: u64,
        /// The group's probability at the draw's temperature, as a multiple of that of `likeliest`.
        mass: f32,
        /// The group's probability under the model itself, as a multiple of that of `raw_likeliest`.
        raw_mass: f32,
        adjustments: GroupAdjustments,
    }

    /// Each output has a draw, a row of logits, a row of groups, a chosen token and its log-probabilities.
    struct SampleArgs {
        step_table: Address as "const u32*",
        draws: Address as "const Draw*",
        logits: RowsArg as "Rows<float>",
        groups: Address as "Group*",
        chosen: Address as "u32*",
        logprobs: Address as "DrawLogprobs*",
    }
}

/// Draws from one graph's logits.
pub(crate) struct Sampler {
    logits: RowsArg,
    group_count: usize,
    /// `summarize` and then `sample`, which each step gives its own grid and arguments.
    launches: Vec<(Handle, Launch)>,
}

impl Sampler {
    pub(crate) fn new(gpu: &GpuContext, builder: &mut Builder, logits: &View) -> Result<Self> {
        let group_count = logits.width.div_ceil(GROUP_TOKENS);
        builder.need_workspace(builder.plan.limits.outputs * group_count * size_of::<Group>());
        let launches = gpu.resolve(vec![
            launch(kernel_file!("summarize.cu"), "summarize", SUMMARIZE_THREADS),
            launch(kernel_file!("sample.cu"), "sample", SAMPLE_THREADS),
        ])?;
        Ok(Self { logits: builder.tensor(logits).arg(), group_count, launches })
    }

    /// The launches for the first `outputs` of a step. `logprobs` has a `DrawLogprobs` for each.
    pub(crate) fn launches(
        &mut self,
        step: &DeviceStep,
        outputs: usize,
        logprobs: Address,
    ) -> &[(Handle, Launch)] {
        let args = SampleArgs {
            step_table: step.rows,
            draws: step.draws,
            logits: self.logits,
            groups: step.workspace,
            chosen: step.chosen,
            logprobs,
        };
        let blocks_for_each_output = [self.group_count.div_ceil(SUMMARIZE_THREADS / WARP_SIZE), 1];
        for ((_, launch), blocks) in self.launches.iter_mut().zip(blocks_for_each_output) {
            launch.grid = [outputs as u32, blocks as u32, 1];
            launch.args = vec![args.into()];
        }
        &self.launches
    }
}

fn launch(file: SourceFile, entry: &'static str, threads: usize) -> Launch {
    KernelSource::new(file, entry)
        .define("THREADS", threads)
        .define("GROUP_TOKENS", GROUP_TOKENS)
        .define("ABSENT", ABSENT)
        .declare::<Draw>()
        .declare::<Adjustment>()
        .declare::<DrawLogprobs>()
        .declare::<Group>()
        .declare::<SampleArgs>()
        .launch([1; 3], threads)
}
