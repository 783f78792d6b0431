//! Models of several graphs: what may be declared, where outputs are kept, and which feeds a plan refuses.

use anyhow::Result;
use celer_core::ops::{self, Matmul};
use celer_core::{
    Batch, DType, Feed, FeedSource, Graph, GraphId, Kind, Limits, Module, Output, Plan, PlanOptions, Rows,
    Slab, Span, Token, Transfer, Value, Want, Weight, Weights,
};

use crate::fixture::abilities;

const WIDTH: usize = 16;

fn project(g: &mut Graph, name: &str, x: Value) -> Result<Value> {
    let weight = g.declare(Weights::default().at(name).matrix(WIDTH, WIDTH));
    g.op(ops::MATMUL, [x], Matmul { kind: Kind::Exact, ..Matmul::new(weight) })
}

/// Both graphs multiply their input by `a` and by `b`. Those two matmuls merge, so the tower's output is a slice.
fn two_graphs() -> Result<Module> {
    let mut g = Graph::default();
    g.add_graph("tower", |g| {
        let x = g.input("patches", Rows::Tokens, WIDTH)?;
        project(g, "a", x)?;
        let hidden = project(g, "b", x)?;
        g.output("hidden", hidden).map(drop)
    })?;
    let x = g.input("rows", Rows::Tokens, WIDTH)?;
    let terms = [project(&mut g, "a", x)?, project(&mut g, "b", x)?];
    let sum = g.op(ops::ADD, terms, 1.0)?;
    let logits = g.op(ops::SELECT_ROWS, [sum], ())?;
    g.finish(logits)
}

fn plan() -> Plan {
    let mut module = two_graphs().unwrap();
    module
        .bind(|_| Ok(Weight::from_slab("w", Slab::dense(DType::F32, WIDTH, &[0.0; WIDTH * WIDTH]))))
        .unwrap();
    let limits = Limits { rows: 4, outputs: 4, spans: 1, context: 32, blocks: Vec::new(), slots: 0 };
    Plan::new(module, &abilities(&["plain"]), limits, &PlanOptions::default()).unwrap()
}

/// A step of two rows of the main graph.
fn batch(plan: &Plan, sources: Vec<FeedSource>) -> Batch {
    let input = plan.module.find_input(GraphId::MAIN, "rows").unwrap();
    Batch {
        spans: vec![Span { rows: 0..2, ..Span::default() }],
        feeds: sources.into_iter().map(|source| Feed { input, source }).collect(),
        ..Batch::default()
    }
}

fn from_output(plan: &Plan, graph: &str, name: &str, rows: std::ops::Range<usize>) -> FeedSource {
    let output = plan.module.find_output(plan.module.find_graph(graph).unwrap(), name).unwrap();
    FeedSource::Output { output, rows }
}

#[test]
fn graphs_share_their_weights_even_after_merging_them() {
    let plan = plan();
    assert_eq!(plan.module.declared().len(), 2);
    let weights: Vec<_> =
        plan.calls().filter_map(|call| call.node.attrs(ops::MATMUL)).map(|op| op.weight).collect();
    assert_eq!((weights.len(), weights[0].rows), (2, 2 * WIDTH));
    assert_eq!(weights[0], weights[1]);
    assert!(plan.to_string().contains("graph tower\n"), "{plan}");
}

#[test]
fn no_value_of_another_graph_overlaps_a_kept_output() {
    let plan = plan();
    let kept = plan.graphs[1].outputs[0];
    for call in &plan.graphs[0].calls {
        for view in call.inputs.iter().chain(&call.outputs) {
            assert!(view.offset >= kept.offset + kept.bytes(4), "{view:?} overlaps {kept:?}");
        }
    }
}

#[test]
fn an_output_that_is_a_slice_is_copied_row_by_row() {
    let plan = plan();
    let transfers = plan.transfers(&batch(&plan, vec![from_output(&plan, "tower", "hidden", 2..4)])).unwrap();
    let (output, input) = (plan.graphs[1].outputs[0], plan.graphs[0].inputs[0].unwrap());
    assert_eq!((output.stride, input.stride), (2 * WIDTH, WIDTH));
    let row = |from: usize, to: usize| Transfer::Copy {
        from: output.offset + from * 2 * WIDTH * 4,
        to: input.offset + to * WIDTH * 4,
        bytes: WIDTH * 4,
    };
    assert_eq!(transfers, [row(2, 0), row(3, 1)]);
}

#[test]
fn feeds_that_do_not_fill_an_input_exactly_are_refused() {
    let plan = plan();
    let host = |values| FeedSource::Host(vec![0.0; values]);
    for (sources, reason) in [
        (vec![], "was fed 0 rows, not 2"),
        (vec![host(WIDTH), from_output(&plan, "tower", "hidden", 0..2)], "was fed 3 rows, not 2"),
        (vec![host(WIDTH + 1)], "no whole rows"),
        (vec![from_output(&plan, "tower", "hidden", 3..5)], "has no rows 3..5"),
        (vec![from_output(&plan, "main", "logits", 0..2)], "logits are not kept"),
    ] {
        let error = format!("{:#}", plan.transfers(&batch(&plan, sources)).unwrap_err());
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_step_may_ask_only_for_what_its_graph_declares() {
    let plan = plan();
    let tower = plan.module.find_graph("tower").unwrap();
    let hidden = plan.module.find_output(tower, "hidden").unwrap();
    let plain = batch(&plan, Vec::new());
    plan.check(&plain).unwrap();
    for (batch, reason) in [
        (Batch { graph: GraphId(2), ..plain.clone() }, "no such graph"),
        (Batch { tokens: vec![Token::Id(0); 2], ..plain.clone() }, "takes no token ids"),
        (Batch { reads: vec![hidden], ..plain.clone() }, "only the outputs of the graph that it runs"),
        (
            Batch { graph: tower, outputs: vec![Output { row: 0, want: Want::Logits }], ..plain },
            "gives no logits",
        ),
    ] {
        let error = plan.check(&batch).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_graph_cannot_read_the_values_of_another() {
    let mut g = Graph::default();
    let outer = g.input("rows", Rows::Tokens, WIDTH).unwrap();
    let error = g.add_graph("tower", |g| project(g, "a", outer).map(drop)).unwrap_err();
    assert!(format!("{error:#}").contains("belongs to another graph"), "{error:#}");
}

#[test]
fn an_input_cannot_be_an_output_too() {
    let mut g = Graph::default();
    let rows = g.input("rows", Rows::Tokens, WIDTH).unwrap();
    let part = g.op(ops::SLICE, [rows], 0..4).unwrap();
    for value in [rows, part] {
        let error = g.output("same", value).unwrap_err();
        assert!(error.to_string().contains("must be computed"), "{error}");
    }
}

#[test]
fn token_ids_and_positions_go_only_where_an_op_takes_them() {
    let mut g = Graph::default();
    let (ids, positions) = (g.token_ids(), g.positions());
    assert_eq!((g.token_ids(), g.positions()), (ids, positions));
    let embed = ops::Embed { table: g.declare(Weights::default().at("table").matrix(8, WIDTH)), scale: 1.0 };
    assert!(g.op(ops::EMBED, [ids], embed).is_ok());
    assert!(g.op(ops::EMBED, [], embed).is_err());
    assert!(g.op(ops::EMBED, [positions], embed).is_err());
    assert!(g.op(ops::ADD, [ids, ids], 1.0).is_err());
}

#[test]
fn a_main_graph_whose_result_is_another_output_has_no_logits() {
    let mut g = Graph::default();
    let x = g.input("rows", Rows::Sequences, WIDTH).unwrap();
    let pooled = project(&mut g, "a", x).unwrap();
    assert!(g.clone().finish(pooled).is_err(), "rows of sequences are no logits");
    g.output("embedding", pooled).unwrap();
    let error = g.finish(pooled).unwrap().vocab().unwrap_err();
    assert!(error.to_string().contains("nor gives logits"), "{error}");
}
