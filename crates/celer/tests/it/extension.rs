//! An op with its kernels and conformance cases, and a model that uses it, all registered through `celer::plugin`.
//!
//! docs/writing-a-kernel.md walks through this file.

use celer::plugin::conformance::{CaseSet, Cases, Form, Tolerance};
use celer::plugin::{
    Architecture, Call, Config, Graph, Kind, Op, Rows, Value, Weights, cpu, gpu, inventory, ops, wgsl,
};
use celer::{Device, KernelTestOptions, LoadOptions, Loader, Model, Result, TestStatus};
use tempfile::TempDir;

use crate::{ids, logits, options, tiny};

/// `[x]`: each row, rotated left by this many places.
const ROTATE: Op<usize> = Op { name: "rotate", shapes: |_, inputs| Ok(inputs.to_vec()) };

/// The threads in a block or a workgroup.
const THREADS: usize = 64;

cpu::provide!(ROTATE, "plain", rotate_on_cpu);

fn rotate_on_cpu(_: &mut cpu::Loader, call: &Call) -> Result<cpu::Kernel> {
    let places = *call.node.expect(ROTATE)?;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            out.copy_from_slice(inputs[0].row(row));
            out.rotate_left(places);
        });
    }))
}

gpu::kernel_struct! {
    struct RotateArgs {
        x: gpu::RowsArg as "Rows<T>",
        y: gpu::RowsArg as "Rows<T>",
        places: i32,
    }
}

const ROTATE_CU: gpu::SourceFile = gpu::SourceFile {
    name: "rotate.cu",
    text: r#"
        #include "common.cuh"

        HOST_STRUCT(RotateArgs);

        // A block takes a row.
        KERNEL(THREADS) rotate(RotateArgs args) {
            await_previous_kernel();
            const int row = blockIdx.x;
            for (int col = threadIdx.x; col < args.y.width; col += THREADS) {
                args.y[row][col] = args.x[row][(col + args.places) % args.x.width];
            }
        }
    "#,
};

gpu::provide!(ROTATE, "plain", rotate_on_gpu);

fn rotate_on_gpu(builder: &mut gpu::Builder, call: &Call) -> Result<gpu::Launcher> {
    let [x] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let kernel = gpu::KernelSource::new(ROTATE_CU, "rotate").define("T", x.dtype).define("THREADS", THREADS);
    let args = RotateArgs { x: x.arg(), y: y.arg(), places: *call.node.expect(ROTATE)? as i32 };
    Ok(Box::new(move |step, launches| {
        launches.push(kernel.launch([step.count(x.rows), 1, 1], THREADS).args(args));
    }))
}

const ROTATE_WGSL: wgsl::Source = wgsl::Source::new(
    "rotate",
    "@compute @workgroup_size(THREADS)
     fn main(t: Thread) {
       let row = t.workgroup_id.x;
       let col = t.workgroup_id.y * THREADS + thread_index(t);
       if col < args.y_width {
         y[y_at(row) + col] = x[x_at(row) + (col + args.places) % args.x_width];
       }
     }",
);

wgsl::provide!(ROTATE, "plain", rotate_in_wgsl);

fn rotate_in_wgsl(builder: &mut wgsl::Builder, call: &Call) -> Result<()> {
    let shader = wgsl::Shader::new(ROTATE_WGSL, THREADS)
        .u32_arg("places", *call.node.expect(ROTATE)?)
        .value("x", &call.inputs[0])
        .value("y", &call.outputs[0]);
    let workgroups_per_row = call.outputs[0].width.div_ceil(THREADS);
    builder.dispatch(shader, move |step| [step.rows, workgroups_per_row, 1])
}

inventory::submit!(CaseSet { name: "rotate", add: add_cases });

fn add_cases(cases: &mut Cases) {
    for form in [Form::Exact, Form::Narrow, Form::Unaligned] {
        cases.add(ROTATE, format!("{form:?}"), Tolerance::Exact, move |case| {
            let x = case.input(300, form)?;
            case.graph.op(ROTATE, [x], 7)
        });
    }
}

inventory::submit!(Architecture::new(&["countdown"], build));

/// With a table of ones on its diagonal, each token predicts the one that is `step` below it.
fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let vocab = config.get("vocab_size")?;
    let table = g.declare(w.at("table").matrix(vocab, vocab));
    // A second graph, which shares the table, must not get in the way of generating.
    g.add_graph("probe", |g| {
        let rows = g.input("rows", Rows::Tokens, vocab)?;
        let matmul = ops::Matmul { kind: Kind::Exact, ..ops::Matmul::new(table) };
        let scores = g.op(ops::MATMUL, [rows], matmul)?;
        g.output("scores", scores)?;
        Ok(())
    })?;
    let token_ids = g.token_ids();
    let x = g.op(ops::EMBED, [token_ids], ops::Embed { table, scale: 1.0 })?;
    let x = g.op(ROTATE, [x], config.get("step")?)?;
    g.op(ops::SELECT_ROWS, [x], ())
}

/// A checkpoint of the model above, with no tokenizer.
fn countdown_checkpoint() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{"model_type": "countdown", "vocab_size": 32, "step": 3, "max_position_embeddings": 64}"#;
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    let identity: Vec<_> = (0..32 * 32).flat_map(|at| f32::from(at % 33 == 0).to_le_bytes()).collect();
    let table =
        safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![32, 32], &identity).unwrap();
    let weights = safetensors::serialize([("table.weight", table)], None).unwrap();
    std::fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    folder
}

/// Runs the op's cases, the suite's model of two graphs, and the model above.
fn check_backend(backend: &str, mut options: LoadOptions) {
    options.backend = Some(backend.into());
    let device = Device::choose(&options).unwrap();
    let reference = Device::reference(&options).unwrap();
    for (filter, cases) in [("rotate/", 3), ("graphs/", 1)] {
        let mut tests = KernelTestOptions::default();
        tests.filter = filter.into();
        tests.quick = true;
        let mut passed = 0;
        device.test_kernels(&reference, &tests, |result| {
            assert_eq!(result.status(), TestStatus::Passed, "{result}");
            passed += 1;
        });
        assert_eq!(passed, cases, "{filter}");
    }

    let checkpoint = countdown_checkpoint();
    let mut engine = Loader::open_on(&device, checkpoint.path(), options).unwrap().engine().unwrap();
    let mut expected = vec![0.0; 32];
    expected[7] = 1.0;
    assert_eq!(logits(&mut engine, &[&[10]], 1), [expected]);
}

#[test]
fn an_outside_op_runs_on_the_cpu() {
    check_backend("cpu", options());
}

mod stand_in {
    use super::*;

    #[test]
    #[ignore = "needs x86-64 Linux and a C++ compiler"]
    fn an_outside_op_runs() {
        check_backend("rocm", crate::stand_in_options());
    }
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn an_outside_op_runs_on_vulkan() {
    check_backend("vulkan", options());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn an_outside_op_runs_on_cuda() {
    check_backend("cuda", LoadOptions::new(celer::Settings::from_env()));
}

#[test]
fn an_outside_model_with_an_outside_op_generates() {
    let checkpoint = countdown_checkpoint();
    std::fs::copy(tiny("llama").join("tokenizer.json"), checkpoint.path().join("tokenizer.json")).unwrap();
    let plan = Loader::open(checkpoint.path(), options()).unwrap().plan().unwrap().to_string();
    assert!(plan.contains("rotate") && plan.contains("graph probe"), "{plan}");

    let model = Model::load_with(checkpoint.path(), options()).unwrap();
    let mut request = model.prompter().tokens(vec![30]);
    request.max_tokens = 4;
    assert_eq!(ids(&mut model.generate(request).unwrap()), [27, 24, 21, 18]);
}
