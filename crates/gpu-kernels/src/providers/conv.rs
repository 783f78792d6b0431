//! The causal convolution, alone and between two gates.

use anyhow::{Result, ensure};
use celer_core::ops::{self, Activation, CausalConv};
use celer_core::{Call, FusionRule, Node, Op, Rewrite, Site, Value, inventory};

use crate::provider::NAME;
use crate::structs::SpansArg;
use crate::{
    Address, Builder, KernelSource, Launcher, QUERY_RUN, RowsArg, kernel_file, kernel_struct, provide,
};

provide!(ops::CAUSAL_CONV, NAME, |builder, call| build(builder, call, ops::CAUSAL_CONV));
provide!(GATED_CONV, NAME, |builder, call| build(builder, call, GATED_CONV));

// It runs before the rule that folds a gate into its matmuls, so that all three inputs can come from one matmul.
inventory::submit!(FusionRule { name: GATED_CONV.name, priority: 45, switch: None, propose });

/// `[x, input_gate, output_gate]`: `output_gate * causal_conv(input_gate * x)`, as in LFM2.
const GATED_CONV: Op<CausalConv> =
    Op { name: "gated_conv", shapes: |conv, inputs| (ops::CAUSAL_CONV.shapes)(conv, &inputs[..1]) };

const THREADS: usize = 256;
const MIN_SEGMENT_ROWS: usize = 16;
/// The rows that a thread loads at once where a span may be checking a draft.
const DRAFT_BATCH_ROWS: usize = 4;

kernel_struct! {
    struct CausalConvArgs {
        rows: Address as "const Row*",
        spans: SpansArg,
        x: RowsArg as "Rows<X>",
        input_gate: RowsArg as "Rows<INPUT_GATE>",
        output_gate: RowsArg as "Rows<OUTPUT_GATE>",
        /// The weights of each channel, the oldest input's first.
        taps: Address as "const float*",
        /// Null if there is none.
        bias: Address as "const float*",
        /// A state for each slot.
        states: Address as "float*",
        y: RowsArg as "Rows<Y>",
    }
}

fn build(builder: &mut Builder, call: &Call, op: Op<CausalConv>) -> Result<Launcher> {
    let conv = call.node.expect(op)?;
    let [x, input_gate, output_gate] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let segment_rows = (conv.reach() - 1).next_power_of_two().max(MIN_SEGMENT_ROWS);
    ensure!(segment_rows <= QUERY_RUN, "a convolution on a GPU can reach back at most {QUERY_RUN} tokens");
    let kernel = KernelSource::new(kernel_file!("conv.cu"), "causal_conv")
        .define("X", x.dtype)
        .define("INPUT_GATE", input_gate.dtype)
        .define("OUTPUT_GATE", output_gate.dtype)
        .define("Y", y.dtype)
        .define("GATED", call.inputs.len() > 1)
        .define("TAPS", conv.reach())
        .define("SILU", conv.silu)
        .define("SEGMENT_ROWS", segment_rows)
        .define("THREADS", THREADS);
    let args = CausalConvArgs {
        rows: Address::NULL,
        spans: SpansArg::default(),
        x: x.arg(),
        input_gate: input_gate.arg(),
        output_gate: output_gate.arg(),
        taps: builder.floats(&conv.undilated_taps(&builder.plan.module)?)?,
        bias: builder.vector(conv.bias)?,
        states: builder.recurrent(conv.state)?,
        y: y.arg(),
    };
    Ok(Box::new(move |step, out| {
        let shape = step.shape;
        let (segments, batch_rows) = match (shape.runs, shape.rows) {
            (0, ..=2) => (1, 1),
            (0, _) => (1, DRAFT_BATCH_ROWS),
            _ => (QUERY_RUN / segment_rows, MIN_SEGMENT_ROWS),
        };
        let grid = [shape.short_spans + shape.runs, x.width.div_ceil(THREADS), segments];
        let launch = kernel.clone().define("BATCH_ROWS", batch_rows).launch(grid, THREADS).inlinable();
        let args = CausalConvArgs { rows: step.rows, spans: SpansArg::new(step), ..args };
        out.push(launch.args(args).forwards(y, shape.rows));
    }))
}

/// The gate and the other factor, if the node is their plain product, element by element.
fn factors(site: &Site, node: &Node) -> Option<[Value; 2]> {
    node.attrs(ops::GATED).filter(|&&activation| activation == Activation::Identity)?;
    let (gate, gated) = (node.inputs[0], node.inputs[1]);
    (site.module.shape(gate).width == site.module.shape(gated).width).then_some([gate, gated])
}

/// A convolution whose input is a product, and whose result the node under the cursor multiplies.
struct GatedConv {
    conv: CausalConv,
    inputs: [Value; 3],
    absorbed: [usize; 2],
}

impl GatedConv {
    fn find(site: &Site) -> Option<Self> {
        let [output_gate, convolved] = factors(site, site.node())?;
        let (conv_position, conv_node) = site.sole_producer(convolved)?;
        let conv = *conv_node.attrs(ops::CAUSAL_CONV)?;
        let (product_position, product) = site.sole_producer(conv_node.inputs[0])?;
        let [input_gate, x] = factors(site, product)?;
        Some(Self { conv, inputs: [x, input_gate, output_gate], absorbed: [conv_position, product_position] })
    }
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let Some(GatedConv { conv, inputs, absorbed }) = GatedConv::find(site) else { return Ok(None) };
    let outputs = site.node().outputs.clone();
    let fused = site.replacement(GATED_CONV, &inputs, conv, &outputs)?;
    Ok(site.rewrite(vec![fused], absorbed))
}
