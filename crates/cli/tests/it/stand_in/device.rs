//! Memory, waiting and the kernel cache, with the variables that steer them.

use celer_hip_stand_in::Card;

use super::machine::{Machine, turn_check_off};

const CASE: &str = "mlx_llama3_q4";

fn card(integrated: bool) -> Card {
    Card { integrated, ..Card::new("gfx1151") }
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn oracle_cases_pass_on_each_matrix_layout() {
    let cases = [
        ("gfx1151", "llama3"),
        ("gfx1151", "mlx_qwen3_moe_q4"),
        ("gfx1201", "mlx_iquestloopcoder_q4"),
        ("gfx1201", "deepseek_v3"),
        ("gfx942", "gemma"),
        ("gfx942", "mlx_gpt_oss_mxfp4"),
    ];
    for (target, case) in cases {
        let machine = Machine::with(case, Card::new(target));
        let seen = machine.run("", "doctor --quick --oracle model --filter oracle");
        assert!(seen.called("hipGraphLaunch"), "{:?}", seen.run);
        seen.run.ok();
    }
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn an_encoder_passes() {
    Machine::with("../pooled/mpnet", card(true)).run("", "doctor --oracle model --filter oracle").run.ok();
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn memory_is_fine_grained_on_integrated_gpus_unless_told_otherwise() {
    for (integrated, other) in [(true, "MLX_ROCM_FINEGRAINED=0"), (false, "MLX_ROCM_FINEGRAINED=1")] {
        let machine = Machine::with(CASE, card(integrated));
        for (variables, fine) in [("", integrated), (other, !integrated)] {
            let seen = machine.step(variables, 1);
            assert_eq!([seen.called("hipExtMallocWithFlags"), seen.called("hipMalloc")], [fine, !fine]);
        }
    }
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn a_failed_allocation_is_retried_as_managed_only_where_that_is_allowed() {
    const ALLOW: &str = "MLX_ROCM_ALLOW_MANAGED_FALLBACK=0";
    const FORBID: &str = "MLX_ROCM_ALLOW_MANAGED_FALLBACK=1 MLX_ROCM_NO_MANAGED_FALLBACK=";
    for (integrated, variables, retried) in [
        (false, "", false),
        (false, ALLOW, true),
        (false, FORBID, false),
        (true, "", true),
        (true, FORBID, false),
    ] {
        let machine = Machine::with(CASE, Card { grants: 100_000, ..card(integrated) });
        let seen = machine.try_score(variables, 1, 1);
        assert_eq!(seen.called("hipMallocManaged"), retried, "{variables}");
        if retried {
            seen.run.ok();
        } else {
            seen.run.fails(1, &["the GPU has no room", "out of memory"]);
        }
    }
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn uploads_wait_rather_than_pass_their_budget() {
    let machine = Machine::new("llama");
    machine.place.edit("config.json", |config| config["vocab_size"] = 12_000.into());
    // The sizes of the staging batches, which are larger than any other pinned memory.
    let batches = |variables| {
        let seen = machine.run(variables, "logit-trace -m model --synthetic --ids 5,11000 --dump dump");
        let mut sizes = seen.calls("hipHostMalloc").concat();
        seen.run.ok();
        sizes.retain(|&bytes| bytes >= 1 << 18);
        sizes
    };
    assert_eq!(batches(""), [8 << 20]);
    let usual_logits = machine.place.read("dump");
    assert_eq!(batches("MLX_ROCM_MAX_INFLIGHT_MB=1"), [1 << 18; 4]);
    assert!(machine.place.read("dump") == usual_logits);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn the_watchdog_turns_a_hung_stream_into_an_error() {
    const WATCH: &str = "MLX_ROCM_GPU_WATCHDOG_SECS=1";
    // One hangs while the model loads, and one in a step.
    for kernel in ["pack", "attention"] {
        let seen =
            Machine::with(CASE, Card { hangs_in: Some(kernel.into()), ..card(true) }).try_score(WATCH, 1, 1);
        seen.run.fails(1, &["did not answer in 1 s", "MLX_ROCM_GPU_WATCHDOG_SECS"]);
        let after = seen.calls.rsplit_once(&format!("launch {kernel}")).unwrap().1;
        assert!(
            !after.contains("Free") && !after.contains("Synchronize"),
            "these would never return: {after}"
        );
    }
    let healthy = Machine::new(CASE);
    assert!(healthy.logits("MLX_ROCM_GPU_WATCHDOG_SECS=600", 2, 1) == healthy.logits("", 2, 1));
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn other_targets_are_compiled_ahead_into_the_cache() {
    let here = Machine::new(CASE);
    let there = Machine::with(CASE, Card::new("gfx1100"));
    turn_check_off(&here.place.path("cache"));
    let entries = |machine: &Machine| {
        machine
            .place
            .path("cache")
            .read_dir()
            .unwrap()
            .flatten()
            .filter(|entry| entry.path().is_file())
            .count()
    };
    here.step("CELER_CACHE_DIR=cache", 1);
    let own = entries(&here);
    let seen = here.step("CELER_CACHE_DIR=cache MLX_ROCM_ARCHITECTURES=gfx1151;gfx1100:xnack-;gfx9999", 1);
    assert!(seen.run.stderr.contains("skipping gfx9999"), "{:?}", seen.run);
    assert_eq!(entries(&here), 2 * own);

    std::fs::rename(here.place.path("cache"), there.place.path("cache")).unwrap();
    there.step("CELER_CACHE_DIR=cache", 1);
    assert_eq!(entries(&there), 2 * own);
}
