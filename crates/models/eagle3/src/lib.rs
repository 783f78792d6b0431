//! EAGLE-3: a draft head of one Llama layer, which reads the residual stream at three depths of any model. It usually
//! scores only the most frequent tokens. Both the authors' layout and that of vLLM's `speculators` are read.
//!
//! References:
//!
//! - [EAGLE-3: Scaling up Inference Acceleration of Large Language Models via Training-Time Test](https://arxiv.org/abs/2503.01840)
//! - [`llama_eagle3.py`](https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/models/llama_eagle3.py)

mod taps;

use anyhow::ensure;
use celer_core::ops::{self, Embed, ExpandLogits, Matmul};
use celer_core::{
    Config, DraftInput, DraftOutput, Graph, HeadArchitecture, Kind, Role, Target, Value, Weights, inventory,
};
use celer_layers::{Attention, Block, Mlp, Norm, Result, linear};

inventory::submit!(HeadArchitecture {
    name: "EAGLE-3 head",
    recognizes,
    section: "transformer_layer_config",
    defaults: r#"{"max_position_embeddings": 2048, "num_hidden_layers": 1, "rms_norm_eps": 1e-6, "rope_theta": 1e4}"#,
    aliases: &[],
    build,
});

/// The authors' configs call the head a Llama, and only `draft_vocab_size` tells it from one.
fn recognizes(config: &Config) -> bool {
    match config.get::<String>("speculators_model_type") {
        Ok(kind) => kind == "eagle3",
        Err(_) => {
            let classes: Vec<String> = config.get("architectures").unwrap_or_default();
            config.states("draft_vocab_size") || classes.iter().any(|class| class.contains("Eagle3"))
        }
    }
}

fn build(g: &mut Graph, config: &Config, w: Weights, target: &Target) -> Result<()> {
    g.rename_tensors(&[("midlayer", "layers.0")]);
    // The inverse of `d2t`, and the copies of the model's weights that training needs.
    for unused in ["t2d", "verifier_lm_head", "verifier_norm"] {
        g.ignore(w.at(unused));
    }
    let head = Eagle3::new(g, config, w, target)?;
    g.add_draft_head(&taps::model_states(config, target)?, |g, input| head.describe(g, input))
}

struct Eagle3 {
    w: Weights,
    hidden: usize,
    vocab: usize,
    draft_vocab: usize,
    embedding: Embed,
    norm: Norm,
    attention: Attention,
    mlp: Mlp,
    norm_before_fc: bool,
    norm_before_residual: bool,
}

impl Eagle3 {
    fn new(g: &mut Graph, config: &Config, w: Weights, target: &Target) -> Result<Self> {
        config.only("num_hidden_layers", 1)?;
        let (hidden, vocab) = (config.width("hidden_size")?, config.width("vocab_size")?);
        let expected = format_args!("the model's, {}; use a head that was made for this model", target.vocab);
        ensure!(vocab == target.vocab, config.invalid("vocab_size", expected));

        let mut table = target.embedding.table;
        if (target.head_has)(&w.at("embed_tokens")) {
            table = g.declare(w.at("embed_tokens").matrix(vocab, hidden));
        }
        ensure!(
            table.cols == hidden,
            config.invalid("hidden_size", format_args!("the model's, {}", table.cols))
        );
        let draft_vocab = config.maybe("draft_vocab_size", Config::width)?.unwrap_or(vocab);
        ensure!(draft_vocab <= vocab, config.invalid("draft_vocab_size", "no more than `vocab_size`"));
        Ok(Self {
            w,
            hidden,
            vocab,
            draft_vocab,
            embedding: Embed { table, scale: 1.0 },
            norm: Norm::new(config)?,
            attention: Attention::new(config)?,
            mlp: Mlp::new(config)?,
            norm_before_fc: config.flag("norm_before_fc")?,
            norm_before_residual: config.flag("norm_before_residual")?,
        })
    }

    fn describe(&self, g: &mut Graph, input: DraftInput) -> Result<DraftOutput> {
        let state = match input {
            DraftInput::Model(states) => self.fuse(g, states)?,
            DraftInput::Own(state) => state,
        };
        let x = self.layer(g, state)?;
        let state = g.op(ops::SELECT_ROWS, [x], ())?;
        Ok(DraftOutput { state, logits: self.logits(g, state)? })
    }

    /// Makes one state out of the model's several.
    fn fuse(&self, g: &mut Graph, states: &[Value]) -> Result<Value> {
        let mut x = states[1..].iter().try_fold(states[0], |x, &state| g.op(ops::CONCAT, [x, state], 1))?;
        if self.norm_before_fc {
            x = self.norm.apply(g, x, self.w.at("input_norm"))?;
        }
        linear(g, x, self.w.at("fc"), self.hidden, false)
    }

    /// A Llama layer whose attention reads the token's embedding beside the state.
    fn layer(&self, g: &mut Graph, state: Value) -> Result<Value> {
        let layer = self.w.at("layers.0");
        let ids = g.token_ids();
        let embedding = g.op(ops::EMBED, [ids], self.embedding)?;
        let embedding = self.norm.apply(g, embedding, layer.at("input_layernorm"))?;
        let normed_state = self.norm.apply(g, state, layer.at("hidden_norm"))?;
        let h = g.op(ops::CONCAT, [embedding, normed_state], 1)?;

        let w = layer.at(self.attention.name);
        let [q, k, v] = self.attention.project(g, h, &w)?;
        let cache = self.attention.remember(g, k, v)?;
        let heads = self.attention.attend(g, q, cache, &w)?;
        let h = self.attention.output(g, state, heads, &w)?;
        let residual = if self.norm_before_residual { normed_state } else { state };
        let x = g.op(ops::ADD, [residual, h], 1.0)?;

        let h = self.norm.apply(g, x, layer.at("post_attention_layernorm"))?;
        let h = self.mlp.apply(g, h, &layer)?;
        g.op(ops::ADD, [x, h], 1.0)
    }

    fn logits(&self, g: &mut Graph, state: Value) -> Result<Value> {
        let Self { vocab, draft_vocab, .. } = *self;
        let x = self.norm.apply(g, state, self.w.at("norm"))?;
        let weight = g.declare(self.w.at("lm_head").matrix(draft_vocab, self.hidden));
        let logits = g.op(ops::MATMUL, [x], Matmul { kind: Kind::Exact, ..Matmul::new(weight) })?;
        if draft_vocab == vocab {
            g.ignore(self.w.at("d2t"));
            return Ok(logits);
        }
        let offsets = self.w.at("d2t").vector(draft_vocab);
        let offsets = g.declare(offsets.with_role(Role::Ids { count: vocab - draft_vocab }));
        g.op(ops::EXPAND_LOGITS, [logits], ExpandLogits { offsets, vocab })
    }
}
