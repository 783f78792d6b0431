//! The stand-in must catch a kernel's mistakes, or passing on it would mean little.

use celer_core::{Abilities, DType, Graph, Plan, PlanOptions, Provider, StepResult, inventory, ops};
use celer_gpu_kernels::{Address, Build, KernelSource, PORTABLE, RowsArg, SourceFile, kernel_struct};

use super::{batch, input, limits};
use crate::fixture::stand_in;

/// The mistake that the kernel makes. The kernel's own enum has the same order.
#[derive(Clone, Copy)]
enum Fault {
    None,
    Overrun,
    LaneMissesShuffle,
    LaneMissesMma,
    NoBarrier,
}

const THREADS: usize = 64;
const TEXT: &str = r#"
#include "mma.cuh"
enum Fault { NONE, OVERRUN, LANE_MISSES_SHUFFLE, LANE_MISSES_MMA, NO_BARRIER };
HOST_STRUCT(FaultyArgs);

KERNEL(THREADS) faulty(FaultyArgs args) {
    __shared__ float from_last_thread;
    float x = args.four_floats[args.fault == OVERRUN ? 4 : 3];
    if (args.fault != LANE_MISSES_SHUFFLE || threadIdx.x % 2) x = shuffle_xor(x, 1);
    if (args.fault == LANE_MISSES_MMA && wave_lane() < MMA_DIM) mma(Operand{}, Operand{}, Accumulator{});
    if (threadIdx.x == THREADS - 1) from_last_thread = x;
    if (args.fault != NO_BARRIER) __syncthreads();
    if (threadIdx.x == 0) args.y[0][0] = from_last_thread;
}"#;

kernel_struct! {
    struct FaultyArgs {
        y: RowsArg as "Rows<float>",
        four_floats: Address as "const float*",
        fault: i32,
    }
}

/// The kernel stands in for `scale`, whose factor carries the fault.
const BUILD: Build = |builder, call| {
    let fault = call.node.expect(ops::SCALE)?.factor as i32;
    let [y] = builder.tensors(&call.outputs);
    let args = FaultyArgs { y: y.arg(), four_floats: builder.floats(&[7.0; 4])?, fault };
    let kernel =
        KernelSource::new(SourceFile { name: "faulty.hip", text: TEXT }, "faulty").define("THREADS", THREADS);
    Ok(Box::new(move |_, out| out.push(kernel.launch([1, 1, 1], THREADS).args(args))))
};

inventory::submit!(Provider {
    set: "faulty",
    op: ops::SCALE.name,
    name: "faulty",
    priority: 99,
    supports: |_| Ok(()),
    build: &BUILD,
});

fn run(fault: Fault) -> Result<f32, String> {
    let device = stand_in("gfx1151", &[]);
    let mut graph = Graph::default();
    let x = input(&mut graph, DType::F32, 1, |_| 0.0);
    let x = graph.op(ops::SELECT_ROWS, [x], ()).unwrap();
    let y = graph.op(ops::SCALE, [x], ops::Scale { factor: f32::from(fault as u8), cap: None }).unwrap();
    let abilities = Abilities { kernel_sets: &["faulty", PORTABLE], ..device.abilities().clone() };
    let limits = limits(&graph);
    let plan = Plan::new(graph.finish(y).unwrap(), &abilities, limits, &PlanOptions::default()).unwrap();
    let mut program = device.load(plan).unwrap();
    program.submit(&batch(0, 0, 1)).unwrap();
    match &program.collect().map_err(|error| format!("{error:#}"))?[0] {
        StepResult::Logits(logits) => Ok(logits[0]),
        other => panic!("{other:?}"),
    }
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn overruns_absent_lanes_and_missing_barriers_are_caught() {
    assert_eq!(run(Fault::None), Ok(7.0));
    assert!(run(Fault::Overrun).unwrap_err().contains("illegal memory access"));
    assert!(run(Fault::LaneMissesShuffle).unwrap_err().contains("launch failure"));
    assert!(run(Fault::LaneMissesMma).unwrap_err().contains("launch failure"));
    assert!(run(Fault::NoBarrier).unwrap().is_nan());
}
