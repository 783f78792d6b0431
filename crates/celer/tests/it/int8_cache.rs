//! The int8 cache keeps the fast path's tolerance, whatever the keys are like.

use std::fs;
use std::path::Path;

use celer::{KvCache, Loader, Precision};
use celer_core::DType;
use safetensors::SafeTensors;
use tempfile::TempDir;

use crate::{logits, options, prompt, tiny};

fn open(model: &Path, precision: Precision, kv_cache: KvCache) -> Loader {
    let mut options = options();
    options.precision = precision;
    options.kv_cache = kv_cache;
    options.score_width = 64;
    Loader::open(model, options).unwrap()
}

fn run(loader: Loader, width: usize) -> Vec<Vec<f32>> {
    logits(&mut loader.engine().unwrap(), &[&prompt(0, 64)], width)
}

/// Holds the logits to the tolerance of 16-bit activations, and gives the layers whose cache is int8.
fn check(model: &Path, name: &str) -> Vec<usize> {
    let loader = open(model, Precision::F32, KvCache::Int8);
    let int8 = loader.plan().unwrap().module.states.int8.into_iter().collect();
    let exact = run(open(model, Precision::F32, KvCache::Auto), 64);
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>().sqrt();
    let error = |(found, exact): (&Vec<f32>, &Vec<f32>)| {
        norm(&mut found.iter().zip(exact).map(|(a, b)| a - b)) / norm(&mut exact.iter().copied())
    };
    let mut errors: Vec<_> = run(loader, 64).iter().zip(&exact).map(error).collect();
    errors.sort_by(f32::total_cmp);
    let (median, max) = (errors[32], errors[63]);
    assert!(median > 1e-5 && median <= 0.04 && max <= 0.08, "{name}: median {median}, max {max}");
    int8
}

/// A copy of a checkpoint with some elements of one bf16 tensor changed.
fn edited(case: &str, tensor: &str, elements: &[usize], change: impl Fn(f32) -> f32) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::copy(tiny(case).join("config.json"), folder.path().join("config.json")).unwrap();
    let mut file = fs::read(tiny(case).join("model.safetensors")).unwrap();
    let (header_bytes, header) = SafeTensors::read_metadata(&file).unwrap();
    let data = &mut file[8 + header_bytes + header.info(tensor).unwrap().data_offsets.0..];
    for &index in elements {
        let mut bytes = Vec::new();
        DType::Bf16.push(&mut bytes, change(DType::Bf16.read(data, index)));
        data[2 * index..][..2].copy_from_slice(&bytes);
    }
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    folder
}

#[test]
fn ordinary_layers_are_int8_and_keep_the_tolerance() {
    for case in ["llama", "qwen2", "qwen3", "gemma3_text", "phi3", "qwen3_5_text", "deepseek_v3"] {
        let layers =
            open(&tiny(case), Precision::Fast, KvCache::Auto).plan().unwrap().module.states.paged.len();
        assert_eq!(check(&tiny(case), case).len(), layers, "{case}");
    }
}

#[test]
fn keys_with_outlier_biases_keep_the_tolerance() {
    // Two channels of each head: one that turns fast, and one that hardly turns.
    let channels = [1, 15, 32 + 18, 32 + 30];
    for (bias, int8_layers) in [(8.0, &[0, 1][..]), (40.0, &[1]), (-300.0, &[1])] {
        let model = edited("qwen2", "model.layers.0.self_attn.k_proj.bias", &channels, |_| bias);
        assert_eq!(check(model.path(), &format!("a bias of {bias}")), int8_layers, "a bias of {bias}");
    }
}

#[test]
fn outliers_from_gains_and_from_rows_are_found_too() {
    let gain = edited("qwen3", "model.layers.1.self_attn.k_norm.weight", &[5], |_| 50.0);
    assert_eq!(check(gain.path(), "a gain"), [0, 2]);
    let first_row = Vec::from_iter(0..128);
    let row = edited("qwen2", "model.layers.1.self_attn.k_proj.weight", &first_row, |weight| 60.0 * weight);
    assert_eq!(check(row.path(), "a row"), [0]);
}

#[test]
fn logits_keep_their_bytes_across_widths() {
    for case in ["llama", "gemma3_text", "deepseek_v3"] {
        let [one, many] = [1, 37].map(|width| run(open(&tiny(case), Precision::Fast, KvCache::Int8), width));
        assert!(one == many, "{case}");
    }
}

#[test]
fn the_same_memory_holds_nearly_twice_the_tokens() {
    let context = |kv_cache| {
        let mut options = options();
        options.kv_memory = Some(64 << 10);
        options.kv_cache = kv_cache;
        Loader::open(tiny("qwen2"), options).unwrap().engine().unwrap().context()
    };
    // Two layers of two heads of 32, in blocks of 32 tokens: 16 KiB a block in floats, and 9 KiB in int8.
    assert_eq!([context(KvCache::Auto), context(KvCache::Int8)], [4 * 32, 7 * 32]);
}
