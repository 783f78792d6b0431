//! Every family: its logits, its sizes, its synthetic weights and its line in the manual.

use std::collections::BTreeSet;
use std::fs;

use celer::Loader;
use celer_checkpoint::{BindOptions, Checkpoint, Quantization};
use celer_core::{Architecture, inventory, ops};
use serde_json::{Value, json};

use crate::sample::{ORACLE, Sample, WEIGHTS, assert_close, cases_in};

fn check_cases(folder: &str) {
    for case in cases_in(folder) {
        println!("{}", case.display());
        let sample = Sample::copy(&case);
        sample.gives_the_reference();
        if sample.path("config.v4.json").exists() {
            assert_close(&sample.logits_of(&sample.path("config.v4.json")).unwrap(), &sample.expected());
        }
    }
}

#[test]
fn every_case_gives_its_reference_logits_in_both_config_spellings() {
    check_cases(ORACLE);
}

#[test]
#[ignore = "needs `make_reference.py target/oracle --seed 1`"]
fn another_seed_gives_its_reference_logits() {
    check_cases("../../target/oracle");
}

#[test]
fn the_manual_lists_exactly_the_linked_model_types() {
    let page = fs::read_to_string("../../docs/models.md").unwrap();
    let rows =
        page.lines().skip_while(|line| !line.starts_with("|---")).skip(1).take_while(|line| !line.is_empty());
    let cells = rows.map(|row| row.split('|').nth(1).unwrap());
    let listed: BTreeSet<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    let linked = Architecture::model_types().into_iter().filter(|name| *name != ROUTER_PROBE);
    assert_eq!(listed, linked.collect());
}

#[test]
fn the_config_alone_tells_how_large_the_stored_weights_are() {
    // These have an f32 router or selection bias, or gains that are widened to be computed with.
    let inexact = [
        "deepseek_v3",
        "glm4_moe",
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "deepseek_v32",
        "gemma4",
        "glm4_moe_lite",
        "glm_moe_dsa",
        "lfm2_moe",
        "mlx_gemma4_q4",
        "nemotron_h",
        "nemotron_h_latent",
        "qwen3_next",
        "qwen4_exp",
    ];
    // DeepSeek V4 stores its streams' connections in f32, and at this size they are a fifth of it.
    for case in cases_in(ORACLE).into_iter().filter(|case| !case.ends_with("deepseek_v4")) {
        let checkpoint = Checkpoint::open(&case).unwrap();
        let mut module = checkpoint.describe().unwrap();
        checkpoint.bind(&mut module, &BindOptions::default()).unwrap();
        let bytes: usize =
            module.declared().iter().map(|(param, _)| module.weight(*param).unwrap().bytes()).sum();
        let predicted = checkpoint.summary(None).unwrap().weight_bytes as usize;
        let slack = if inexact.iter().any(|name| case.ends_with(name)) { bytes / 20 } else { 0 };
        assert!(predicted.abs_diff(bytes) <= slack, "{}: {predicted} for {bytes}", case.display());
    }
}

#[test]
fn parameters_are_those_in_the_file_with_a_tied_head_counted_once() {
    for case in [
        "llama",
        "phi3",
        "gpt_oss",
        "qwen3_5_moe_text",
        "deepseek_v3",
        "glm4_moe",
        "nemotron_h",
        "glm_moe_dsa",
    ] {
        let sample = Sample::of(case);
        let tensors = sample.tensors(WEIGHTS);
        let counted = tensors.iter().filter(|(name, _)| !name.contains("e_score"));
        let stored: usize = counted.map(|(_, tensor)| tensor.shape.iter().product::<usize>()).sum();
        assert_eq!(
            Checkpoint::open(&sample.folder).unwrap().summary(None).unwrap().parameters,
            stored as u64
        );
    }
}

#[test]
fn the_cache_size_counts_only_what_grows() {
    let bytes = |case| {
        Checkpoint::open(format!("{ORACLE}/{case}")).unwrap().summary(None).unwrap().kv_bytes_per_token
    };
    assert_eq!(bytes("llama"), 3 * 2 * (32 + 32) * 2);
    assert_eq!(bytes("deepseek_v3"), 3 * (32 + 16) * 2);
    assert_eq!(bytes("qwen3_5_text"), 2 * (32 + 32) * 2);
}

#[test]
fn synthetic_weights_need_no_files_and_give_finite_logits_that_vary() {
    for (index, case) in cases_in(ORACLE).into_iter().enumerate() {
        let mut sample = Sample::copy(&case);
        sample.write(WEIGHTS, "unreadable");
        sample.options.synthetic = true;
        sample.options.quantize = Quantization::affine(4).ok().filter(|_| index % 2 == 0);
        let logits = sample.logits();
        assert!(logits.iter().flatten().all(|logit| logit.is_finite()), "{}", case.display());
        assert_ne!(logits[0], logits[1]);
    }
}

const ROUTER_PROBE: &str = "router_probe";

// Qwen3-MoE, with its last router's scores in place of its logits.
inventory::submit! {
    Architecture::new(&[ROUTER_PROBE], |g, config, w| {
        let family = Architecture::find("qwen3_moe")?;
        (family.build)(g, &config.clone().with_defaults(serde_json::from_str(family.defaults)?), w)?;
        Ok(g.nodes().iter().rfind(|node| node.op == ops::ROUTE.name).unwrap().inputs[0])
    })
}

#[test]
fn synthetic_routers_still_spread_tokens_at_depth() {
    let mut sample = Sample::of("qwen3_moe");
    sample.set(json!({"model_type": ROUTER_PROBE, "num_hidden_layers": 48, "num_local_experts": 320}));
    sample.options.synthetic = true;
    let best = |scores: &Vec<f32>| (0..scores.len()).max_by(|&a, &b| scores[a].total_cmp(&scores[b]));
    let chosen: BTreeSet<_> = sample.logits().iter().map(best).collect();
    // 48 even draws from 320 give about 45 different ones.
    assert!(chosen.len() >= 38, "48 tokens chose only {} experts", chosen.len());
}

#[test]
fn adding_yarn_to_a_config_lengthens_its_context() {
    let context = |stated: usize, rope: Value| {
        let sample = Sample::of("qwen3");
        sample.set(json!({"max_position_embeddings": stated, "rope_scaling": rope}));
        Checkpoint::open(&sample.folder).unwrap().context()
    };
    let yarn = |factor: f32| json!({"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 32768});
    for stated in [32768, 40960, 131_072] {
        assert_eq!(context(stated, yarn(4.0)), 131_072);
    }
    assert_eq!(context(40960, yarn(2.0)), 65536);
    assert_eq!(context(131_072, yarn(2.0)), 131_072);
    assert_eq!(context(40960, json!({"full_attention": yarn(4.0)})), 131_072);
    assert_eq!(context(32768, json!({"type": "yarn", "factor": 4})), 131_072);
    assert_eq!(context(4096, json!({"type": "yarn", "factor": 4, "long_factor": []})), 4096);
    assert_eq!(context(4096, json!({"type": "linear", "factor": 4})), 4096);
}

#[test]
#[ignore = "needs published configs in ../shared/configs, beside the repository"]
fn published_configs_have_transformers_parameter_counts_and_a_plan() {
    let counts: [(&str, u64); _] = [
        ("DeepSeek-V4-Flash", 284_332_230_231),
        ("Devstral-Small-2-24B", 23_572_403_200),
        ("Llama-3.1-8B-Instruct", 8_030_261_248),
        ("Llama-3.2-1B", 1_235_814_400),
        ("Mistral-7B-v0.1", 7_241_732_096),
        ("Mixtral-8x7B-v0.1", 46_702_792_704),
        ("Nemotron-3-Nano-30B-A3B", 31_577_937_344),
        ("Phi-3-mini-128k-instruct", 3_821_079_552),
        ("Qwen2.5-7B-Instruct", 7_615_616_512),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("Qwen3-VL-8B-Instruct", 8_190_735_360),
        ("Qwen3.5-27B", 26_895_998_464),
        ("Qwen3.8-Flash-Next", 176_943_899_520),
        ("gemma-2-9b", 9_241_705_984),
        ("gemma-3-1b-it", 999_885_952),
        ("gemma-3-4b-it", 3_880_263_168),
        ("gemma-4-26B-A4B", 25_233_141_760),
        ("gpt-oss-20b", 20_914_757_184),
        ("mlx-community-Qwen3-8B-4bit", 8_190_735_360),
    ];
    let mut options = Sample::of("llama").options;
    options.synthetic = true;
    for (name, count) in counts {
        let path = format!("../../../shared/configs/{name}.json");
        assert_eq!(Checkpoint::open(&path).unwrap().summary(None).unwrap().parameters, count, "{name}");
        assert!(!Loader::open(&path, options.clone()).unwrap().plan().unwrap().graphs[0].calls.is_empty());
    }
}
