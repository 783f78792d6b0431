//! `doctor`, and through it every reference checkpoint on the CPU.

use crate::fixture::{Place, Run, pooled_cases, tiny, vision_cases};

fn every_reference_case_passes(flags: &str) {
    let place = Place::with("llama");
    let report =
        Run::of(place.command(&format!("doctor --filter oracle {flags}")).arg("--oracle").arg(tiny(""))).ok();
    for case in tiny("").read_dir().unwrap().map(Result::unwrap).filter(|case| case.path().is_dir()) {
        assert!(report.contains(&format!("ok      oracle/{}:", case.file_name().display())), "{report}");
    }
    assert!(report.contains("ok      oracle/llama3/config.v4.json"), "{report}");
}

#[test]
fn every_reference_case_passes_in_f32() {
    every_reference_case_passes("--precision f32 --quick");
}

#[test]
fn every_reference_case_passes_on_the_fast_path() {
    every_reference_case_passes("");
}

fn every_case_of_a_kind_passes(kind: &str, count: usize) {
    for precision in ["f32", "fast"] {
        let place = Place::with("llama");
        let mut doctor = place.command(&format!("doctor --filter oracle --precision {precision}"));
        let report = Run::of(doctor.arg("--oracle").arg(tiny("..").join(kind))).ok();
        assert_eq!(report.matches(&format!("ok      oracle/{kind}/")).count(), count, "{report}");
    }
}

#[test]
fn every_embedder_and_reranker_matches_sentence_transformers() {
    every_case_of_a_kind_passes("pooled", pooled_cases().len());
}

#[test]
fn every_model_that_sees_matches_transformers() {
    every_case_of_a_kind_passes("vision", vision_cases().len());
}

#[test]
fn a_wrong_model_fails_and_the_other_cases_still_run() {
    let place = Place::with("llama");
    place.edit("config.json", |config| config["rms_norm_eps"] = 1e-6.into());
    place.copy("qwen2", "sound");
    let run = place.run("doctor --oracle . --filter oracle --quick --jobs 1");
    run.fails(1, &["--filter 'oracle/model'"]);
    assert!(run.stdout.contains("FAILED  oracle/model: at width 1, the error is"), "{run:?}");
    assert!(run.stdout.ends_with("cpu: 1 passed, 1 failed, 0 skipped\n"), "{run:?}");
    place.run("doctor --filter nonesuch").fails(1, &["no case ran"]);
}

#[test]
fn the_binary_has_every_plugin_and_checks_kernels_with_no_model() {
    let report = Place::with("llama").run("doctor --quick --filter rms_norm --verbose").ok();
    let words: Vec<_> = report.split([' ', ',', '\n']).collect();
    let plugins = "cpu cuda rocm llama mistral qwen2 gemma gemma2 gemma3 gemma3_text qwen3 qwen3_moe mixtral granite \
        granitemoe phi3 gpt_oss iquestloopcoder deepseek_v3 qwen3_5 qwen3_5_text qwen3_5_moe glm4_moe \
        fused_add_rms_norm fused_rope_qk_append";
    plugins.split(' ').for_each(|name| assert!(words.contains(&name), "{name} in {report}"));
    assert!(report.contains("ok      rms_norm"), "{report}");
}
