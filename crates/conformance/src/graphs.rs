//! Holds a program to what a model of several graphs needs of it.
//!
//! The model here is a tower and a decoder that share one weight:
//!
//! ```text
//! tower:  patches (from the host) ─► matmul ─► hidden ─► its selected rows
//! main:   token ids ─► embed ─┐                  │ stays on the device
//!         rows ───────────────┴► add ◄───────────┘
//!                                 └► matmul, with the tower's weight ─► logits
//! ```

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use celer_core::ops::{self, Embed, Matmul};
use celer_core::{
    Batch, DType, Device, Feed, FeedSource, GraphId, Kind, Limits, Module, Output, OutputId, Plan,
    PlanOptions, Program, Rows, Span, StepResult, Token, Want,
};

use crate::Verdict;
use crate::builder::CaseBuilder;
use crate::compare::Tolerance;
use crate::random::Random;

/// No multiple of a row's alignment, so that rows are padded in scratch memory.
const WIDTH: usize = 72;
const VOCAB: usize = 11;
const MAX_ROWS: usize = 24;
/// The tower's rows for each of its sequences.
const PATCHES: [usize; 2] = [13, 6];
/// The tower's rows that a step selects.
const SELECTED: [usize; 2] = [18, 2];

/// The model's weights, from which the expected results are worked out here, without any backend.
struct Weights {
    shared: Vec<f32>,
    table: Vec<f32>,
}

impl Weights {
    fn describe(&self) -> Result<Module> {
        let mut builder = CaseBuilder::new("");
        let shared = builder.dense(DType::Bf16, WIDTH, &self.shared);
        let table = builder.dense(DType::Bf16, WIDTH, &self.table);
        let matmul = Matmul { kind: Kind::Exact, ..Matmul::new(shared) };
        let mut g = builder.graph;

        g.add_graph("tower", |g| {
            let patches = g.input("patches", Rows::Tokens, WIDTH)?;
            let hidden = g.op(ops::MATMUL, [patches], matmul)?;
            g.output("hidden", hidden)?;
            let selected = g.op(ops::SELECT_ROWS, [hidden], ())?;
            g.output("selected", selected)?;

            let per_sequence = g.input("per_sequence", Rows::Sequences, WIDTH)?;
            let doubled = g.op(ops::ADD, [per_sequence, per_sequence], 1.0)?;
            g.output("doubled", doubled)?;
            Ok(())
        })?;

        let ids = g.token_ids();
        let rows = g.input("rows", Rows::Tokens, WIDTH)?;
        let embedded = g.op(ops::EMBED, [ids], Embed { table, scale: 1.0 })?;
        let sum = g.op(ops::ADD, [embedded, rows], 1.0)?;
        let selected = g.op(ops::SELECT_ROWS, [sum], ())?;
        let logits = g.op(ops::MATMUL, [selected], matmul)?;
        g.finish(logits)
    }

    /// Each of these rows times the shared weight.
    fn multiply(&self, rows: &[f32]) -> Vec<f32> {
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        rows.chunks(WIDTH)
            .flat_map(|row| self.shared.chunks(WIDTH).map(move |weights| dot(row, weights)))
            .collect()
    }

    /// The main graph's logits for a token and its row of the input.
    fn logits(&self, token: usize, row: &[f32]) -> Vec<f32> {
        let embedded = rows_of(&self.table, token..token + 1);
        self.multiply(&embedded.iter().zip(row).map(|(a, b)| a + b).collect::<Vec<_>>())
    }
}

pub(crate) fn run(device: &dyn Device) -> Result<Verdict> {
    let mut random = Random::from_name("graphs");
    let weights = Weights {
        shared: random.values(WIDTH * WIDTH, (WIDTH as f32).sqrt().recip()),
        table: random.values(VOCAB * WIDTH, 1.0),
    };
    let module = weights.describe()?;
    let limits = Limits {
        rows: MAX_ROWS,
        outputs: MAX_ROWS,
        spans: 2,
        context: MAX_ROWS,
        blocks: Vec::new(),
        slots: 1,
    };
    let plan = Plan::new(module.clone(), device.abilities(), limits, &PlanOptions::default())?;
    let mut test = Test { program: device.load(plan)?, module, weights, random, worst_error: 0.0 };
    // A GPU records a step the second time that it meets its shape, and replays it the third.
    for _ in 0..3 {
        test.round()?;
    }
    let (error, limit) = (test.worst_error, Tolerance::Compound.limit(device.abilities()));
    if error <= limit {
        Ok(Verdict::Passed { error, limit, digest: 0 })
    } else {
        Ok(Verdict::Inexact { error, limit, place: "a row that passed between two graphs".into() })
    }
}

struct Test {
    program: Box<dyn Program>,
    module: Module,
    weights: Weights,
    random: Random,
    worst_error: f32,
}

impl Test {
    /// Runs the tower once and the main graph twice. The first of those is submitted before the tower is collected.
    fn round(&mut self) -> Result<()> {
        let tower = self.module.find_graph("tower")?;
        let hidden_id = self.module.find_output(tower, "hidden")?;
        let patches = self.random.values(PATCHES.iter().sum::<usize>() * WIDTH, 1.0);
        let per_sequence = self.random.values(PATCHES.len() * WIDTH, 1.0);
        let text_rows = self.random.values(2 * WIDTH, 1.0);
        let hidden = self.weights.multiply(&patches);

        let from_tower = |rows| FeedSource::Output { output: hidden_id, rows };
        let first = self
            .main_batch(9, vec![from_tower(3..8), FeedSource::Host(text_rows.clone()), from_tower(17..19)])?;
        let second = self.main_batch(12, vec![from_tower(0..12)])?;
        self.program.submit(&self.tower_batch(tower, patches, per_sequence.clone())?)?;
        self.program.submit(&first)?;

        let selected = SELECTED.map(|row| rows_of(&hidden, row..row + 1)).concat();
        let doubled = per_sequence.iter().map(|value| 2.0 * value).collect();
        self.expect_results(&[selected, doubled])?;
        self.expect_logits(&[rows_of(&hidden, 3..8), &text_rows, rows_of(&hidden, 17..19)].concat())?;

        // The tower's output must have outlasted a run of the other graph.
        self.program.submit(&second)?;
        self.expect_logits(rows_of(&hidden, 0..12))
    }

    fn tower_batch(&self, tower: GraphId, patches: Vec<f32>, per_sequence: Vec<f32>) -> Result<Batch> {
        let feed = |name, values| -> Result<Feed> {
            Ok(Feed { input: self.module.find_input(tower, name)?, source: FeedSource::Host(values) })
        };
        let read = |name| -> Result<OutputId> { self.module.find_output(tower, name) };
        Ok(Batch {
            graph: tower,
            spans: vec![span(0..PATCHES[0]), span(PATCHES[0]..PATCHES[0] + PATCHES[1])],
            feeds: vec![feed("patches", patches)?, feed("per_sequence", per_sequence)?],
            outputs: SELECTED.iter().map(|&row| Output { row, want: Want::Nothing }).collect(),
            reads: vec![read("selected")?, read("doubled")?],
            ..Batch::default()
        })
    }

    /// A step that wants the logits of all its rows.
    fn main_batch(&self, rows: usize, sources: Vec<FeedSource>) -> Result<Batch> {
        let input = self.module.find_input(GraphId::MAIN, "rows")?;
        Ok(Batch {
            tokens: (0..rows).map(|row| Token::Id(token_at(row) as u32)).collect(),
            spans: vec![span(0..rows)],
            feeds: sources.into_iter().map(|source| Feed { input, source }).collect(),
            outputs: (0..rows).map(|row| Output { row, want: Want::Logits }).collect(),
            ..Batch::default()
        })
    }

    /// Collects a step of the main graph that was fed these rows.
    fn expect_logits(&mut self, fed: &[f32]) -> Result<()> {
        let rows = fed.chunks(WIDTH).enumerate();
        let expected: Vec<_> = rows.map(|(row, fed)| self.weights.logits(token_at(row), fed)).collect();
        self.expect_results(&expected)
    }

    fn expect_results(&mut self, expected: &[Vec<f32>]) -> Result<()> {
        let results = self.program.collect()?;
        ensure!(
            results.len() == expected.len(),
            "a step gave {} results, not {}",
            results.len(),
            expected.len()
        );
        for (result, expected) in results.iter().zip(expected) {
            let (StepResult::Logits(found) | StepResult::Rows(found)) = result else {
                bail!("a step gave {result:?} rather than values");
            };
            ensure!(
                found.len() == expected.len(),
                "a result has {} values, not {}",
                found.len(),
                expected.len()
            );
            let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
            for (found, expected) in found.iter().zip(expected) {
                // `min` turns a NaN into infinity, which no limit allows.
                let error = ((found - expected).abs() / largest).min(f32::INFINITY);
                self.worst_error = self.worst_error.max(error);
            }
        }
        Ok(())
    }
}

fn token_at(row: usize) -> usize {
    (3 * row + 1) % VOCAB
}

fn span(rows: Range<usize>) -> Span {
    Span { rows, ..Span::default() }
}

fn rows_of(values: &[f32], rows: Range<usize>) -> &[f32] {
    &values[rows.start * WIDTH..rows.end * WIDTH]
}
