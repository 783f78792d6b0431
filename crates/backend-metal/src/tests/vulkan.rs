//! Runs the kernels on the best Vulkan adapter, which may be lavapipe, as it is and as other hardware would be.

use celer_backend_cpu as _;
use celer_conformance::{Level, Options};
use celer_core::{
    Backend, Batch, Call, Device, DeviceOptions, Graph, Limits, Output, Plan, PlanOptions, Precision,
};
use celer_core::{DType, Program, Slab, Span, StepResult, Token, Want, Weight, ops};

use crate::adapter::{self, Hardware};
use crate::device::abilities;
use crate::gpu::Gpu;
use crate::program::GpuProgram;
use crate::{Build, Builder, KERNEL_SET, Provider, Shader, Source};

fn open(precision: Precision, change: impl FnOnce(Hardware) -> Hardware) -> Gpu {
    let adapter = adapter::find(wgpu::Backend::Vulkan, true).unwrap();
    let hardware = change(Hardware::of(&adapter));
    let abilities = abilities(&hardware, &DeviceOptions { precision, ..DeviceOptions::default() });
    Gpu::open(adapter, hardware, abilities).unwrap()
}

fn conforms(gpu: &Gpu, filters: &[&str]) {
    // The backend makes no such promise, but it holds for the suite's models, and a change should be noticed.
    let mut gpu = gpu.clone();
    gpu.abilities.bit_identical_switches = true;
    let exact = DeviceOptions { precision: Precision::F32, ..DeviceOptions::default() };
    let reference = (Backend::all().last().unwrap().open)(&exact).unwrap();
    for &filter in filters {
        let options = Options { level: Level::Quick, filter: filter.into(), ..Options::default() };
        let report =
            celer_conformance::run(&gpu, &*reference, &options, |outcome, _, _| println!("{outcome}"));
        assert!(report.passed() && !report.outcomes.is_empty(), "{filter}: {report}");
    }
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn quick_suite() {
    conforms(&open(Precision::Fast, |hardware| hardware), &[""]);
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn the_subgroup_size_may_be_another_than_expected() {
    let gpu = open(Precision::Fast, |hardware| Hardware {
        expected_subgroup_size: 2 * hardware.expected_subgroup_size,
        ..hardware
    });
    conforms(&gpu, &["matmul/q4g64-bf16/528x64", "attention/14-on-2x32"]);
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn state_past_the_binding_limit_is_sliced() {
    let gpu = open(Precision::Fast, |hardware| Hardware { max_binding_bytes: 180 << 10, ..hardware });
    conforms(&gpu, &["kv_append/2-on-1x48", "delta_rule/2x16"]);
    for slice in ["cache_1", "state_1"] {
        assert!(
            gpu.pipelines.iter().any(|entry| entry.key().header.contains(slice)),
            "no kernel binds {slice}"
        );
    }
}

/// A model that gives each token's row of a table, whose value at `(row, col)` is `64 * row + col`.
fn lookup(gpu: &Gpu, tokens: usize) -> Plan {
    let values: Vec<_> = (0..64 * tokens).map(|value| value as f32).collect();
    let mut graph = Graph::default();
    let table = graph.add_weight(Weight::from_slab("table", Slab::dense(DType::F32, 64, &values)));
    let ids = graph.token_ids();
    let x = graph.op(ops::EMBED, [ids], ops::Embed { table, scale: 1.0 }).unwrap();
    let logits = graph.op(ops::SELECT_ROWS, [x], ()).unwrap();
    let limits = Limits { rows: 1, outputs: 1, spans: 1, context: 1, blocks: Vec::new(), slots: 0 };
    Plan::new(graph.finish(logits).unwrap(), gpu.abilities(), limits, &PlanOptions::default()).unwrap()
}

fn step(token: u32) -> Batch {
    let spans = vec![Span { rows: 0..1, ..Span::default() }];
    let outputs = vec![Output { row: 0, want: Want::Logits }];
    Batch { tokens: vec![Token::Id(token)], spans, outputs, ..Batch::default() }
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn a_weight_past_the_binding_limit_is_sliced() {
    let gpu =
        open(Precision::Fast, |hardware| Hardware { max_binding_bytes: 8192, max_bindings: 8, ..hardware });
    let mut program = gpu.load(lookup(&gpu, 70)).unwrap();
    for token in [0, 31, 32, 69] {
        program.submit(&step(token)).unwrap();
        let row = (64 * token..64 * token + 64).map(|value| value as f32).collect();
        assert_eq!(program.collect().unwrap(), [StepResult::Logits(row)]);
    }
    let error = format!("{:#}", gpu.load(lookup(&gpu, 700)).err().unwrap());
    assert!(error.contains("27 bindings, and the GPU allows 8"), "{error}");
}

/// A lookup whose last op is built by `build`. Registering that would make the conformance suite ask for a case.
fn lookup_ending_in(gpu: &Gpu, build: &'static Build) -> Plan {
    let mut plan = lookup(gpu, 1);
    let call = plan.graphs[0].calls.last_mut().unwrap();
    let provider = Provider {
        set: KERNEL_SET,
        op: call.node.op,
        name: "plugin",
        priority: 0,
        supports: |_| Ok(()),
        build,
    };
    call.provider = Box::leak(Box::new(provider));
    plan
}

/// Rotates a row of 64 elements left by three places.
fn rotate(builder: &mut Builder, call: &Call) -> anyhow::Result<()> {
    let text = "@compute @workgroup_size(THREADS)
        fn main(t: Thread) {
          let row = t.workgroup_id.x;
          let col = thread_index(t);
          y[y_at(row) + col] = x[x_at(row) + (col + args.places) % args.x_width];
        }";
    let shader = Shader::new(Source::new("rotate", text), 64)
        .u32_arg("places", 3)
        .value("x", &call.inputs[0])
        .value("y", &call.outputs[0]);
    builder.dispatch(shader, |step| [step.rows, 1, 1])
}

fn misspelt(builder: &mut Builder, _: &Call) -> anyhow::Result<()> {
    let text = "@compute @workgroup_size(THREADS) fn main() { let places = args.plaices; }";
    builder.dispatch(Shader::new(Source::new("misspelt", text), 1), |_| [1, 1, 1])
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn a_plugins_kernel_runs() {
    let gpu = open(Precision::Fast, |hardware| hardware);
    let mut program = gpu.load(lookup_ending_in(&gpu, &(rotate as Build))).unwrap();
    program.submit(&step(0)).unwrap();
    let row = (3..64).chain(0..3).map(|value| value as f32).collect();
    assert_eq!(program.collect().unwrap(), [StepResult::Logits(row)]);
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn a_kernel_that_does_not_compile_is_an_error_that_names_the_mistake() {
    let gpu = open(Precision::Fast, |hardware| hardware);
    let plan = lookup_ending_in(&gpu, &(misspelt as Build));
    let error = format!("{:#}", gpu.load(plan).err().unwrap());
    assert!(error.contains("misspelt") && error.contains("plaices"), "{error}");
    assert!(gpu.load(lookup(&gpu, 1)).is_ok());
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn a_lost_device_is_an_error() {
    let gpu = open(Precision::Fast, |hardware| hardware);
    let mut program = gpu.load(lookup(&gpu, 1)).unwrap();
    gpu.device.destroy();
    let error = program.submit(&step(0)).and_then(|()| program.collect()).unwrap_err();
    assert!(error.to_string().contains("the GPU was lost"), "{error}");
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn a_pass_that_never_ran_is_an_error() {
    let gpu = open(Precision::Fast, |hardware| hardware);
    let mut program = GpuProgram::new(gpu.clone(), lookup(&gpu, 1)).unwrap();
    program.submit(&step(0)).and_then(|()| program.collect()).unwrap();
    program.passes += 1;
    let error = program.submit(&step(0)).and_then(|()| program.collect()).unwrap_err();
    assert!(error.to_string().contains("the GPU abandoned a step"), "{error}");
}

#[test]
#[ignore = "needs a Vulkan adapter"]
fn a_buffer_past_the_limit_is_an_error() {
    let gpu = open(Precision::Fast, |hardware| hardware);
    let mut plan = lookup(&gpu, 1);
    plan.scratch_bytes = 1 << 50;
    let error = gpu.load(plan).err().unwrap();
    assert!(error.to_string().contains("out of memory"), "{error}");
    assert!(gpu.load(lookup(&gpu, 1)).is_ok());
}

#[test]
fn a_software_adapter_is_never_chosen_unasked() {
    let found = adapter::find(wgpu::Backend::Vulkan, false);
    assert!(!found.is_ok_and(|adapter| adapter.get_info().device_type == wgpu::DeviceType::Cpu));
}
