//! What a program refuses, and its profile.

use celer_core::ops::{self, Embed};
use celer_core::{
    Batch, DType, Graph, Limits, Output, Plan, PlanOptions, Precision, Program, Sampling, Slab, Span,
    StepResult, Token, Want, Weight,
};

use crate::open;

/// Token 0 gives the logits `[1, 2]`, and token 1 `[3, 4]`.
fn load() -> Box<dyn Program> {
    let (device, mut graph) = (open(None, Precision::Fast, 2), Graph::default());
    let table = graph.add_weight(Weight::from_slab("w", Slab::dense(DType::F32, 2, &[1.0, 2.0, 3.0, 4.0])));
    let ids = graph.token_ids();
    let x = graph.op(ops::EMBED, [ids], Embed { table, scale: 1.0 }).unwrap();
    let logits = graph.op(ops::SELECT_ROWS, [x], ()).unwrap();
    let limits = Limits { rows: 1, outputs: 1, spans: 1, context: 1, blocks: Vec::new(), slots: 1 };
    device
        .load(
            Plan::new(graph.finish(logits).unwrap(), device.abilities(), limits, &PlanOptions::default())
                .unwrap(),
        )
        .unwrap()
}

fn batch(token: Token, want: Want) -> Batch {
    let spans = vec![Span { rows: 0..1, ..Span::default() }];
    Batch { tokens: vec![token], spans, outputs: vec![Output { row: 0, want }], ..Batch::default() }
}

#[test]
fn a_profile_names_each_op_and_provider() {
    let mut program = load();
    program.start_profile();
    program.submit(&batch(Token::Id(1), Want::Logits)).unwrap();
    assert_eq!(program.collect().unwrap(), [StepResult::Logits(vec![3.0, 4.0])]);
    let profile = program.finish_profile().unwrap();
    assert!(
        profile.iter().any(|kernel| kernel.name == "embed/reference" && kernel.launches == 1),
        "{profile:?}"
    );
}

#[test]
fn bad_steps_are_refused_and_leave_the_program_usable() {
    let mut program = load();
    let mut refusal = |batch| program.submit(&batch).unwrap_err().to_string();
    assert!(refusal(batch(Token::Id(2), Want::Logits)).contains("token id 2"));
    assert!(refusal(batch(Token::Chosen(900), Want::Logits)).contains("no place 900"));
    let warm = Sampling { temperature: 1.0, ..Sampling::GREEDY };
    assert!(refusal(batch(Token::Id(0), Want::Token(warm))).contains("ask for logits"));
    assert!(program.collect().is_err());

    let good = batch(Token::Id(0), Want::Token(Sampling::GREEDY));
    for _ in 0..celer_core::MAX_PENDING_STEPS {
        program.submit(&good).unwrap();
    }
    assert!(program.submit(&good).unwrap_err().to_string().contains("collect a step"));
    assert_eq!(program.collect().unwrap(), [StepResult::Token(1)]);
}
