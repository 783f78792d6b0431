//! IQuest Loop Coder, which runs Llama's layers twice. On the second pass, each head blends attention over
//! the first pass's keys with attention over a short sliding window of the second pass's own keys.
//!
//! References:
//!
//! - [IQuest-Coder-V1 Technical Report](https://arxiv.org/abs/2603.16733)
//! - [`modeling_iquestloopcoder.py`](https://huggingface.co/IQuestLab/IQuest-Coder-V1-40B-Loop-Instruct/blob/main/modeling_iquestloopcoder.py),
//!   which comes with the checkpoint

use celer_core::ops::{self, Activation, Matmul, Stack};
use celer_core::{Architecture, Config, Graph, PagedId, Role, Value, Weights, inventory};
use celer_layers::{Attention, Block, Decoder, Mlp, Result, linear};

inventory::submit! {
    Architecture::new(&["iquestloopcoder"], build).with_defaults(
        r#"{"eos_token_id": [2, 75864, 75869], "loop_window_size": 64, "max_position_embeddings": 131072,
            "rope_theta": 500000.0}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    config.only("loop_num", 2)?;
    let gates = w.at("model.gate_projections");
    let decoder = Decoder::new(config, w)?;
    let global = Attention::new(config)?;
    let local = global.with_window(Some(config.length("loop_window_size")?));
    let mlp = Mlp::new(config)?;

    let mut x = decoder.embed(g)?;
    for layer in decoder.layers() {
        x = decoder.early_pass().layer(g, x, &layer, &global, &mlp)?;
    }
    // The first pass declared one KV cache for each layer, in order.
    let caches = g.states.paged.clone();
    for ((layer, gate), first_pass) in decoder.layers().zip(gates.each()).zip(caches) {
        x = decoder.layer(g, x, &layer, &SecondPass { local: &local, first_pass, gate }, &mlp)?;
    }
    decoder.head(g, x)
}

struct SecondPass<'a> {
    local: &'a Attention,
    first_pass: PagedId,
    gate: Weights,
}

impl Block for SecondPass<'_> {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let (w, attention) = (layer.at("self_attn"), self.local);
        let [q, k, v] = attention.project(g, x, &w)?;
        let window = attention.remember(g, k, v)?;
        let local = attention.attend(g, q, window, &w)?;
        let global = attention.attend(g, q, self.first_pass, &w)?;

        let weight = g.declare(self.gate.matrix(attention.heads, attention.head_dim).with_role(Role::Small));
        let bias = Some(g.declare(self.gate.at("bias").vector(attention.heads)));
        let stack = Stack::PerHead(attention.heads);
        let gate = g.op(ops::MATMUL, [q], Matmul { bias, stack, ..Matmul::new(weight) })?;

        // local + sigmoid(gate) * (global - local)
        let difference = g.op(ops::ADD, [global, local], -1.0)?;
        let share = g.op(ops::GATED, [gate, difference], Activation::Sigmoid)?;
        let blend = g.op(ops::ADD, [local, share], 1.0)?;
        linear(g, blend, w.at("o_proj"), g.shape(x).width, attention.out_bias)
    }
}
