//! Checkpoints that must be refused, with an error that names the file, the tensor or the key.

use celer_checkpoint::{BindOptions, Checkpoint};
use serde_json::{Value, json};

use crate::sample::{INDEX, ORACLE, SHARDS, Sample, Tensors, WEIGHTS, cases_in};

#[test]
fn a_missing_shard() {
    for shard in SHARDS {
        let sample = Sample::of("llama3");
        sample.remove(shard).is_refused(shard);
        sample.write(WEIGHTS, Sample::of("mlx_llama3_q4").read(WEIGHTS)).is_refused(shard);
        sample.remove(WEIGHTS).remove(INDEX).is_refused(shard);
    }
}

#[test]
fn a_lost_head_is_not_taken_for_a_tied_one() {
    let sample = Sample::of("llama3");
    let mut tensors: Tensors = SHARDS.into_iter().flat_map(|shard| sample.tensors(shard)).collect();
    tensors.remove("lm_head.weight");
    sample.save(SHARDS[0], &tensors).remove(SHARDS[1]).unset("tie_word_embeddings").is_refused(SHARDS[1]);
}

#[test]
fn a_file_that_is_cut_padded_or_not_safetensors() {
    let sample = Sample::of("llama");
    let whole = sample.read(WEIGHTS);
    for length in [0, 5, 100, whole.len() - 1] {
        sample.write(WEIGHTS, &whole[..length]).is_refused("model.safetensors: it is cut short");
    }
    sample.write(WEIGHTS, [&whole[..], &[0]].concat()).is_refused("its header accounts for");
    sample.write(WEIGHTS, [&[0xff; 8], &whole[8..]].concat()).is_refused("claims a header of");
    sample.write(WEIGHTS, "<!DOCTYPE html>").is_refused("not a safetensors file");
    let header = br#"{"w":{"dtype":"F32","shape":[4611686018427387904,8],"data_offsets":[0,0]}}"#;
    sample
        .write(WEIGHTS, [&(header.len() as u64).to_le_bytes()[..], header].concat())
        .is_refused("header is damaged");
}

#[test]
fn a_git_lfs_pointer() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    for file in [WEIGHTS, "config.json"] {
        Sample::of("llama").write(file, pointer).is_refused(&format!("{file}: it is a Git LFS pointer"));
    }
}

#[test]
fn other_kinds_of_repository() {
    let sample = Sample::of("llama");
    sample.remove(WEIGHTS).is_refused("has no model.safetensors");
    sample.write("pytorch_model.bin", "").is_refused("PyTorch pickle; use");
    sample.write("model.Q4.gguf", "").remove("config.json").is_refused("GGUF file; give its own path");
    let error = Checkpoint::open(format!("{ORACLE}/llama_lora/adapter")).err().unwrap();
    assert!(error.to_string().contains("--adapter"), "{error}");
}

#[test]
fn an_index_that_leads_outside_its_folder() {
    let sample = Sample::of("llama");
    let outside = sample.scratch.path().join(WEIGHTS);
    std::fs::copy(sample.path(WEIGHTS), &outside).unwrap();
    for file in ["../model.safetensors", outside.to_str().unwrap()] {
        sample.write(INDEX, json!({"weight_map": {"w": file}}).to_string()).is_refused("outside its folder");
    }
}

#[test]
fn two_files_with_the_same_tensors() {
    let sample = Sample::of("llama");
    let bytes = sample.read(WEIGHTS);
    sample
        .remove(WEIGHTS)
        .write("a.safetensors", &bytes)
        .write("b.safetensors", &bytes)
        .is_refused("b.safetensors too");
}

#[test]
fn a_config_that_disagrees_with_the_tensors() {
    for (case, keys, words) in [
        (
            "llama",
            json!({"intermediate_size": 64}),
            "`model.layers.0.mlp.gate_proj.weight` in model.safetensors has the shape [192, 128]",
        ),
        ("llama", json!({"vocab_size": 321}), "model.embed_tokens.weight"),
        ("llama", json!({"num_hidden_layers": 4}), "no tensor `model.layers.3.input_layernorm.weight`"),
        ("llama", json!({"num_hidden_layers": 2}), "`num_hidden_layers` is 2"),
        ("llama", json!({"tie_word_embeddings": false}), "no tensor `lm_head.weight`"),
        ("mlx_llama_q8", json!({"intermediate_size": 128}), "gate_proj.weight"),
        ("mlx_llama_q8", json!({"hidden_size": 192}), "no MLX packing"),
        ("llama_awq", json!({"intermediate_size": 128}), "gate_proj.qweight"),
        ("mixtral", json!({"num_local_experts": 5}), "block_sparse_moe.gate.weight"),
    ] {
        Sample::of(case).set(keys).is_refused(words);
    }
}

#[test]
fn settings_that_are_not_understood() {
    let method = |section: Value| json!({"quantization_config": section});
    for (case, keys, words) in [
        ("llama", json!({"model_type": "mamba"}), "`mamba` is not supported"),
        (
            "llama",
            json!({"rope_scaling": {"type": "spiral", "factor": 2}}),
            "`rope_scaling.type` is \"spiral\"",
        ),
        ("llama", json!({"rope_scaling": {"factor": 2}}), "rope_scaling.rope_type"),
        ("llama", json!({"hidden_act": "relu2"}), "`hidden_act` is \"relu2\""),
        ("llama", json!({"rms_norm_eps": "NaN"}), "rms_norm_eps"),
        ("llama", json!({"num_key_value_heads": 3}), "`num_key_value_heads` is 3"),
        ("llama", json!({"hidden_size": null}), "no `hidden_size`"),
        ("mistral", json!({"sliding_window": 0}), "`sliding_window` is 0"),
        ("qwen3", json!({"layer_types": ["chunked", "chunked", "chunked"]}), "`chunked`"),
        ("gemma2", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("qwen3", json!({"is_causal": false}), "is_causal"),
        ("deepseek_v3", json!({"scoring_func": "softmax"}), "scoring_func"),
        ("mlx_iquestloopcoder_q4", json!({"loop_num": 3}), "`loop_num` is 3"),
        ("mlx_iquestloopcoder_q4", json!({"loop_window_size": 0}), "`loop_window_size` is 0"),
        ("mlx_llama_mxfp4", json!({"quantization": {"mode": "mxfp6"}}), "mxfp6"),
        ("llama", method(json!({"quant_method": "bitsandbytes"})), "bitsandbytes"),
        ("llama_awq", method(json!({"quant_method": "awq", "version": "gemv"})), "gemv"),
        (
            "llama_gptq",
            method(json!({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"})),
            "rotation` is",
        ),
        (
            "llama_gptq",
            method(json!({"quant_method": "gptq", "bits": 4, "dynamic": {"+:(": {}}})),
            "no regular",
        ),
        (
            "llama_gptq",
            method(json!({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"})),
            "mx_fp",
        ),
        (
            "llama_gptq",
            method(json!({"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round:fake"})),
            "auto_round:fake",
        ),
        (
            "llama_compressed",
            method(json!({"quant_method": "compressed-tensors", "format": "marlin-24"})),
            "marlin-24",
        ),
        ("llama", json!({"hidden_size": 4_000_000, "head_dim": null}), "heads of 4096 values at most"),
        ("llama", json!({"rope_scaling": {"type": "linear", "factor": 1e-45}}), "angles that are not finite"),
        ("llama", json!({"hidden_size": 4_000_000, "intermediate_size": 4_000_000}), "which no model has"),
    ] {
        Sample::of(case).set(keys).is_refused(words);
    }
}

#[test]
fn gptq_with_groups_of_unequal_size() {
    let shift = |all: &mut Tensors| all.get_mut("model.layers.1.mlp.up_proj.g_idx").unwrap().bytes[0] = 1;
    Sample::of("llama_gptq").edit_tensors(shift).is_refused("columns in each group");
}

#[test]
fn a_table_of_experts_that_names_one_too_many() {
    let raise = |all: &mut Tensors| all.get_mut("model.layers.0.ffn.gate.tid2eid").unwrap().bytes[0] = 4;
    Sample::of("deepseek_v4").edit_tensors(raise).is_refused("not among the config's 4");
}

#[test]
fn configs_of_sparse_attention_that_make_no_sense() {
    for (case, keys, words) in [
        ("glm_moe_dsa", json!({"indexer_types": ["shared", "full", "full"]}), "`full` for the first"),
        ("glm_moe_dsa", json!({"indexer_types": null, "index_topk_pattern": "FS"}), "`index_topk_pattern`"),
        ("deepseek_v4", json!({"layer_types": null, "compress_ratios": [0, 4]}), "`compress_ratios`"),
        ("deepseek_v4", json!({"index_head_dim": 4}), "values that RoPE rotates"),
        ("deepseek_v4", json!({"hc_mult": 9}), "`hc_mult`"),
        ("qwen4_exp", json!({"ple_layer_ids": [0]}), "`ple_layer_ids`"),
        ("qwen4_exp", json!({"ngram_size": 1}), "`ngram_size`"),
        ("qwen4_exp", json!({"ngram_vocab_size_base": 2_000_000_000}), "`ngram_vocab_size_base`"),
        ("qwen4_exp", json!({"indexer_budget": 18}), "`indexer_budget`"),
    ] {
        Sample::of(case).set(keys).is_refused(words);
    }
}

fn load(sample: &Sample) -> anyhow::Result<()> {
    let checkpoint = Checkpoint::open(&sample.folder)?;
    checkpoint.summary(None)?;
    let mut module = checkpoint.describe()?;
    checkpoint.bind(&mut module, &BindOptions::default())?;
    module
        .declared()
        .iter()
        .try_for_each(|(param, _)| module.weight(*param)?.read(param.rows - 1..param.rows).map(drop))
}

/// A JSON pointer to each value, at any depth.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let keys = value.as_object().into_iter().flatten().filter(|(key, _)| !key.contains(['.', '/']));
    keys.flat_map(|(key, inner)| {
        [pointers(inner, &format!("{at}/{key}")), vec![format!("{at}/{key}")]].concat()
    })
    .collect()
}

#[test]
fn no_value_of_any_config_key_causes_a_panic() {
    let cases = ["deepseek_v3", "gemma3", "gpt_oss_mxfp4", "llama_compressed", "llama_fp8", "llama_gptq"];
    for case in cases.into_iter().chain(["mlx_iquestloopcoder_q4", "mlx_qwen3_5_moe_q4", "phi3", "qwen3_moe"])
    {
        let sample = Sample::of(case);
        let clean = sample.json("config.json");
        for pointer in pointers(&clean, "") {
            let is_size = ["hidden_size", "heads", "vocab_size", "hidden_layers"]
                .iter()
                .any(|end| pointer.ends_with(end));
            for value in [
                json!(0),
                json!(-1),
                json!(1e30),
                json!(u64::MAX),
                json!("x"),
                json!([]),
                json!(1),
                json!(null),
            ] {
                let mut config = clean.clone();
                *config.pointer_mut(&pointer).unwrap() = value.clone();
                let result = load(sample.write("config.json", config.to_string()));
                let key = pointer.rsplit('/').next().unwrap();
                if is_size
                    && value == 0
                    && !pointer.contains("vision")
                    && !(case == "deepseek_v3" && key.contains("value"))
                {
                    assert!(format!("{:#}", result.unwrap_err()).contains(key), "{case}{pointer}");
                }
            }
        }
    }
}

#[test]
fn any_tensor_of_a_packed_module_that_is_missing_or_misshapen() {
    for case in cases_in(ORACLE).into_iter().filter(|case| !case.ends_with("llama3")) {
        let sample = Sample::copy(&case);
        let clean = sample.tensors(WEIGHTS);
        let packed = sample.json("config.json").get("quantization_config").is_some();
        let names =
            clean.keys().filter(|name| packed && name.contains("layers.1.") && name.contains("down_proj"));
        // The scales that were calibrated for a matrix's inputs are never read.
        let is_weights =
            |name: &&String| !["shape", ".bias", ".input_"].iter().any(|other| name.contains(other));
        for name in names.filter(is_weights) {
            let mut tensors = clean.clone();
            let tensor = tensors.get_mut(name).unwrap();
            tensor.shape = vec![0, 3];
            tensor.bytes = Vec::new();
            let error = format!("{:#}", load(sample.save(WEIGHTS, &tensors)).expect_err(name));
            assert!(error.contains("down_proj"), "{name}: {error}");
            tensors.remove(name);
            let result = load(sample.save(WEIGHTS, &tensors));
            assert!(result.is_err() || name.ends_with("g_idx"), "{} loads without {name}", case.display());
        }
    }
}
