//! OLMo 3. Its blocks read the residual stream as it is, and their results are normalised instead. The queries and the
//! keys each have one norm across all their heads.
//!
//! References:
//!
//! - [2 OLMo 2 Furious](https://arxiv.org/abs/2501.00656), which explains where the norms are
//! - [`modeling_olmo3.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/olmo3/modeling_olmo3.py)

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory, ops};
use celer_layers::{Attention, Block, Decoder, Mlp, QkvNorms, Result, Rotary, windows};

inventory::submit! {
    Architecture::new(&["olmo3"], build).with_turn_enders(&["<|im_end|>", "<|endoftext|>"]).with_defaults(
        r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096}"#,
    )
}

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let mut attention = Attention {
        qk_norm: Some(decoder.norm.clone()),
        norms: QkvNorms::ACROSS_HEADS,
        ..Attention::new(config)?
    };
    // RoPE is scaled only in the layers that see the whole sequence.
    attention.local_rotary = Some(Rotary::local(config, attention.head_dim, "rope_theta")?);
    let mlp = Mlp::new(config)?;

    let mut x = decoder.embed(g)?;
    for (layer, window) in decoder.layers().zip(windows(config, |index| (index + 1) % 4 > 0)?) {
        let add = |g: &mut Graph, x, block: &dyn Block, norm| {
            let h = block.apply(g, x, &layer)?;
            let h = decoder.norm.apply(g, h, layer.at(norm))?;
            g.op(ops::ADD, [x, h], 1.0)
        };
        x = add(g, x, &attention.with_window(window), "post_attention_layernorm")?;
        x = decoder.select_if_last(g, x, &layer)?;
        x = add(g, x, &mlp, "post_feedforward_layernorm")?;
    }
    decoder.head(g, x)
}
