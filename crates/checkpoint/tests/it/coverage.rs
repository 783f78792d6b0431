//! Every tensor is used, or is known by name to be safe to skip.

use celer_checkpoint::{Checkpoint, Quantization};
use serde_json::json;

use crate::sample::{Sample, Tensor, WEIGHTS};

fn with_tensors(case: &str, names: &[&str], value: f32) -> Sample {
    let sample = Sample::of(case);
    sample.edit_tensors(|all| {
        all.extend(names.iter().map(|&name| (name.into(), Tensor::new(&[2], &[0.0, value]))))
    });
    sample
}

#[test]
fn a_tensor_that_nothing_uses_stops_the_load() {
    for (case, name) in [
        ("mistral", "lm_head.bias"),
        ("mistral", "model.norm.bias"),
        ("mistral", "model.layers.1.self_attn.q_norm.weight"),
        ("mistral", "model.layers.0.self_attn.q_proj.weight_scale"),
        ("mistral", "model.layers.0.mlp.block_scale"),
        ("mistral", "model.layers.0.vision_gate.weight"),
        ("mistral", "model.layers.0.self_attn.inv_freq"),
        ("llama", "score.weight"),
        ("llama_gptq", "model.layers.0.self_attn.o_proj.bias"),
        ("llama_fp8", "model.layers.0.mlp.up_proj.weight_zero_point"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.99.w1.weight"),
        ("glm4_moe", "model.layers.1.eh_proj.weight"),
        ("gemma3", "language_model.model.embed_positions.weight"),
        ("gemma3", "mystery.weight"),
    ] {
        with_tensors(case, &[name], 0.5).is_refused(&format!("no use for the tensor `{name}`"));
    }
    with_tensors("llama", &["a", "b", "c", "d", "e", "f"], 0.5)
        .is_refused("(nor for `b`, `c`, `d` and 2 more)");
}

#[test]
fn a_file_of_any_name_counts_if_it_holds_a_models_tensor() {
    let sample = Sample::of("mistral");
    sample.write("weights.safetensors", sample.read(WEIGHTS)).remove(WEIGHTS).gives_the_reference();
    let extra = [("lm_head.bias".into(), Tensor::new(&[1], &[0.5]))];
    sample.save("extra.safetensors", &extra.into()).is_refused("`lm_head.bias` in extra.safetensors");
}

#[test]
fn quantize_refuses_such_a_tensor_too() {
    let sample = with_tensors("mistral", &["lm_head.bias"], 0.5);
    let out = sample.scratch.path().join("out");
    let to = Quantization::affine(4).unwrap();
    let error =
        Checkpoint::open(&sample.folder).unwrap().write_quantized(&out, to, |_, _| Ok(())).unwrap_err();
    assert!(format!("{error:#}").contains("`lm_head.bias`"), "{error:#}");
}

#[test]
fn tables_calibration_and_zeros_are_skipped() {
    let inert = [
        "model.rotary_emb.inv_freq",
        "model.rotary_emb_local.original_inv_freq",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.self_attn.kv_scale",
        "model.layers.0.self_attn.v_proj.v_scale",
        "model.layers.0.self_attn.k_proj.output_scale",
        "model.layers.0.mlp.up_proj.input_scale",
        "model.layers.0.mlp.up_proj.activation_scale",
    ];
    with_tensors("llama_fp8", &inert, 0.5).gives_the_reference();
    with_tensors("llama_fp8", &["lm_head.bias", "model.layers.0.mlp.up_proj.weight_zero_point"], 0.0)
        .gives_the_reference();
}

#[test]
fn towers_are_skipped_as_a_whole() {
    let towers = [
        "model.visual.blocks.0.attn.qkv.bias",
        "vision_tower.patch_embed.proj.weight",
        "model.multi_modal_projector.linear_1.weight",
        "audio_tower.layers.0.fc1.weight",
        "image_newline",
        "mtp.layers.0.mlp.up_proj.weight",
        "language_model.mtp.fc.weight",
    ];
    with_tensors("qwen3_5_text", &towers, 0.5).gives_the_reference();
}

#[test]
fn a_further_layer_is_skipped_only_if_it_predicts_further_tokens() {
    let [mtp, own, ordinary] =
        ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.gate.weight", "model.layers.3.mlp.gate.weight"];
    with_tensors("glm4_moe", &[mtp, own], 0.5).gives_the_reference();
    with_tensors("glm4_moe", &[mtp, own, ordinary], 0.5).is_refused(ordinary);
    with_tensors("glm4_moe", &[mtp], 0.5)
        .set(json!({"num_hidden_layers": 1, "num_nextn_predict_layers": 1}))
        .is_refused("`num_hidden_layers` is 1");
}

#[test]
fn a_tied_head_that_differs_a_little_in_one_value_is_used() {
    let sample = Sample::of("llama");
    let table = &sample.tensors(WEIGHTS)["model.embed_tokens.weight"];
    let mut values = table.values();
    values[77 * table.shape[1] + 5] *= 1.005;
    sample.edit_tensors(|all| drop(all.insert("lm_head.weight".into(), Tensor::new(&table.shape, &values))));
    let tied = sample.logits();
    assert_eq!(tied, sample.set(json!({"tie_word_embeddings": false})).logits());
    sample.set(json!({"tie_word_embeddings": true})).edit_tensors(|all| drop(all.remove("lm_head.weight")));
    assert_ne!(tied, sample.logits());
}
