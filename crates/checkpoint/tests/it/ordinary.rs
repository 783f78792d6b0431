//! Checkpoints that differ from a clean one only in how they were saved.

use std::fs;

use celer_checkpoint::Checkpoint;
use serde_json::{Value, json};

use crate::sample::{INDEX, SHARDS, Sample, Tensor, Tensors, WEIGHTS, assert_close};

fn rename(tensors: &mut Tensors, change: impl Fn(&str) -> String) {
    *tensors = tensors.iter().map(|(name, tensor)| (change(name), tensor.clone())).collect();
}

#[test]
fn json_as_python_and_editors_write_it() {
    let sample = Sample::of("llama3");
    for file in ["config.json", "generation_config.json", INDEX] {
        let text = String::from_utf8(sample.read(file)).unwrap().replace('\n', "\r\n");
        let text = text.replacen('{', r#"{"limit": [-Infinity, Infinity], "loss": NaN,"#, 1);
        sample.write(file, format!("\u{feff}{text}"));
    }
    sample.gives_the_reference();
    let text = String::from_utf8(sample.read("config.json")).unwrap();
    sample
        .write("config.json", Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)))
        .gives_the_reference();
}

#[test]
fn numbers_of_either_kind_and_nulls() {
    let keys = json!({"hidden_size": 128.0, "rope_parameters": {"rope_theta": 500}, "rope_scaling": null,
        "head_dim": null, "hidden_act": null, "attention_bias": null, "sliding_window": null, "dtype": null,
        "quantization_config": null, "text_config": null, "eos_token_id": [2, null], "pad_token_id": [0]});
    Sample::of("llama").set(keys).gives_the_reference();
}

#[test]
fn every_spelling_of_rope() {
    let scaling = |kind: &str| {
        json!({kind: "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 32})
    };
    for kind in ["type", "rope_type"] {
        let keys = json!({"rope_theta": 500, "rope_scaling": scaling(kind), "rope_parameters": null});
        Sample::of("llama3").set(keys).gives_the_reference();
    }
    let plain = json!({"rope_type": "default", "rope_theta": 500});
    Sample::of("llama3")
        .set(json!({"rope_scaling": scaling("type"), "rope_parameters": plain}))
        .gives_the_reference();
    Sample::of("llama").set(json!({"rope_parameters": {"full_attention": plain}})).gives_the_reference();
    for name in ["su", "yarn"] {
        Sample::of("phi3")
            .edit("config.json", |c| c["rope_parameters"]["rope_type"] = name.into())
            .gives_the_reference();
    }
}

#[test]
fn rope_keyed_by_the_kind_of_layer_holds_under_either_key_and_in_any_family() {
    let sample = Sample::of("gemma3_text");
    sample.set(json!({"rope_scaling": sample.json("config.json")["rope_parameters"]}));
    sample.unset("rope_parameters").gives_the_reference();
    let keyed = json!({"full_attention": {"rope_theta": 9}, "sliding_attention": {"rope_theta": 500}});
    Sample::of("mistral").set(json!({"rope_parameters": keyed})).gives_the_reference();
}

#[test]
fn latent_attention_reads_its_expansion_in_a_quantized_format() {
    const NAME: &str = "model.layers.1.self_attn.kv_b_proj.weight";
    let bytes: Vec<_> =
        (0..224 * 32u32).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 24) as u8 & 0xbf).collect();
    let values: Vec<_> = bytes.iter().map(|&code| celer_core::e4m3_to_f32(code) * 0.3).collect();
    let sample = Sample::of("deepseek_v3");
    let dense =
        sample.edit_tensors(|all| drop(all.insert(NAME.into(), Tensor::new(&[224, 32], &values)))).logits();
    sample.edit_tensors(|all| {
        all.insert(NAME.into(), Tensor { dtype: safetensors::Dtype::F8_E4M3, shape: vec![224, 32], bytes });
        all.insert(format!("{NAME}_scale_inv"), Tensor::new(&[2, 1], &[0.3; 2]));
    });
    assert_close(&sample.logits(), &dense);
}

#[test]
fn the_first_gemma_says_gelu_for_its_approximation() {
    Sample::of("gemma").set(json!({"hidden_act": "gelu", "hidden_activation": null})).gives_the_reference();
}

#[test]
fn a_sparse_text_config_takes_its_familys_defaults() {
    let sample = Sample::of("gemma3");
    let sparse = json!({"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34});
    let summary =
        Checkpoint::open(&sample.set(json!({"text_config": sparse})).folder).unwrap().summary(None).unwrap();
    assert_eq!(summary.parameters, 3_880_263_168);
    assert_eq!((summary.kv_bytes_per_token, summary.context), (34 * 4 * 512 * 2, 131_072));
}

#[test]
fn wrappers_prefix_their_tensors_in_two_ways() {
    let newer = |name: &str| name.replace("language_model.model.", "model.language_model.");
    Sample::of("gemma3").edit_tensors(|tensors| rename(tensors, newer)).gives_the_reference();

    let sample = Sample::of("mistral");
    let config = json!({"model_type": "mistral3", "text_config": sample.json("config.json")});
    sample.edit_tensors(|tensors| rename(tensors, |name| format!("language_model.{name}")));
    sample.write("config.json", config.to_string()).gives_the_reference();
}

#[test]
fn experts_may_be_fused_into_two_tensors() {
    let fuse = |tensors: &mut Tensors| {
        for layer in 0..2 {
            let experts = format!("model.layers.{layer}.mlp.experts");
            for (fused, parts, shape) in
                [("gate_up", &["gate", "up"][..], [6, 32, 128]), ("down", &["down"], [6, 128, 16])]
            {
                let names = (0..6)
                    .flat_map(|index| parts.iter().map(move |part| format!("{index}.{part}_proj.weight")));
                let values: Vec<_> = names
                    .flat_map(|name| tensors.remove(&format!("{experts}.{name}")).unwrap().values())
                    .collect();
                tensors.insert(format!("{experts}.{fused}_proj"), Tensor::new(&shape, &values));
            }
        }
    };
    Sample::of("qwen3_5_moe_text").edit_tensors(fuse).gives_the_reference();
}

#[test]
fn a_tied_head_may_be_stored_under_either_name_or_both() {
    const TABLE: &str = "model.embed_tokens.weight";
    let sample = Sample::of("llama");
    sample.unset("tie_word_embeddings").gives_the_reference();
    sample.set(json!({"tie_word_embeddings": true}));
    sample
        .edit_tensors(|all| drop(all.insert("lm_head.weight".into(), all[TABLE].clone())))
        .gives_the_reference();
    sample.edit_tensors(|all| drop(all.remove(TABLE))).gives_the_reference();
}

#[test]
fn a_head_that_differs_from_the_table_is_used_whatever_the_config_says() {
    Sample::of("mistral").set(json!({"tie_word_embeddings": true})).gives_the_reference();
    Sample::of("mlx_llama_mixed_3_6").set(json!({"tie_word_embeddings": true})).gives_the_reference();
}

#[test]
fn shapes_decide_a_quantized_tensors_width() {
    let claim = json!({"bits": 8, "group_size": 32});
    Sample::of("mlx_llama_mixed_3_6").set(json!({"quantization": claim})).gives_the_reference();
    Sample::of("mlx_gpt_oss_mxfp4").unset("quantization").unset("quantization_config").gives_the_reference();
}

#[test]
fn overrides_follow_the_renaming_of_tensors() {
    let bytes = |key: &str| {
        let sample = Sample::of("gemma3");
        sample
            .set(json!({"quantization": {"bits": 4, "group_size": 64, key: {"bits": 6, "group_size": 64}}}));
        Checkpoint::open(&sample.folder).unwrap().summary(None).unwrap().weight_bytes
    };
    for prefix in ["model.language_model", "language_model.model"] {
        assert_eq!(bytes(&format!("{prefix}.layers.0.mlp.up_proj")) - bytes("other"), 64 * 128 * 2 / 8);
    }
}

#[test]
fn the_second_gptq_format_stores_zero_points_as_they_are() {
    let sample = Sample::of("llama_gptq");
    sample
        .edit("config.json", |config| config["quantization_config"]["checkpoint_format"] = "gptq_v2".into());
    let zeros = |all: &mut Tensors| {
        for (name, tensor) in all {
            if name.ends_with("qzeros") {
                tensor.bytes.fill(0x88);
            }
        }
    };
    sample.edit_tensors(zeros).gives_the_reference();
}

#[test]
fn auto_round_packs_as_gptq_or_awq_does() {
    for (case, packing, symmetric) in [
        ("llama_gptq", json!("auto_round:auto_gptq"), true),
        ("llama_gptq", json!(null), true),
        ("llama_awq", json!("auto_round:auto_awq"), false),
    ] {
        let section = json!({"quant_method": "auto-round", "packing_format": packing, "data_type": "int",
            "bits": 4, "group_size": 64, "sym": symmetric});
        Sample::of(case).set(json!({"quantization_config": section})).gives_the_reference();
    }
}

#[test]
fn a_modules_own_setting_counts_in_the_models_size() {
    let bytes = |method: &str, key: &str, entries: Value| {
        let sample = Sample::of("llama_gptq");
        sample.set(json!({"quantization_config": {"quant_method": method, "bits": 4, "group_size": 64, key: entries}}));
        Checkpoint::open(&sample.folder).unwrap().summary(None).unwrap().weight_bytes
    };
    let usual = bytes("gptq", "dynamic", json!(null));
    let values = 64 * 128;
    let wider = values / 2;
    let dense = values * 3 / 2 - values / 64 * 4;
    for name in ["model.layers.1.mlp.up_proj", "model.language_model.layers.1.mlp.up_proj", r".*\.1\.mlp\.up"]
    {
        assert_eq!(bytes("auto-round", "extra_config", json!({name: {"bits": 8}})) - usual, wider);
        assert_eq!(bytes("auto-round", "extra_config", json!({name: {"bits": 16}})) - usual, dense);
        assert_eq!(bytes("gptq", "dynamic", json!({format!("+:{name}"): {"bits": 8}})) - usual, wider);
        assert_eq!(bytes("gptq", "dynamic", json!({format!("-:{name}"): {}})) - usual, dense);
    }
}

#[test]
fn fp8_scales_may_be_for_each_row_or_the_whole_tensor() {
    let logits = |shape_of: fn(&[usize]) -> Vec<usize>, leaf: &str| {
        let sample = Sample::of("llama_fp8");
        sample.edit_tensors(|all| {
            for (name, scales) in all.clone() {
                let Some(weight) = name.strip_suffix("_scale_inv") else { continue };
                let shape = shape_of(&all[weight].shape);
                all.remove(&name);
                let values = vec![scales.values()[0]; shape.iter().product()];
                all.insert(format!("{weight}{leaf}"), Tensor::new(&shape, &values));
            }
        });
        sample.logits()
    };
    let blocks = logits(|shape| shape.iter().map(|length| length.div_ceil(128)).collect(), "_scale_inv");
    assert_close(&logits(|shape| vec![shape[0], 1], "_scale"), &blocks);
    assert_close(&logits(|_| Vec::new(), "_scale"), &blocks);
}

#[test]
fn an_index_may_be_missing_stale_or_broken() {
    let sample = Sample::of("llama3");
    let stale = String::from_utf8(sample.read(INDEX)).unwrap().replace("of-00002", "of-00005");
    sample.edit(INDEX, |index| index["weight_map"]["old"] = "model-00003-of-00002.safetensors".into());
    sample.gives_the_reference();
    sample.write(INDEX, &stale).gives_the_reference();
    sample.write(INDEX, "{").gives_the_reference();
    sample.remove(INDEX).gives_the_reference();
    Sample::of("llama").write(INDEX, &stale).gives_the_reference();
}

#[test]
fn stray_files_are_passed_over() {
    let sample = Sample::of("llama3");
    sample.write(WEIGHTS, Sample::of("mlx_llama3_q4").read(WEIGHTS)).remove("generation_config.json");
    for litter in ["._model.safetensors", "consolidated.safetensors", "pytorch_model.bin", "model.gguf"] {
        sample.write(litter, "litter");
    }
    sample.write(&format!("._{}", SHARDS[0]), "litter").gives_the_reference();
    sample.remove(INDEX).gives_the_reference();
    Sample::of("llama").write("consolidated.safetensors", "litter").gives_the_reference();
}

#[test]
fn shards_may_count_from_zero_or_have_any_name() {
    for names in [["model-00000-of-00001", "model-00001-of-00001"], ["weights.00", "weights.01"]] {
        let sample = Sample::of("llama3");
        for (shard, name) in SHARDS.into_iter().zip(names) {
            fs::rename(sample.path(shard), sample.path(&format!("{name}.safetensors"))).unwrap();
        }
        sample.remove(INDEX).gives_the_reference();
    }
}

#[cfg(unix)]
#[test]
fn files_may_be_links_into_a_cache() {
    let sample = Sample::of("llama3");
    for (blob, file) in ["config.json", INDEX, SHARDS[0], SHARDS[1]].into_iter().enumerate() {
        fs::rename(sample.path(file), sample.scratch.path().join(blob.to_string())).unwrap();
        std::os::unix::fs::symlink(format!("../{blob}"), sample.path(file)).unwrap();
    }
    sample.gives_the_reference();
}

#[test]
fn end_tokens_are_the_union_of_all_files() {
    let sample = Sample::of("gemma3");
    let generation = |settings: Value| {
        sample.set(json!({"eos_token_id": [7, 1]})).write("generation_config.json", settings.to_string());
        Checkpoint::open(&sample.folder).unwrap().generation().clone()
    };
    let found = generation(json!({"eos_token_id": 106, "temperature": 1, "top_k": 64}));
    assert_eq!((&found.end_tokens[..], found.turn_enders), (&[1, 2, 7, 106][..], &["<end_of_turn>"][..]));
    assert_eq!((found.temperature, found.top_k, found.top_p), (Some(1.0), Some(64), None));
    assert_eq!(generation(json!({"do_sample": false, "temperature": 0.7})).temperature, Some(0.0));
    assert_eq!(generation(json!({"do_sample": true, "top_k": 64})).temperature, Some(1.0));
    assert_eq!(generation(json!({"top_k": 64})).temperature, None);
}

#[test]
fn banned_tokens_come_from_the_generation_config_or_else_from_the_config() {
    const FILE: &str = "generation_config.json";
    let sample = Sample::of("gemma3");
    let bans = || {
        let found = Checkpoint::open(&sample.folder).unwrap().generation().clone();
        json!([found.suppress_tokens, found.begin_suppress_tokens, found.bad_words_ids])
    };
    sample.set(json!({"suppress_tokens": [30]})).edit("config.json", |config| {
        config["text_config"]["suppress_tokens"] = json!([31]);
        config["text_config"]["begin_suppress_tokens"] = json!([32]);
    });
    let settings = json!({"eos_token_id": 9, "suppress_tokens": [5, -1, 50257], "bad_words_ids": [[9], [], [6], [7, 9]]});
    sample.write(FILE, settings.to_string());
    assert_eq!(bans(), json!([[5], [], [[6], [7, 9]]]));
    sample.remove(FILE);
    assert_eq!(bans(), json!([[30], [32], []]));
    sample.write(FILE, r#"{"bad_words_ids": [[5, 320]]}"#).is_refused("token ids below 320");
    sample.write(FILE, r#"{"bad_words_ids": [5]}"#).is_refused("`bad_words_ids` is not valid");
}
