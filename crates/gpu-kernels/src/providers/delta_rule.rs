//! The gated delta rule, one token after another.

use anyhow::Result;
use celer_core::{Call, ops};

use super::recurrence::SequentialKernel;
use crate::provider::NAME;
use crate::structs::SpansArg;
use crate::{
    Address, Builder, DeviceStep, KernelSource, Launch, Launcher, RowsArg, SourceFile, kernel_file,
    kernel_struct, provide,
};

provide!(ops::DELTA_RULE, NAME, build);

kernel_struct! {
    /// The operands of a gated delta rule. See delta_rule.cuh.
    pub struct DeltaRuleArgs {
        rows: Address as "const Row*",
        q: RowsArg as "Rows<Q>",
        k: RowsArg as "Rows<K>",
        v: RowsArg as "Rows<V>",
        /// What each head's decay is made from, with `a_log` and `dt_bias`.
        a: RowsArg as "Rows<A>",
        /// The logit of each head's beta.
        b: RowsArg as "Rows<B>",
        a_log: Address as "const float*",
        dt_bias: Address as "const float*",
        /// A state for each slot.
        states: Address as "float*",
        y: RowsArg as "Rows<Y>",
    }

    struct SequentialDeltaRuleArgs {
        rule: DeltaRuleArgs,
        spans: SpansArg,
    }
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let rule = SequentialDeltaRule::new(builder, call)?;
    Ok(Box::new(move |step, out| out.push(rule.launch(step, step.shape.runs))))
}

/// A gated delta rule in device memory, ready to launch.
pub struct SequentialDeltaRule {
    kernel: KernelSource,
    args: DeltaRuleArgs,
    sequential: SequentialKernel,
}

impl SequentialDeltaRule {
    pub fn new(builder: &mut Builder, call: &Call) -> Result<Self> {
        let op = *call.node.expect(ops::DELTA_RULE)?;
        let [q, k, v, a, b] = builder.tensors(&call.inputs);
        let [y] = builder.tensors(&call.outputs);
        let heads = a.width;
        let kernel = KernelSource::new(kernel_file!("delta_rule.cu"), "delta_rule")
            .define("Q", q.dtype)
            .define("K", k.dtype)
            .define("V", v.dtype)
            .define("A", a.dtype)
            .define("B", b.dtype)
            .define("Y", y.dtype)
            .define("KEY_DIM", op.key_dim)
            .define("VALUE_DIM", op.value_dim)
            .define("GROUP_HEADS", heads / (k.width / op.key_dim));
        let args = DeltaRuleArgs {
            rows: Address::NULL,
            q: q.arg(),
            k: k.arg(),
            v: v.arg(),
            a: a.arg(),
            b: b.arg(),
            a_log: builder.vector(op.a_log)?,
            dt_bias: builder.vector(op.dt_bias)?,
            states: builder.recurrent(op.state)?,
            y: y.arg(),
        };
        let sequential = SequentialKernel::new(builder, kernel.clone(), heads, op.value_dim, op.key_dim);
        Ok(Self { kernel, args, sequential })
    }

    /// Another kernel that includes delta_rule.cuh.
    pub fn sibling(&self, file: SourceFile, entry: &'static str) -> KernelSource {
        self.kernel.sibling(file, entry)
    }

    pub fn args(&self, step: &DeviceStep) -> DeltaRuleArgs {
        DeltaRuleArgs { rows: step.rows, ..self.args }
    }

    /// Does the step's short spans, and the long spans that start in its first `runs` runs.
    pub fn launch(&self, step: &DeviceStep, runs: usize) -> Launch {
        let args = SequentialDeltaRuleArgs { rule: self.args(step), spans: SpansArg::new(step) };
        self.sequential.launch(step, runs).args(args)
    }
}
