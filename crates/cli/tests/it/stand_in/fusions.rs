//! The switched fusions on ROCm: on by default, quiet unless asked for in vain, and bit-identical.

use super::machine::Machine;
use crate::fixture::{Place, Run};

const NORM: &str = "MLXCEL_FUSED_ADD_RMSNORM";
const ROPE: &str = "MLXCEL_FUSED_ROPE_APPEND";
const OFF: &str = "MLXCEL_FUSED_ADD_RMSNORM=0 MLXCEL_FUSED_ROPE_APPEND=0";
const PLAN: &str = "inspect -m model --plan";

const FUSED_NORM: &str = "fused_add_rms_norm";
const FUSED_ROPE: &str = "fused_rope_qk_append";

/// The switched fusions that a printed plan has.
fn fusions(plan: Run) -> Vec<&'static str> {
    let plan = plan.ok();
    [FUSED_NORM, FUSED_ROPE].into_iter().filter(|op| plan.contains(op)).collect()
}

#[test]
fn the_cpu_fuses_only_when_asked() {
    let place = Place::with("llama");
    assert!(fusions(place.run(PLAN)).is_empty());
    assert_eq!(fusions(Run::of(place.command(PLAN).env(NORM, "1"))), [FUSED_NORM]);
    assert_eq!(fusions(Run::of(place.command(PLAN).env(ROPE, "1"))), [FUSED_ROPE]);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn rocm_fuses_unless_told_not_to() {
    for case in ["llama", "llama3", "qwen2_yarn", "gemma", "mlx_iquestloopcoder_q4"] {
        assert_eq!(fusions(Machine::new(case).run("", PLAN).run), [FUSED_NORM, FUSED_ROPE], "{case}");
    }
    let machine = Machine::new("llama");
    assert_eq!(fusions(machine.run(&format!("{NORM}=0"), PLAN).run), [FUSED_ROPE]);
    assert_eq!(fusions(machine.run(&format!("{ROPE}=0"), PLAN).run), [FUSED_NORM]);
    assert_eq!(
        fusions(machine.run(&format!("{NORM}=maybe"), &format!("{PLAN} --no-fuse")).run),
        [FUSED_NORM, FUSED_ROPE]
    );
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn only_a_fusion_that_was_asked_for_in_vain_gets_a_note() {
    let notes = |machine: &Machine, variables: &str| {
        let stderr = machine.step(variables, 1).run.stderr;
        stderr.lines().filter(|line| line.starts_with("note: ") && line.contains(ROPE)).count()
    };
    let latent = Machine::new("deepseek_v3");
    let on = format!("{ROPE}=1");
    assert_eq!(notes(&latent, &on), 1);
    assert_eq!(notes(&latent, ""), 0);
    assert_eq!(notes(&latent, OFF), 0);
    assert_eq!(notes(&Machine::new("llama3"), &on), 0);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn on_and_off_are_bit_identical_with_every_other_rule_on() {
    // f16, bf16 with Gemma's gains, two passes, and experts.
    for case in ["llama3", "gemma", "mlx_iquestloopcoder_q4", "mlx_qwen3_moe_q4"] {
        let machine = Machine::new(case);
        for width in [1, 8, 16] {
            assert!(
                machine.logits("", 16, width) == machine.logits(OFF, 16, width),
                "{case} at width {width}"
            );
        }
        let text = |variables| {
            machine.run(variables, "generate -m model --raw -p hello -n 8 --temp 0 --ignore-eos").run.ok()
        };
        assert_eq!(text(""), text(OFF), "{case}");
    }
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn the_profile_shows_the_fused_launches_in_place_of_the_others() {
    let machine = Machine::new("llama");
    let ops = |variables| {
        let run = machine.run(variables, "bench -m model --pp 4 --tg 2 --runs 1 --profile").run;
        let text = run.stderr.clone() + &run.ok();
        let all = [FUSED_NORM, FUSED_ROPE, "add", "rope", "kv_append"];
        Vec::from_iter(all.into_iter().filter(|&op| text.split_whitespace().any(|word| word == op)))
    };
    assert_eq!(ops(""), [FUSED_NORM, FUSED_ROPE]);
    assert_eq!(ops(OFF), ["add", "rope", "kv_append"]);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn fused_expert_decode_follows_its_three_variables() {
    let machine = Machine::new("mlx_qwen3_moe_q4");
    let kernels = |variables| machine.step(variables, 1).among("fused_moe_up fused_moe_down gather_gemv");
    for variables in ["", "MLXCEL_FUSED_MOE_MAX_DFF=64"] {
        assert_eq!(kernels(variables), "fused_moe_up fused_moe_down");
    }
    for variables in ["MLXCEL_FUSED_MOE=0", "MLXCEL_FUSED_MOE_MAX_DFF=63"] {
        assert_eq!(kernels(variables), "gather_gemv");
    }
    let usual = machine.logits("", 3, 3);
    for (groups, threads) in [("", 64), ("1", 32), ("7", 224), ("32", 1024), ("33", 64)] {
        let seen = machine.step(&format!("MLXCEL_FUSED_MOE_SGY={groups}"), 3);
        assert_eq!([seen.threads("fused_moe_up"), seen.threads("fused_moe_down")], [threads; 2]);
        assert!(machine.place.read("dump") == usual, "{groups} groups");
    }
}
