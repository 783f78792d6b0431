//! The stand-in must catch a kernel's mistakes, or passing on it would mean little.

use celer_core::{Abilities, DType, Graph, Plan, PlanOptions, Provider, StepResult, inventory, ops};
use celer_gpu_kernels::{Build, KernelSource, PORTABLE, SourceFile};

use super::{batch, input, limits};
use crate::fixture::stand_in;

const TEXT: &str = r#"
#include "matrix.cuh"
KERNEL(64) faulty(Rows<float> y, const float* four, int fault) {
  __shared__ float late;
  float x = four[fault == 1 ? 4 : 3];
  if (fault != 2 || threadIdx.x % 2) x = shuffle_xor(x, 1);
  if (fault == 3 && wave_lane() < 16) multiply(Operand{}, Operand{}, Sums{});
  if (threadIdx.x == 63) late = x;
  if (fault != 4) __syncthreads();
  if (threadIdx.x == 0) y[0][0] = late;
}"#;

const BUILD: Build = |builder, call| {
    let (fault, [y]) = (call.node.expect(ops::SCALE)?.factor as usize, builder.tensors(&call.outputs));
    let (kernel, four) = (
        KernelSource::new(SourceFile { name: "faulty.hip", text: TEXT }, "faulty"),
        builder.floats(&[7.0; 4])?,
    );
    Ok(Box::new(move |_, out| out.push(kernel.launch([1, 1, 1], 64).arg(y).arg(four).int(fault))))
};

inventory::submit!(Provider {
    set: "faulty",
    op: ops::SCALE.name,
    name: "faulty",
    priority: 99,
    supports: |_| Ok(()),
    build: &BUILD,
});

fn run(fault: u8) -> Result<f32, String> {
    let (device, mut graph) = (stand_in("gfx1151", &[]), Graph::default());
    let x = input(&mut graph, DType::F32, 1, |_| 0.0);
    let x = graph.op(ops::SELECT_ROWS, [x], ()).unwrap();
    let y = graph.op(ops::SCALE, [x], ops::Scale { factor: fault.into(), cap: None }).unwrap();
    let abilities = Abilities { kernel_sets: &["faulty", PORTABLE], ..device.abilities().clone() };
    let plan =
        Plan::new(graph.clone().finish(y).unwrap(), &abilities, limits(&graph), &PlanOptions::default())
            .unwrap();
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
    assert_eq!(run(0), Ok(7.0));
    assert!(run(1).unwrap_err().contains("illegal memory access"));
    assert!(run(2).unwrap_err().contains("launch failure"));
    assert!(run(3).unwrap_err().contains("launch failure"));
    assert!(run(4).unwrap().is_nan());
}
