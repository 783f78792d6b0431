//! An op, its kernel and a model that uses it, registered from outside the workspace's crates.

use celer::plugin::cpu::{self, Kernel};
use celer::plugin::{Architecture, Call, Config, Graph, Op, Value, Weights, inventory, ops};
use celer::{Loader, Model, Result};

use crate::{ids, logits, options, tiny};

/// `[x]`: each row, turned left by this many places.
const ROTATE: Op<usize> = Op { name: "rotate", shapes: |_, inputs| Ok(inputs.to_vec()) };

cpu::provide!(ROTATE, "plain", rotate);

fn rotate(_: &mut cpu::Loader, call: &Call) -> Result<Kernel> {
    let places = *call.node.expect(ROTATE)?;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            out.copy_from_slice(inputs[0].row(row));
            out.rotate_left(places);
        });
    }))
}

inventory::submit!(Architecture::new(&["countdown"], build));

/// With a table of ones on its diagonal, each token predicts the one that is `step` below it.
fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let vocab = config.get("vocab_size")?;
    let table = g.declare(w.at("table").matrix(vocab, vocab));
    let ids = g.token_ids();
    let x = g.op(ops::EMBED, [ids], ops::Embed { table, scale: 1.0 })?;
    let x = g.op(ROTATE, [x], config.get("step")?)?;
    g.op(ops::SELECT_ROWS, [x], ())
}

#[test]
fn an_outside_model_with_an_outside_op_loads_and_generates() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).unwrap();
    write(
        "config.json",
        br#"{"model_type": "countdown", "vocab_size": 32, "step": 3, "max_position_embeddings": 64}"#,
    );
    write("tokenizer.json", &std::fs::read(tiny("llama").join("tokenizer.json")).unwrap());
    let identity: Vec<_> = (0..32 * 32).flat_map(|at| f32::from(at % 33 == 0).to_le_bytes()).collect();
    let table =
        safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![32, 32], &identity).unwrap();
    write("model.safetensors", &safetensors::serialize([("table.weight", table)], None).unwrap());

    let loader = Loader::open(folder.path(), options()).unwrap();
    assert!(loader.plan().unwrap().to_string().contains("rotate"));
    assert_eq!(logits(&mut loader.engine().unwrap(), &[&[10]], 1)[0][7], 1.0);

    let model = Model::load_with(folder.path(), options()).unwrap();
    let mut request = model.prompter().tokens(vec![30]);
    request.max_tokens = 4;
    assert_eq!(ids(&mut model.generate(request).unwrap()), [27, 24, 21, 18]);
}
