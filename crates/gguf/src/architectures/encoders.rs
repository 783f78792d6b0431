//! BERT and the encoders that followed it.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Architecture;
use crate::model::Model;
use crate::pooling::Pooling;
use crate::rope;

pub(super) const ALL: &[Architecture] = &[
    Architecture {
        in_layer: |_, layer, name| format!("encoder.layer.{layer}.{name}"),
        ..Architecture::new(&["bert"], bert).renaming(&[
            ("token_embd", "embeddings.word_embeddings"),
            ("token_types", "embeddings.token_type_embeddings"),
            ("position_embd", "embeddings.position_embeddings"),
            ("token_embd_norm", "embeddings.LayerNorm"),
            ("attn_q", "attention.self.query"),
            ("attn_k", "attention.self.key"),
            ("attn_v", "attention.self.value"),
            ("attn_output", "attention.output.dense"),
            ("attn_output_norm", "attention.output.LayerNorm"),
            ("ffn_up", "intermediate.dense"),
            ("ffn_down", "output.dense"),
            ("layer_output_norm", "output.LayerNorm"),
            ("cls.output", "classifier"),
            ("cls", "pooler.dense"),
        ])
    },
    Architecture {
        in_layer: |_, layer, name| format!("encoder.layers.{layer}.{name}"),
        ..Architecture::new(&["nomic-bert"], nomic_bert).renaming(&[
            ("token_embd", "embeddings.word_embeddings"),
            ("token_types", "embeddings.token_type_embeddings"),
            ("token_embd_norm", "emb_ln"),
            ("attn_qkv", "attn.Wqkv"),
            ("attn_output", "attn.out_proj"),
            ("attn_output_norm", "norm1"),
            ("ffn_up", "mlp.fc11"),
            ("ffn_gate", "mlp.fc12"),
            ("ffn_down", "mlp.fc2"),
            ("layer_output_norm", "norm2"),
        ])
    },
    Architecture::new(&["modern-bert"], modernbert).renaming(&[
        ("token_embd", "model.embeddings.tok_embeddings"),
        ("token_embd_norm", "model.embeddings.norm"),
        ("output_norm", "model.final_norm"),
        ("attn_norm", "attn_norm"),
        ("attn_qkv", "attn.Wqkv"),
        ("attn_output", "attn.Wo"),
        ("ffn_norm", "mlp_norm"),
        ("ffn_up", "mlp.Wi"),
        ("ffn_down", "mlp.Wo"),
        ("cls.output", "classifier"),
        ("cls.norm", "head.norm"),
        ("cls", "head.dense"),
    ]),
];

fn with_token_types(model: &mut Model, model_type: &str) -> Result<()> {
    let types = model.tensors.required("token_types.weight")?.len() / model.hidden;
    model.set(
        json!({"layer_norm_eps": model.norm_eps()?, "model_type": model_type, "type_vocab_size": types}),
    );
    model.copy(&[("hidden_act", "hidden_activation")])
}

/// RoBERTa is converted to this too. The rows before its first position are cut off, which leaves it just like BERT.
fn bert(model: &mut Model) -> Result<()> {
    ensure!(
        model.tensors.has("cls.weight") || !model.tensors.has("cls.output.weight"),
        "llama.cpp's converter drops a BERT reranker's pooler, without which its scores are wrong; use the model's \
         safetensors release"
    );
    model.split_qkv(1)?;
    model.config["max_position_embeddings"] = model.tensors.required("position_embd.weight")?.height().into();
    with_token_types(model, "bert")
}

fn nomic_bert(model: &mut Model) -> Result<()> {
    model.attention()?;
    with_token_types(model, "nomic_bert")
}

fn modernbert(model: &mut Model) -> Result<()> {
    model.attention()?;
    model.local_rope(rope::USUAL_THETA)?;
    model.windows(3, |_| 0)?;
    // Files from before there was a key for it are of a reranker that takes the mean.
    let pooling = Pooling::read(model.keys, "classifier.pooling_type")?.unwrap_or(Pooling::Mean);
    model.set(json!({
        "classifier_bias": model.tensors.has("cls.bias"),
        "classifier_pooling": pooling.mode(),
        "local_attention": model.config["sliding_window"],
        "mlp_bias": model.tensors.has("ffn_down.bias"),
        "model_type": "modernbert",
        "norm_bias": model.tensors.has("output_norm.bias"),
        "norm_eps": model.norm_eps()?,
    }));
    model.copy(&[
        ("classifier_activation", "classifier.activation"),
        ("hidden_activation", "hidden_activation"),
    ])
}
