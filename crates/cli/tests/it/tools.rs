//! The commands that run no model: `quantize`, `inspect`, `template`, `env` and the cache's.

use serde_json::json;

use crate::fixture::{Place, Run, keys};

#[test]
fn a_quantized_copy_computes_what_quantizing_at_load_does_and_overwrites_nothing() {
    let place = Place::with("llama");
    let dump = |model: &str| {
        place.run(&format!("logit-trace --ids 5,80,200 --dump dump -m {model}")).ok();
        place.read("dump")
    };
    place.run("quantize -m model -o small --bits 4 --group-size 64 --mode affine").ok();
    assert!(dump("small") == dump("model --quantize 4") && dump("small") != dump("model"));
    place.run("quantize -m model -o small --bits 8").fails(1, &["small", "exists"]);
    assert!(dump("small") == dump("model --quantize 4"));

    for mode in ["mxfp4", "mxfp8", "nvfp4"] {
        place.run(&format!("quantize -m model -o {mode} --mode {mode}")).ok();
        assert!(String::from_utf8(place.read(&format!("{mode}/config.json"))).unwrap().contains(mode));
        place.run(&format!("generate -m {mode} -p Hello -n 2")).ok();
    }
}

#[test]
fn fp8_is_made_at_load_and_never_written() {
    let place = Place::with("llama");
    place.run("generate -m model --quantize fp8 -p Hello -n 2").ok();
    place.run("generate -m model --quantize fp4 -p Hello").fails(2, &["number of bits", "fp8"]);
    place.run("quantize -m model -o out --mode fp8").fails(2, &["no fp8 mode", "--quantize fp8"]);
}

#[test]
fn inspect_needs_only_a_config() {
    let place = Place::with("llama");
    place.write("bare/shape.json", place.read("model/config.json"));
    let parameters = 320 * 128 + 3 * 128 * (2 * 128 + 2 * 64 + 3 * 192 + 2) + 128;
    assert_eq!(
        place.run("inspect -m bare/shape.json --json").json(),
        json!({
            "model_type": "llama",
            "parameters": parameters,
            "weight_bytes": 2 * parameters,
            "kv_bytes_per_token": 3 * 2 * 64 * 2,
            "context": 256,
        })
    );
    for model in ["bare/shape.json", "model"] {
        let summary = place.run(&format!("inspect -m {model} --kv-cache int8 --json")).json();
        // A byte an element, and a float for each key and each value.
        assert_eq!(summary["kv_bytes_per_token"], 3 * 2 * 2 * (32 + 4), "{model}");
    }
    let plan = |flags: &str| place.run(&format!("inspect -m bare/shape.json --plan {flags}")).ok();
    assert!(plan("").contains("attention") && plan("").contains("norm+matmul"));
    assert!(!plan("--no-fuse").contains("norm+matmul"));
}

#[test]
fn a_switch_in_the_environment_reaches_the_plan_and_env() {
    let place = Place::with("llama");
    let with = |args, value| Run::of(place.command(args).env("MLXCEL_FUSED_ADD_RMSNORM", value));
    let fused = |value| with("inspect -m model --plan", value).ok().contains("fused_add_rms_norm");
    assert_eq!([fused("1"), fused("0")], [true, false]);

    let variables = with("env --json", "0").json();
    let entry = variables
        .as_array()
        .unwrap()
        .iter()
        .find(|entry| entry["name"] == "MLXCEL_FUSED_ADD_RMSNORM")
        .unwrap();
    assert_eq!(
        (keys(entry), &entry["value"]),
        (vec!["name", "values", "default", "value", "effective"], &json!(false))
    );
}

#[test]
fn template_prints_exactly_the_prompt_and_needs_no_model() {
    let place = Place::with("llama");
    place.write(
        "only/chat_template.jinja",
        "{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}{{ mark }}",
    );
    place.write("only/tokenizer_config.json", "{}");
    place.write(
        "r.json",
        r#"{"messages": [{"role": "user", "content": "é"}], "chat_template_kwargs": {"mark": "!"}}"#,
    );
    assert_eq!(place.run("template -m only --request r.json --date 2025-03-07").ok(), "07 Mar 2025 é!");
}

#[test]
fn a_cached_model_runs_offline_by_name_and_can_be_listed_and_removed() {
    let place = Place::with("llama");
    let repo = "home/hub/models--owner--tiny";
    let commit = "1".repeat(40);
    place.copy("llama", &format!("{repo}/snapshots/{commit}"));
    place.write(&format!("{repo}/refs/main"), &commit);
    assert_eq!(
        place.run("generate -m owner/tiny -p A -n 3").ok(),
        place.run("generate -m model -p A -n 3").ok()
    );
    assert!(place.run("list").ok().starts_with("owner/tiny "));
    assert!(place.run("pull owner/tiny").ok().ends_with(&format!("{repo}/snapshots/{commit}\n")));
    place.run("rm owner/tiny").ok();
    assert_eq!(place.run("list").ok(), "");
    place.run("rm owner/tiny").fails(1, &["not in the cache"]);
}

#[test]
fn the_manual_and_the_completions_cover_every_flag() {
    let manual = include_str!("../../../../docs/commands.md");
    let script = Place::with("llama").run("completions fish").ok();
    let rules = script.lines().filter(|line| line.starts_with("complete "));
    let flags: Vec<_> = rules.filter_map(|rule| rule.split(" -l ").nth(1)?.split(' ').next()).collect();
    assert!(flags.contains(&"kv-memory"));
    flags
        .iter()
        .for_each(|flag| assert!(manual.contains(&format!("--{flag}")), "--{flag} is not in the manual"));
}
