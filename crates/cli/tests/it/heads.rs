//! Draft heads: those that come with a model, and those that are published apart.

use safetensors::SafeTensors;

use crate::fixture::{Place, Run, tiny};

/// The trained model and its head know the text that starts so by heart.
const RECITE: &str = "generate -m model --raw -p The -n 120";

fn trained() -> Place {
    Place::with("../heads/qwen3_5_trained")
}

/// How many draft tokens a run accepted, and how many it had.
fn drafts(run: &Run) -> Option<(usize, usize)> {
    let (accepted, rest) = run.stderr.split_once("drafts: ")?.1.split_once(" of ")?;
    Some((accepted.parse().unwrap(), rest.split_once(' ')?.0.parse().unwrap()))
}

fn reply(place: &Place, command: &str) -> (String, Option<(usize, usize)>) {
    let run = place.run(command);
    let drafts = drafts(&run);
    (run.ok(), drafts)
}

fn without_tensors(place: &Place, is_dropped: impl Fn(&str) -> bool) {
    let bytes = place.read("model/model.safetensors");
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(name, _)| !is_dropped(name));
    place.write("model/model.safetensors", safetensors::serialize(tensors, None).unwrap());
}

#[test]
fn every_reference_head_gives_its_logits() {
    let (place, oracle) = (Place::with("llama"), tiny(".."));
    for precision in ["f32", "fast"] {
        let mut command = place.command(&format!("doctor --filter oracle/heads --precision {precision}"));
        let report = Run::of(command.arg("--oracle").arg(&oracle)).ok();
        for case in oracle.join("heads").read_dir().unwrap().map(Result::unwrap) {
            assert!(
                report.contains(&format!("ok      oracle/heads/{}:", case.file_name().display())),
                "{report}"
            );
        }
    }
}

#[test]
fn a_wrong_head_fails_the_reference() {
    let place = Place::with("../heads/eagle3");
    place.copy("llama", "tiny/llama");
    place.copy("../heads/eagle3", "heads/eagle3");
    place.edit("../heads/eagle3/config.json", |config| config["rope_theta"] = 100.into());
    let run = place.run("doctor --oracle . --filter oracle/heads");
    assert!(run.stdout.contains("FAILED  oracle/heads/eagle3: the head's error is"), "{run:?}");
}

#[test]
fn a_trained_head_gives_most_tokens_and_changes_none() {
    let place = trained();
    for sampling in ["", "--temp 0.8 --seed 3", "--temp 1.5 --seed 4 --top-k 20 --presence-penalty 1.5"] {
        let (expected, none) = reply(&place, &format!("{RECITE} {sampling} --no-draft"));
        assert!(none.is_none() && expected.len() > 20, "{expected}");
        let (by_default, some) = reply(&place, &format!("{RECITE} {sampling}"));
        assert!(some.is_some() && by_default == expected, "{sampling}");
        let (asked_for, some) = reply(&place, &format!("{RECITE} {sampling} --draft-model mtp"));
        assert!(
            asked_for == expected && (some.unwrap().0 > 90 || !sampling.is_empty()),
            "{sampling}: {some:?}"
        );
    }
}

#[test]
fn quantize_keeps_the_head_apart_from_the_indexed_files() {
    for case in ["qwen3_5_trained", "qwen3_5_moe", "qwen3_next", "glm4_moe", "glm4_moe_lite", "deepseek_v3"] {
        let place = Place::with(&format!("../heads/{case}"));
        place.run("quantize -m model -o small --bits 8").ok();
        let index = String::from_utf8(place.read("small/model.safetensors.index.json")).unwrap();
        assert!(!index.contains("mtp") && !index.contains("layers.2"), "{case}");

        let at_load = reply(&place, &format!("{RECITE} --ignore-eos --draft-model mtp --quantize 8"));
        let stored = reply(
            &place,
            &format!("{RECITE} --ignore-eos --draft-model mtp").replace("-m model", "-m small"),
        );
        assert!(stored.1.is_some(), "{case}");
        if case == "qwen3_5_trained" {
            assert!(stored.0 == at_load.0 && stored.1.unwrap().0 > 90, "{stored:?}");
        }
    }
}

#[test]
fn a_checkpoint_runs_without_a_head_that_is_missing_or_damaged() {
    let expected = reply(&trained(), &format!("{RECITE} --no-draft"));
    for (dropped, cause) in [("mtp.", "no draft head"), ("mtp.norm", "mtp.norm.weight")] {
        let place = trained();
        without_tensors(&place, |name| name.starts_with(dropped));
        assert_eq!(reply(&place, RECITE), expected);
        assert_eq!(place.run(RECITE).stderr.contains("warning"), dropped == "mtp.norm");
        place.run(&format!("{RECITE} --draft-model mtp")).fails(1, &[cause]);
        place.run("quantize -m model -o small").ok();
        assert!(!place.path("small/mtp.safetensors").exists());
    }
}

#[test]
fn a_head_that_was_made_for_another_model_is_refused() {
    let refusal = |model: &str, head: &str, words: &[&str]| {
        let place = Place::with(model);
        place.copy(&format!("../heads/{head}"), "head");
        place.run("generate -m model -p Hello -n 4 --draft-model head").fails(1, words);
    };
    refusal("gemma4_text", "eagle3", &["EAGLE-3", "vocab_size"]);
    refusal("llama", "gemma4_assistant", &["Gemma 4 assistant", "backbone_hidden_size"]);
    refusal("smollm3", "gemma4_assistant", &["Gemma 4 assistant", "no KV cache"]);
    refusal("smollm3", "eagle3_speculators", &["EAGLE-3", "layers"]);
}

#[test]
fn bench_labels_an_acceptance_that_it_imposes() {
    let place = trained();
    let bench = "bench -m model/config.json --synthetic --pp 8 --tg 60 --runs 1";
    assert_eq!(drafts(&place.run(bench)), None);
    let run = place.run(&format!("{bench} --draft-model mtp --draft-acceptance 1"));
    assert!(drafts(&run).is_some_and(|(accepted, drafted)| accepted == drafted), "{run:?}");
    assert!(run.ok().contains("imposed draft acceptance of 100%"));
    assert_eq!(
        place.run(&format!("{bench} --draft-acceptance 0.7 --json")).json()["imposed_draft_acceptance"],
        0.7
    );

    place.run(&format!("{bench} --draft-acceptance 70")).fails(2, &["0 to 1"]);
    place.run(&format!("{bench} --draft-acceptance 0.7 --csv log.csv")).fails(2, &["--csv"]);
    Place::with("llama").run(&format!("{bench} --draft-acceptance 0.7")).fails(1, &["no draft head"]);
}
