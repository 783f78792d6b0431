//! The check of a GPU at first use, through the command.

use std::fs;

use celer_hip_stand_in::Card;

use super::machine::Machine;

const CASE: &str = "mlx_llama3_q4";
/// A cache of the machine's own, in which the check is not turned off.
const CHECKED: &str = "CELER_CACHE_DIR=cache";
const CHECKING: &str = "checking this model's kernels";

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn a_gpu_that_is_wrong_only_in_long_steps_is_refused_until_doctor_has_run() {
    let machine = Machine::with(CASE, Card { skips: Some("dequantize".into()), ..Card::new("gfx1151") });
    let first = machine.try_score(CHECKED, 1, 1);
    first.run.fails(1, &["gave wrong results: miniature/prompts", "celer doctor --backend rocm"]);
    assert!(first.run.stdout.is_empty() && first.run.stderr.contains(CHECKING), "{:?}", first.run);

    // The card is mended, but nothing that celer can see has changed.
    let card = fs::read_to_string(machine.place.path("hip/card")).unwrap();
    machine.place.write("hip/card", card.replace("dequantize", "-"));
    let second = machine.try_score(CHECKED, 1, 1);
    second.run.fails(1, &["gave wrong results when it was checked"]);
    assert!(!second.calls.contains("launch"), "{}", second.calls);

    machine.run(CHECKED, "doctor --quick --filter select_rows/96").run.ok();
    let is_checked = || machine.step(CHECKED, 1).run.stderr.contains(CHECKING);
    assert!(is_checked());
    assert!(!is_checked(), "the passed check was not remembered");
}

/// The state that a head reads keeps the model's last residual add from being fused.
#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn the_check_covers_every_kernel_of_a_model_that_has_a_draft_head() {
    let run =
        Machine::new("../heads/qwen3_5_trained").run(CHECKED, "generate -m model --raw -p The -n 1").run;
    assert!(run.stderr.contains(CHECKING) && !run.stderr.contains("no check covers"), "{run:?}");
    run.ok();
}
