//! The forms that `--adapter` takes.

use crate::fixture::Place;

fn place() -> Place {
    let place = Place::with("llama_lora");
    place.copy("llama_lora/adapter", "tuned");
    place.copy("llama_lora/adapter", "lr=1e-4");
    place
}

#[test]
fn a_command_that_cannot_choose_applies_its_one_adapter() {
    let place = place();
    let ids = |flags: &str| {
        place.run(&format!("generate -m model -p Hello -n 20 --temp 3 --seed 1 --json{flags}")).json()["ids"]
            .take()
    };
    let adapted = ids(" --adapter tuned");
    assert_ne!(ids(""), adapted);
    for value in ["lr=1e-4", "name=tuned", "owner/name=lr=1e-4"] {
        assert_eq!(ids(&format!(" --adapter {value}")), adapted, "{value}");
    }
    place
        .run("generate -m model -p Hi --adapter a=tuned --adapter b=tuned")
        .fails(2, &["takes one --adapter"]);
}

#[test]
fn values_that_are_unclear_are_refused() {
    let place = place();
    for (flags, words) in [
        ("a=tuned --adapter a=lr=1e-4", "two adapters are named `a`"),
        ("tuned --adapter lr=1e-4", "only one --adapter can apply to every request"),
        ("=tuned", "name before `=` is empty"),
        ("a=", "folder after `=` is empty"),
        ("a=nowhere", "no folder `nowhere`"),
    ] {
        let run = place.run(&format!("bench -m model --adapter {flags}"));
        assert!(run.code == Some(2) && run.stderr.contains(words), "{flags}: {}", run.stderr);
    }
}

#[test]
fn bench_spreads_its_sequences_over_named_adapters() {
    let flags = "--pp 8 --tg 2 --runs 1 --batch 3 --adapter a=tuned --adapter b=lr=1e-4";
    let profile = place().run(&format!("bench -m model {flags} --profile")).ok();
    assert!(profile.contains("adapter_matmul"), "{profile}");
}
