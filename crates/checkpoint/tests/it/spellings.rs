//! The names and layouts under which models are published, where transformers saves them in another way.

use celer_core::{e2m1_to_f32, e4m3_to_f32};
use safetensors::Dtype;
use serde_json::json;

use crate::sample::{Sample, Tensor, Tensors, assert_close};

fn rename(sample: &Sample, new_name: impl Fn(&str) -> String) -> &Sample {
    sample.edit_tensors(|all| {
        *all = all.iter().map(|(name, tensor)| (new_name(name), tensor.clone())).collect()
    })
}

#[test]
fn a_text_model_under_any_prefix() {
    for prefix in ["llm.model.", "thinker.decoder.", "model.text_model.", ""] {
        rename(&Sample::of("qwen3"), |name| name.replacen("model.", prefix, 1)).gives_the_reference();
    }
}

#[test]
fn a_refusal_names_the_nearest_family() {
    Sample::of("llama")
        .set(json!({"model_type": "nemotron_hh"}))
        .is_refused("the nearest that is supported is `nemotron_h`");
}

#[test]
fn modelopts_settings_in_a_file_of_their_own() {
    let sample = Sample::of("qwen3_moe_modelopt");
    let size =
        || celer_checkpoint::Checkpoint::open(&sample.folder).unwrap().summary(None).unwrap().weight_bytes;
    let (packed, mut settings) = (size(), sample.json("config.json")["quantization_config"].take());
    settings.as_object_mut().unwrap().remove("quant_method");
    sample
        .unset("quantization_config")
        .write("hf_quant_config.json", json!({"quantization": settings}).to_string());
    sample.gives_the_reference();
    assert_eq!(size(), packed);
}

#[test]
fn qwen3_vls_experts_with_their_inputs_first() {
    let transpose = |all: &mut Tensors| {
        for (_, tensor) in all.iter_mut().filter(|(name, _)| name.contains("mlp.experts.")) {
            let [experts, rows, cols] = tensor.shape[..] else { panic!("the experts are not stacked") };
            let each = |matrix: &[f32]| Tensor::new(&[rows, cols], matrix).transposed().values();
            let values: Vec<_> = tensor.values().chunks(rows * cols).flat_map(each).collect();
            *tensor = Tensor::new(&[experts, cols, rows], &values);
        }
    };
    Sample::of("qwen3_vl_moe").edit_tensors(transpose).gives_the_reference();
}

#[test]
fn gemma_4s_unused_keys_of_layers_that_share_a_cache() {
    let sample = Sample::of("gemma4_text");
    let last = sample.json("config.json")["num_hidden_layers"].as_u64().unwrap() - 1;
    let add = |all: &mut Tensors| {
        for leaf in ["k_proj", "v_proj", "k_norm"] {
            let name = format!("model.layers.{last}.self_attn.{leaf}.weight");
            assert!(all.insert(name, Tensor::new(&[1], &[0.0])).is_none());
        }
    };
    sample.edit_tensors(add).gives_the_reference();
}

#[test]
fn glm_5s_pattern_of_indexers_as_a_string_or_a_period() {
    for keys in
        [json!({"index_topk_pattern": "FSF"}), json!({"index_topk_freq": 2, "index_skip_topk_offset": 1})]
    {
        let sample = Sample::of("glm_moe_dsa");
        sample
            .set(json!({"indexer_types": null, "index_topk_pattern": null}))
            .set(keys)
            .gives_the_reference();
    }
}

#[test]
fn qwen4_as_mlx_vlm_converts_it() {
    let sample = Sample::of("qwen4_exp");
    sample.edit_tensors(|all| {
        for (name, tensor) in all {
            if name.ends_with("conv1d.weight") {
                tensor.shape.swap(1, 2);
            } else if name.contains("norm") && !name.contains("linear_attn") {
                let whole: Vec<_> = tensor.values().iter().map(|gain| gain + 1.0).collect();
                *tensor = Tensor::new(&tensor.shape, &whole);
            }
        }
    });
    rename(&sample, |name| format!("language_model.{}", name.replace("shard_", "shards.")))
        .gives_the_reference();
}

#[test]
fn deepseek_v4_under_its_published_names() {
    let published = |name: &str| {
        let name = name.trim_start_matches("model.").replace("embed_tokens", "embed");
        name.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")
    };
    rename(&Sample::of("deepseek_v4"), published).gives_the_reference();
}

#[test]
fn deepseek_v4s_fp8_and_fp4_with_powers_of_two_as_scales() {
    let (packed, dense) = (Sample::of("deepseek_v4"), Sample::of("deepseek_v4"));
    let codes = |count: u32| (0..count).map(|index| (index.wrapping_mul(0x9e37_79b9) >> 24) as u8 & 0xb7);
    let tensor = |dtype, shape: [usize; 2], bytes| Tensor { dtype, shape: shape.into(), bytes };
    let (fp8, fp4) = ("model.layers.1.attn.wkv", "model.layers.1.ffn.experts");
    // An E8M0 scale of 127 is one.
    let fp4_scales: Vec<u8> = (0..32).map(|group| 122 + group % 3).collect();
    let experts = || (0..4).flat_map(|expert| ["w1", "w3"].map(|name| format!("{fp4}.{expert}.{name}")));

    packed.set(json!({"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}));
    packed.edit_tensors(|all| {
        all.insert(format!("{fp8}.weight"), tensor(Dtype::F8_E4M3, [32, 64], codes(2048).collect()));
        all.insert(format!("{fp8}.scale"), tensor(Dtype::F8_E8M0, [1, 1], vec![125]));
        for module in experts() {
            all.insert(format!("{module}.weight"), tensor(Dtype::I8, [16, 32], codes(512).collect()));
            all.insert(format!("{module}.scale"), tensor(Dtype::F8_E8M0, [16, 2], fp4_scales.clone()));
        }
    });
    dense.edit_tensors(|all| {
        let values: Vec<_> = codes(2048).map(|code| e4m3_to_f32(code) / 4.0).collect();
        all.insert(format!("{fp8}.weight"), Tensor::new(&[32, 64], &values));
        let halves = codes(512).flat_map(|byte| [byte & 15, byte >> 4]).enumerate();
        let value = |(index, code): (usize, u8)| {
            e2m1_to_f32(code) * (f32::from(fp4_scales[index / 32]) - 127.0).exp2()
        };
        let values: Vec<_> = halves.map(value).collect();
        all.extend(experts().map(|module| (format!("{module}.weight"), Tensor::new(&[16, 64], &values))));
    });
    assert_close(&packed.logits(), &dense.logits());
}
