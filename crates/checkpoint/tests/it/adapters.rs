//! LoRA adapters, each held against a base into which the test has merged it.

use std::fs;

use serde_json::{Value, json};

use crate::sample::{Sample, Tensor, Tensors, WEIGHTS, assert_close, errors};

const CONFIG: &str = "adapter/adapter_config.json";
const FACTORS: &str = "adapter/adapter_model.safetensors";
const RANK: usize = 4;

fn factor(rows: usize, cols: usize, seed: usize) -> Tensor {
    let values: Vec<_> = (0..rows * cols).map(|at| ((at * at + 977 * seed) as f32).sin() / 12.0).collect();
    Tensor::new(&[rows, cols], &values)
}

/// Adds `scale * b · a` to a matrix.
fn merge(weight: &mut Tensor, b: &Tensor, a: &Tensor, scale: f32) {
    let (mut values, b, a, cols) = (weight.values(), b.values(), a.values(), weight.shape[1]);
    for (at, value) in values.iter_mut().enumerate() {
        *value += scale * (0..RANK).map(|r| b[at / cols * RANK + r] * a[r * cols + at % cols]).sum::<f32>();
    }
    *weight = Tensor::new(&weight.shape, &values);
}

/// Adapts every matrix of a case, and compares that with merging. `scale` gives each module's.
fn check(case: &str, config: &Value, scale: impl Fn(&str) -> f32) {
    let (mut adapted, merged) = (Sample::of(case), Sample::of(case));
    let is_mlx = config.get("lora_parameters").is_some();
    let (mut weights, mut factors) = (merged.tensors(WEIGHTS), Tensors::new());
    // PEFT adapts a tied table and its head apart.
    if !is_mlx && !weights.contains_key("lm_head.weight") {
        weights.insert("lm_head.weight".into(), weights["model.embed_tokens.weight"].clone());
        merged.set(json!({"tie_word_embeddings": false}));
    }
    for (seed, (name, weight)) in weights.iter_mut().enumerate() {
        let (Some(module), &[rows, cols]) = (name.strip_suffix(".weight"), &weight.shape[..]) else {
            continue;
        };
        let (b, a) = (factor(rows, RANK, seed), factor(RANK, cols, seed + 1));
        merge(weight, &b, &a, scale(module));
        let stored = match (is_mlx, module.ends_with("embed_tokens")) {
            (true, true) => [("lora_a", b), ("lora_b", a)],
            (true, false) => [("lora_a", a.transposed()), ("lora_b", b.transposed())],
            (false, true) => [("lora_embedding_A", b.transposed()), ("lora_embedding_B", a.transposed())],
            (false, false) => [("lora_A.weight", a), ("lora_B.weight", b)],
        };
        let prefix = if is_mlx { "" } else { "base_model.model." };
        factors.extend(stored.map(|(leaf, tensor)| (format!("{prefix}{module}.{leaf}"), tensor)));
    }
    fs::create_dir(adapted.path("adapter")).unwrap();
    adapted
        .write(CONFIG, config.to_string())
        .save(if is_mlx { "adapter/adapters.safetensors" } else { FACTORS }, &factors);
    adapted.options.adapter = Some(adapted.path("adapter"));
    let logits = adapted.logits();
    assert_close(&logits, &merged.save(WEIGHTS, &weights).logits());
    assert!(errors(&logits, &adapted.expected())[0] > 0.01, "the adapter does nothing to {case}");
}

#[test]
fn peft_adapts_every_kind_of_projection() {
    for case in ["llama", "gemma2", "phi3", "mixtral", "qwen3_5_moe_text", "deepseek_v3"] {
        check(case, &json!({"peft_type": "LORA", "r": RANK, "lora_alpha": 6}), |_| 1.5);
    }
}

#[test]
fn peft_scales_may_differ_by_module_and_use_the_root_of_the_rank() {
    let config = json!({"r": RANK, "lora_alpha": 2, "use_rslora": true, "alpha_pattern": {"1.mlp.up_proj": 16, "proj": 9}});
    check("qwen2", &config, |module| if module.ends_with("1.mlp.up_proj") { 8.0 } else { 1.0 });
}

#[test]
fn mlx_lm_adapts_a_tied_head_with_its_table() {
    for case in ["llama", "phi3"] {
        check(
            case,
            &json!({"fine_tune_type": "lora", "lora_parameters": {"rank": RANK, "scale": 2.0}}),
            |_| 2.0,
        );
    }
}

#[test]
fn variants_of_lora_are_refused_by_name() {
    for (key, value) in [
        ("use_dora", json!(true)),
        ("peft_type", json!("IA3")),
        ("init_lora_weights", json!("pissa")),
        ("alpha_pattern", json!({".*proj": 2})),
        ("r", json!(16)),
    ] {
        Sample::of("llama_lora")
            .edit(CONFIG, |config| config[key] = value)
            .is_refused(&format!("`{key}` is"));
    }
}

#[test]
fn an_adapter_that_does_not_fit_is_refused() {
    let sample = Sample::of("llama_lora");
    let mut other = Sample::of("qwen3");
    other.options.adapter = sample.options.adapter.clone();
    other.is_refused("layers.0.self_attn.q_proj.lora_A.weight");

    let mut factors = sample.tensors(FACTORS);
    factors.insert("base_model.model.model.norm.weight".into(), factor(1, 128, 0));
    sample.save(FACTORS, &factors).is_refused("`model.norm.weight` is no LoRA factor");
    factors.retain(|name, _| !name.ends_with("1.mlp.down_proj.lora_B.weight"));
    sample.save(FACTORS, &factors).is_refused("no tensor `model.layers.1.mlp.down_proj.lora_B.weight`");
    sample.remove(FACTORS).is_refused("adapter_model.safetensors");
    sample.write("adapter/adapter_model.bin", "").is_refused("pickle");
}
