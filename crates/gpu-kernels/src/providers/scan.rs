//! Mamba-2's selective scan, one token after another.

use anyhow::Result;
use celer_core::{Call, ops};

use super::recurrence::SequentialKernel;
use crate::provider::NAME;
use crate::structs::SpansArg;
use crate::{
    Address, Builder, DeviceStep, KernelSource, Launch, Launcher, RowsArg, SourceFile, kernel_file,
    kernel_struct, provide,
};

provide!(ops::SELECTIVE_SCAN, NAME, build);

kernel_struct! {
    /// The operands of a selective scan. See scan.cuh.
    pub struct ScanArgs {
        rows: Address as "const Row*",
        x: RowsArg as "Rows<X>",
        b: RowsArg as "Rows<B>",
        c: RowsArg as "Rows<C>",
        dt: RowsArg as "Rows<DT>",
        z: RowsArg as "Rows<Z>",
        y: RowsArg as "Rows<Y>",
        a_log: Address as "const float*",
        dt_bias: Address as "const float*",
        skip: Address as "const float*",
        /// A state for each slot.
        states: Address as "float*",
        min_step: f32,
        max_step: f32,
    }

    struct SequentialScanArgs {
        scan: ScanArgs,
        spans: SpansArg,
    }
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let scan = SequentialScan::new(builder, call)?;
    Ok(Box::new(move |step, out| out.push(scan.launch(step, step.shape.runs))))
}

/// A selective scan in device memory, ready to launch.
pub struct SequentialScan {
    kernel: KernelSource,
    args: ScanArgs,
    sequential: SequentialKernel,
}

impl SequentialScan {
    pub fn new(builder: &mut Builder, call: &Call) -> Result<Self> {
        let op = *call.node.expect(ops::SELECTIVE_SCAN)?;
        let [x, b, c, dt, z] = builder.tensors(&call.inputs);
        let [y] = builder.tensors(&call.outputs);
        let heads = dt.width;
        let kernel = KernelSource::new(kernel_file!("scan.cu"), "selective_scan")
            .define("X", x.dtype)
            .define("B", b.dtype)
            .define("C", c.dtype)
            .define("DT", dt.dtype)
            .define("Z", z.dtype)
            .define("Y", y.dtype)
            .define("HEAD_DIM", op.head_dim)
            .define("STATE_DIM", op.state_dim)
            .define("GROUP_HEADS", heads / (b.width / op.state_dim));
        let args = ScanArgs {
            rows: Address::NULL,
            x: x.arg(),
            b: b.arg(),
            c: c.arg(),
            dt: dt.arg(),
            z: z.arg(),
            y: y.arg(),
            a_log: builder.vector(op.a_log)?,
            dt_bias: builder.vector(op.dt_bias)?,
            skip: builder.vector(op.skip)?,
            states: builder.recurrent(op.state)?,
            min_step: op.min_step,
            max_step: op.max_step,
        };
        let sequential = SequentialKernel::new(builder, kernel.clone(), heads, op.head_dim, op.state_dim);
        Ok(Self { kernel, args, sequential })
    }

    /// Another kernel that includes scan.cuh.
    pub fn sibling(&self, file: SourceFile, entry: &'static str) -> KernelSource {
        self.kernel.sibling(file, entry)
    }

    pub fn args(&self, step: &DeviceStep) -> ScanArgs {
        ScanArgs { rows: step.rows, ..self.args }
    }

    /// Does the step's short spans, and the long spans that start in its first `runs` runs.
    pub fn launch(&self, step: &DeviceStep, runs: usize) -> Launch {
        let args = SequentialScanArgs { scan: self.args(step), spans: SpansArg::new(step) };
        self.sequential.launch(step, runs).args(args)
    }
}
