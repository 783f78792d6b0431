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
    let mut values = weight.values();
    let b = b.values();
    let a = a.values();
    let cols = weight.shape[1];
    for (at, value) in values.iter_mut().enumerate() {
        *value += scale * (0..RANK).map(|r| b[at / cols * RANK + r] * a[r * cols + at % cols]).sum::<f32>();
    }
    *weight = Tensor::new(&weight.shape, &values);
}

/// Adapts every matrix of a case, and compares that with merging. `scale` gives each module's.
fn check(case: &str, config: &Value, scale: impl Fn(&str) -> f32) {
    let mut adapted = Sample::of(case);
    let merged = Sample::of(case);
    let is_mlx = config.get("lora_parameters").is_some();
    let mut weights = merged.tensors(WEIGHTS);
    let mut factors = Tensors::new();
    // PEFT adapts a tied table and its head apart.
    if !is_mlx && !weights.contains_key("lm_head.weight") {
        weights.insert("lm_head.weight".into(), weights["model.embed_tokens.weight"].clone());
        merged.set(json!({"tie_word_embeddings": false}));
    }
    for (seed, (name, weight)) in weights.iter_mut().enumerate() {
        let (Some(module), &[rows, cols]) = (name.strip_suffix(".weight"), &weight.shape[..]) else {
            continue;
        };
        let b = factor(rows, RANK, seed);
        let a = factor(RANK, cols, seed + 1);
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

/// Adapts the first layer's experts as PEFT's `target_parameters` does, and compares that with merging.
fn check_stacked(targets: &[&str], peft_version: &str) {
    const EXPERTS: usize = 6;
    let (mut adapted, merged) = (Sample::of("mixtral"), Sample::of("mixtral"));
    let mut weights = merged.tensors(WEIGHTS);
    let mut factors = Tensors::new();
    for (index, &target) in targets.iter().enumerate() {
        let (parts, scale) =
            if target == "down_proj" { (&["w2"][..], 0.5) } else { (&["w1", "w3"][..], 1.5) };
        let (mut inputs_side, mut outputs_side) = (Vec::new(), Vec::new());
        for expert in 0..EXPERTS {
            let name = |part: &str| format!("model.layers.0.block_sparse_moe.experts.{expert}.{part}.weight");
            let [rows, cols] = weights[&name(parts[0])].shape[..] else { unreachable!() };
            let a = factor(RANK, cols, expert);
            let mut b = Vec::new();
            for (seed, part) in (10 * expert..).zip(parts) {
                let own_b = factor(rows, RANK, seed);
                merge(weights.get_mut(&name(part)).unwrap(), &own_b, &a, scale);
                b.extend(own_b.values());
            }
            inputs_side.push(a);
            outputs_side.push(Tensor::new(&[parts.len() * rows, RANK], &b).transposed());
        }

        // Each expert's factor now has a row for each rank.
        let (a, b) =
            if peft_version == "0.18.1" { (outputs_side, inputs_side) } else { (inputs_side, outputs_side) };
        let stack = |each: &[Tensor], place: fn(usize) -> (usize, usize)| {
            let len = each[0].shape[1];
            let row = |(expert, rank): (usize, usize)| each[expert].values()[rank * len..][..len].to_vec();
            Tensor::new(&[EXPERTS * RANK, len], &Vec::from_iter((0..EXPERTS * RANK).map(place).flat_map(row)))
        };
        let nesting = "base_layer.".repeat(targets.len() - 1 - index);
        let name = |leaf: &str| format!("base_model.model.model.layers.0.mlp.experts.{nesting}{leaf}.weight");
        factors.insert(name("lora_A"), stack(&a, |row| (row / RANK, row % RANK)));
        factors.insert(name("lora_B"), stack(&b, |row| (row % EXPERTS, row / EXPERTS)).transposed());
    }
    let config = json!({
        "r": RANK, "lora_alpha": 2, "alpha_pattern": {r".*\.gate_up_proj": 6},
        "target_parameters": targets, "peft_version": peft_version,
    });
    fs::create_dir(adapted.path("adapter")).unwrap();
    adapted.write(CONFIG, config.to_string()).save(FACTORS, &factors);
    adapted.options.adapter = Some(adapted.path("adapter"));
    let logits = adapted.logits();
    assert_close(&logits, &merged.save(WEIGHTS, &weights).logits());
    assert!(errors(&logits, &adapted.expected())[0] > 0.001, "the adapter does nothing");
}

#[test]
fn peft_adapts_the_tensors_that_hold_all_of_a_layers_experts() {
    for peft_version in ["0.18.1", "0.22.0"] {
        for targets in [&["gate_up_proj", "down_proj"][..], &["gate_up_proj"], &["down_proj"]] {
            check_stacked(targets, peft_version);
        }
    }
}

#[test]
fn peft_scales_may_differ_by_module_and_use_the_root_of_the_rank() {
    let config = json!({"r": RANK, "lora_alpha": 2, "use_rslora": true, "alpha_pattern": {"1.mlp.up_proj": 16, "proj": 9}});
    check("qwen2", &config, |module| if module.ends_with("1.mlp.up_proj") { 8.0 } else { 1.0 });
}

#[test]
fn the_first_pattern_that_matches_a_whole_tail_of_the_name_gives_the_scale() {
    let patterns = json!({
        "^layers.*": 400,
        "up": 400,
        r"layers\.[01]\.self_attn\.(q|v)_proj": 8,
        "q.proj": 12,
        r"^model\.(?!.*attn).*\.1\..*": 16,
        r".*\.up_proj": 20,
    });
    let config = json!({"r": 99, "rank_pattern": {".*": RANK}, "lora_alpha": 4, "alpha_pattern": patterns});
    check("llama", &config, |module| match module.split('.').collect::<Vec<_>>()[..] {
        [.., "0" | "1", _, "q_proj" | "v_proj"] => 2.0,
        [.., "q_proj"] => 3.0,
        [.., "1", "mlp", _] => 4.0,
        [.., "up_proj"] => 5.0,
        _ => 1.0,
    });
}

#[test]
fn patterns_see_a_module_under_its_wrappers_prefix() {
    let sample = Sample::of("llama_lora");
    let alpha = sample.json(CONFIG)["lora_alpha"].clone();
    let wrapped =
        |(name, tensor): (String, Tensor)| (name.replace(".layers.", ".language_model.layers."), tensor);
    sample.save(FACTORS, &sample.tensors(FACTORS).into_iter().map(wrapped).collect());
    sample.edit(CONFIG, |config| {
        config["lora_alpha"] = 1000.into();
        config["alpha_pattern"] = json!({r"^model\.language_model\..*": alpha});
    });
    sample.gives_the_reference();
}

#[test]
fn patterns_that_cannot_be_right_are_refused() {
    let with = |key: &str, patterns: Value, words: &str| {
        Sample::of("llama_lora").edit(CONFIG, |config| config[key] = patterns).is_refused(words)
    };
    with("alpha_pattern", json!({"*proj[": 2}), "`*proj[` of `alpha_pattern` is no regular expression");
    with("rank_pattern", json!({"(q|k)_proj": 99}), "`rank_pattern.(q|k)_proj` is 99");
}

#[test]
fn a_saved_table_takes_the_place_of_the_bases() {
    const TABLE: &str = "model.embed_tokens.weight";
    let sample = Sample::of("llama_lora");
    let merged = Sample::of("llama_lora");
    let table = sample.tensors(WEIGHTS).remove(TABLE).unwrap();
    let changed = factor(table.shape[0], table.shape[1], 7);
    let clean = sample.tensors(FACTORS);
    let save = |copies: &[(&str, &Tensor)]| {
        let mut factors = clean.clone();
        for &(module, copy) in copies {
            factors.insert(format!("base_model.model.{module}.base_layer.weight"), copy.clone());
        }
        sample.save(FACTORS, &factors)
    };
    save(&[("model.embed_tokens", &table), ("lm_head", &table)]).gives_the_reference();
    merged.edit_tensors(|all| drop(all.insert(TABLE.into(), changed.clone())));
    for module in ["model.embed_tokens", "lm_head"] {
        assert_close(&save(&[(module, &changed)]).logits(), &merged.logits());
    }
    save(&[("model.embed_tokens", &table), ("lm_head", &changed)]).is_refused("this model ties the two");
    save(&[("model.embed_tokens", &factor(321, 128, 0))]).is_refused("has the shape [321, 128]");
}

#[test]
fn an_adapters_other_tensors_are_refused_unless_they_are_a_towers() {
    let sample = Sample::of("llama_lora");
    let with = |name: &str| {
        let mut factors = Sample::of("llama_lora").tensors(FACTORS);
        factors.insert(format!("base_model.model.{name}"), factor(1, 128, 0));
        sample.save(FACTORS, &factors)
    };
    for name in [
        "lm_head.weight",
        "model.embed_tokens.token_adapter.trainable_tokens_delta",
        "model.layers.0.self_attn.q_proj.lora_B.bias",
        "model.layers.0.self_attn.q_proj.base_layer.bias",
        "model.layers.0.self_attn.q_proj.lora_magnitude_vector",
        "model.layers.0.vision_gate.lora_A.weight",
    ] {
        with(name).is_refused(&format!("`{name}` is no LoRA factor"));
    }
    with("model.vision_tower.layers.0.q_proj.lora_A.weight").gives_the_reference();
}

#[test]
fn peft_adapts_a_tied_head_with_its_table_if_asked() {
    let sample = Sample::of("llama_lora");
    let rank = sample.json(CONFIG)["r"].as_u64().unwrap() as usize;
    let a = factor(rank, 320, 1);
    let b = factor(128, rank, 2);
    let mut factors = sample.tensors(FACTORS);
    factors.insert("model.embed_tokens.lora_embedding_A".into(), a.clone());
    factors.insert("model.embed_tokens.lora_embedding_B".into(), b.clone());
    let tied = sample
        .save(FACTORS, &factors)
        .edit(CONFIG, |config| config["ensure_weight_tying"] = true.into())
        .logits();
    factors.insert("lm_head.lora_A.weight".into(), b.transposed());
    factors.insert("lm_head.lora_B.weight".into(), a.transposed());
    sample.save(FACTORS, &factors).edit(CONFIG, |config| config["ensure_weight_tying"] = false.into());
    assert_close(&tied, &sample.logits());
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
        ("trainable_token_indices", json!([5])),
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
