//! Adapters in a matmul's epilogue. No CPU kernel takes those, so their factors are checked here.

use celer_core::ops::{self, Adapt, Embed, Matmul, Stack};
use celer_core::{DType, Derived, Graph, Limits, Param, Plan, PlanOptions, Rows, Slab, Value, Weight};

use crate::fixture::abilities;

const WIDTH: usize = 16;
/// No adapter, and two adapters.
const COUNT: usize = 3;

/// A stack in which every value of matrix `i` is `first + i`.
fn stack(g: &mut Graph, count: usize, rows: usize, cols: usize, first: f32) -> Param {
    let values = Vec::from_iter((0..count * rows * cols).map(|at| first + (at / (rows * cols)) as f32));
    g.add_weight(Weight::from_slab("w", Slab::dense(DType::F32, cols, &values)))
}

/// A matmul whose adapters have this rank, or that has none if that is zero.
fn project(g: &mut Graph, x: Value, rank: usize, first: f32) -> Value {
    let weight = stack(g, 1, WIDTH, WIDTH, 0.0);
    let base = g.op(ops::MATMUL, [x], Matmul::new(weight)).unwrap();
    if rank == 0 {
        return base;
    }
    let ids = g.derived(Derived::AdapterIds(Rows::Tokens));
    let mut change = x;
    for (rows, cols) in [(rank, WIDTH), (WIDTH, rank)] {
        let factors = Matmul::new(stack(g, COUNT, rows, cols, first));
        change =
            g.op(ops::MATMUL, [change, ids], Matmul { stack: Stack::PerAdapter(COUNT), ..factors }).unwrap();
    }
    g.op(ops::ADAPT, [base, change, ids], Adapt::Add).unwrap()
}

#[test]
fn merged_matmuls_keep_each_parts_factors_and_pad_them_to_one_rank() {
    let mut g = Graph::default();
    let (tokens, table) = (g.token_ids(), stack(&mut g, 1, 4, WIDTH, 0.0));
    let x = g.op(ops::EMBED, [tokens], Embed { table, scale: 1.0 }).unwrap();
    let parts = [(1, 10.0), (0, 0.0), (2, 20.0)].map(|(rank, first)| project(&mut g, x, rank, first));
    let sum = parts.into_iter().reduce(|sum, part| g.op(ops::ADD, [sum, part], 1.0).unwrap()).unwrap();
    let selected = g.op(ops::SELECT_ROWS, [sum], ()).unwrap();

    let limits = Limits { rows: 4, outputs: 4, spans: 1, context: 32, blocks: Vec::new(), slots: 0 };
    let abilities = abilities(&["plain", "mixing", "fused"]);
    let plan = Plan::new(g.finish(selected).unwrap(), &abilities, limits, &PlanOptions::default()).unwrap();
    let matmuls = Vec::from_iter(plan.calls().filter_map(|call| call.node.attrs(ops::MATMUL)));
    let [Matmul { epilogue, .. }] = matmuls[..] else { panic!("{plan}") };
    let factors = epilogue.adapters.unwrap();
    assert_eq!(factors.part_rows, [WIDTH, WIDTH, WIDTH, 0]);

    let last_matrix = |param: Param| {
        let rows = param.rows / COUNT * (COUNT - 1)..param.rows;
        plan.module.weight(param).unwrap().read(rows).unwrap().to_f32()
    };
    let down = Vec::from_iter(last_matrix(factors.down).into_iter().step_by(WIDTH));
    assert_eq!(down, [12.0, 0.0, 0.0, 0.0, 22.0, 22.0]);
    assert_eq!(
        last_matrix(factors.up),
        [[12.0, 0.0], [0.0; 2], [22.0; 2]].map(|row| row.repeat(WIDTH)).concat()
    );
}
