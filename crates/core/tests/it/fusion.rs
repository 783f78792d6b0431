//! Each fusion rule: where it applies, and how it is turned off.

use celer_core::{Abilities, Call, PlanOptions, ops, require};
use celer_env_config::Settings;

use crate::fixture::{Model, abilities, notes, provide};

provide!("fused", 0, |_| Ok(()), [FUSED_ADD_RMS_NORM, FUSED_ROPE_QK_APPEND]);
provide!(
    "fused",
    1,
    |query| require(!query.node.expect(ops::MATMUL)?.has_split_norm(), "it is split"),
    [MATMUL]
);
provide!(
    "split",
    2,
    |query| require(query.node.expect(ops::MATMUL)?.input_norm().is_none(), "it is whole"),
    [MATMUL]
);

const SWITCHED: &[&str] = &[ops::FUSED_ADD_RMS_NORM.name, ops::FUSED_ROPE_QK_APPEND.name];
const PLAIN: &[&str] = &["plain", "mixing"];
const FUSED: &[&str] = &["plain", "mixing", "fused"];
const ADD_NORM: &str = "MLXCEL_FUSED_ADD_RMSNORM";
const ROPE_APPEND: &str = "MLXCEL_FUSED_ROPE_APPEND";

/// The plan's ops, with what is folded into each matmul spelt out.
fn planned(model: &Model, abilities: &Abilities, no_fuse: bool, variables: &[(&str, &str)]) -> String {
    let options =
        PlanOptions { settings: Settings::from_pairs(variables.to_vec()), no_fuse, ..PlanOptions::default() };
    let name = |call: &Call| call.node.label();
    model.plan(abilities, &options).unwrap().calls().map(name).collect::<Vec<_>>().join(" ")
}

#[test]
fn matmuls_merge_and_take_in_their_neighbours() {
    assert_eq!(
        planned(&Model::default(), &abilities(FUSED), false, &[]),
        "embed norm+matmul rope rope kv_append attention matmul+add norm+matmul+gate select_rows"
    );
    let experts = planned(&Model { experts: true, ..Model::default() }, &abilities(FUSED), false, &[]);
    assert!(experts.ends_with("rms_norm route expert_matmul+gate select_rows"), "{experts}");
}

#[test]
fn a_norm_between_matmuls_is_split_where_the_backend_can_do_both_halves() {
    assert_eq!(
        planned(&Model::default(), &abilities(&["plain", "mixing", "split"]), false, &[]),
        "embed rms_norm matmul rope rope kv_append attention matmul+add+gain rescale+matmul+gate select_rows"
    );
}

#[test]
fn no_fuse_leaves_the_graph_as_written() {
    assert_eq!(
        planned(&Model::default(), &abilities(FUSED), true, &[]),
        "embed rms_norm matmul matmul matmul rope rope kv_append attention matmul add rms_norm matmul matmul \
         gated select_rows"
    );
}

#[test]
fn a_backend_with_no_fused_kernel_gets_only_merged_matmuls() {
    assert_eq!(
        planned(&Model::default(), &abilities(PLAIN), false, &[]),
        "embed rms_norm matmul rope rope kv_append attention matmul add rms_norm matmul gated select_rows"
    );
}

#[test]
fn matmuls_of_different_formats_stay_apart() {
    let with_odd =
        |name| planned(&Model { odd_format: Some(name), ..Model::default() }, &abilities(FUSED), false, &[]);
    assert!(with_odd("k").starts_with("embed rms_norm matmul matmul rope"), "{}", with_odd("k"));
    assert!(with_odd("up").ends_with("rms_norm matmul matmul gated select_rows"), "{}", with_odd("up"));
}

#[test]
fn a_switch_overrides_the_backends_default_and_outranks_the_other_rules() {
    for (variable, op) in [(ADD_NORM, "fused_add_rms_norm"), (ROPE_APPEND, "fused_rope_qk_append")] {
        for (default, no_fuse) in [(false, false), (false, true), (true, false), (true, true)] {
            let device =
                Abilities { default_switches: if default { SWITCHED } else { &[] }, ..abilities(FUSED) };
            let applies =
                |variables: &[_]| planned(&Model::default(), &device, no_fuse, variables).contains(op);
            assert_eq!(
                [applies(&[]), applies(&[(variable, "1")]), applies(&[(variable, "0")])],
                [default, true, false]
            );
        }
    }
}

#[test]
fn only_a_switch_that_was_set_in_vain_gets_a_note() {
    let notes = |model: Model, sets, variables: &[_]| {
        notes(|| {
            _ = planned(
                &model,
                &Abilities { default_switches: SWITCHED, ..abilities(sets) },
                false,
                variables,
            )
        })
    };
    assert_eq!(notes(Model::default(), FUSED, &[(ADD_NORM, "1"), (ROPE_APPEND, "1")]), [""; 0]);
    assert_eq!(notes(Model::default(), PLAIN, &[]), [""; 0]);

    let [no_kernel] = &notes(Model::default(), PLAIN, &[(ADD_NORM, "1")])[..] else { panic!("one note") };
    assert!(no_kernel.contains(ADD_NORM) && no_kernel.contains("this backend does not have"), "{no_kernel}");
    let without_rope = Model { no_rope: true, ..Model::default() };
    let [no_pattern] = &notes(without_rope, FUSED, &[(ROPE_APPEND, "1")])[..] else { panic!("one note") };
    assert!(
        no_pattern.contains(ROPE_APPEND) && no_pattern.contains("this model's attention"),
        "{no_pattern}"
    );
}
