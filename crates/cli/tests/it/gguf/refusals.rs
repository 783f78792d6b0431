//! Files that are damaged, or that celer has no way to run.

use celer_checkpoint::Checkpoint;
use celer_gguf_fixtures::{GgufFile, Tensor};

use super::{ASK, MODEL, converted};

type Change = fn(&mut GgufFile);

#[test]
fn what_is_unknown_is_refused_by_name() {
    let (place, original) = converted("tiny/llama");
    let changes: [(Change, &str); 12] = [
        (|file| _ = file.set("general.architecture", "rwkv7"), "architecture \"rwkv7\" is not supported"),
        (|file| _ = file.set("tokenizer.ggml.pre", "viking"), "pre-tokenizer \"viking\" is not supported"),
        (|file| _ = file.keys.remove("tokenizer.ggml.pre"), "does not name its pre-tokenizer"),
        (|file| _ = file.set("tokenizer.ggml.model", "rwkv"), "tokenizer \"rwkv\" is not supported"),
        (|file| _ = file.set("tokenizer.ggml.model", "none"), "no vocabulary"),
        (|file| file.tensor("blk.0.attn_q.weight").type_number = 25, "the type I16"),
        (|file| file.tensor("blk.0.attn_q.weight").type_number = 99, "the type number 99"),
        (
            |file| _ = file.set("llama.rope.scaling.factor", 2.0).set("llama.rope.scaling.type", "ntk"),
            "\"ntk\"",
        ),
        (|file| _ = file.set("general.type", "adapter"), "an adapter"),
        (|file| _ = file.set("llama.block_count", 1), "`num_hidden_layers` is 1"),
        (|file| _ = file.take_tensor("blk.1.ffn_up.weight"), "up_proj"),
        (
            |file| {
                let stranger = Tensor {
                    name: "blk.0.stranger.weight".into(),
                    ..file.tensor("output_norm.weight").clone()
                };
                file.tensors.push(stranger);
            },
            "no use for the tensor `blk.0.stranger.weight`",
        ),
    ];
    for (change, words) in changes {
        let mut file = original.clone();
        change(&mut file);
        place.write(MODEL, file.to_bytes());
        place.run(&format!("{ASK} -m model.gguf")).fails(1, &[words]);
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let (place, file) = converted("tiny/qwen2_yarn");
    let (bytes, header) = (file.to_bytes(), file.header().len());
    for length in (0..64).chain((64..header).step_by(41)).chain([header, bytes.len() / 2, bytes.len() - 1]) {
        place.write(MODEL, &bytes[..length]);
        let error = format!("{:#}", Checkpoint::open(place.path(MODEL)).map(drop).unwrap_err());
        assert!(error.contains("cut short") && error.contains(MODEL), "at {length} bytes: {error}");
    }
}

#[test]
fn no_count_in_a_header_is_taken_on_trust() {
    let (place, file) = converted("tiny/qwen2_yarn");
    let bytes = file.to_bytes();
    let after = |text: &str| {
        bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()
    };
    let (tensors, keys, first_key) = (8, 16, 24);
    // A list has two types before its length, and a tensor the number of its axes before its shape.
    let (tokens, shape) = (after("tokenizer.ggml.tokens") + 8, after("token_embd.weight") + 4);
    let (first_token, offset) = (tokens + 8, shape + 20);
    for at in [tensors, keys, first_key, tokens, first_token, shape, offset] {
        for count in [1 << 30, 1 << 40, 1 << 61, u64::MAX] {
            let mut damaged = bytes.clone();
            damaged[at..at + 8].copy_from_slice(&count.to_le_bytes());
            place.write(MODEL, damaged);
            let error = format!("{:#}", Checkpoint::open(place.path(MODEL)).map(drop).unwrap_err());
            assert!(error.contains("download it again"), "{count} at {at}: {error}");
        }
    }
}

#[test]
fn what_only_has_the_name_is_told_apart() {
    let (place, _) = converted("tiny/llama");
    for (content, words) in [
        (&b"version https://git-lfs.github.com/spec/v1\n"[..], "git lfs pull"),
        (b"<!DOCTYPE html><html>Not found</html>", "does not start as a GGUF file does"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
    ] {
        place.write(MODEL, content);
        place.run("inspect -m model.gguf").fails(1, &[words]);
    }
    place.run("inspect -m models/absent.gguf").fails(1, &["there is no model at"]);
}
