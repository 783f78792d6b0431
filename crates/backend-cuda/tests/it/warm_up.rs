//! A program that has been warmed up never compiles again, whatever its steps.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail, ensure};
use celer_conformance::{Level, Options};
use celer_core::{
    Abilities, BATCH_INVARIANT_ROWS, BLOCK_TOKENS, Batch, Device, DeviceOptions, KernelChoice, Limits,
    Output, Plan, Program, Sampling, Span, Token, Want,
};
use celer_gpu_kernels::{Gpu, StepShape};

use crate::idle::{Counting, Idle};

const ROWS: usize = 700;
const SEQUENCES: usize = 80;
const STEPS: usize = 400;

/// Borrows the first plan of a conformance case, to warm it up and run steps of random shapes through it.
struct Probe {
    gpu: Gpu,
    compiled: Arc<AtomicUsize>,
    outcome: OnceLock<Result<()>>,
}

impl Probe {
    fn check(&self, mut plan: Plan) -> Result<()> {
        // Nothing runs, so it does not matter that the plan's scratch memory is too small for these.
        plan.limits =
            Limits { rows: ROWS, outputs: SEQUENCES, spans: SEQUENCES, context: ROWS, ..plan.limits };
        let pools = plan.limits.blocks.len();
        let choices: &[_] = if plan.deterministic {
            &[KernelChoice::Prefill, KernelChoice::Decode]
        } else {
            &[KernelChoice::BySize]
        };
        let mut program = self.gpu.load(plan)?;
        program.warm_up()?;
        let compiled = self.compiled.load(Ordering::Relaxed);

        let mut random = Random(1);
        for &choice in choices.iter().cycle().take(STEPS) {
            let batch = random.batch(choice, pools);
            program.submit(&batch)?;
            program.collect()?;
            let is_ready = self.compiled.load(Ordering::Relaxed) == compiled;
            ensure!(is_ready, "a kernel was missing for {:?}", StepShape::of(&batch));
        }
        Ok(())
    }
}

impl Device for Probe {
    fn describe(&self) -> String {
        self.gpu.describe()
    }
    fn fingerprint(&self) -> String {
        self.gpu.fingerprint()
    }
    fn abilities(&self) -> &Abilities {
        self.gpu.abilities()
    }
    fn free_memory(&self) -> Result<u64> {
        self.gpu.free_memory()
    }
    fn load(&self, plan: Plan) -> Result<Box<dyn Program>> {
        self.outcome.get_or_init(|| self.check(plan));
        bail!("the case itself is of no interest")
    }
}

/// A linear congruential generator, with Knuth's multiplier.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> u32::BITS) as usize % bound
    }

    /// A count up to `max`. Small ones are the likeliest, because that is where the buckets are narrow.
    fn count(&mut self, max: usize) -> usize {
        let bound = 1 << self.below(max.ilog2() as usize + 2);
        self.below(bound.min(max) + 1)
    }

    fn batch(&mut self, kernel_choice: KernelChoice, pools: usize) -> Batch {
        let mut lengths = vec![1; self.count(SEQUENCES - BATCH_INVARIANT_ROWS)];
        let longest =
            if kernel_choice == KernelChoice::Decode { BATCH_INVARIANT_ROWS } else { ROWS - SEQUENCES };
        lengths.push(self.count(longest).max(1));

        let mut batch = Batch { kernel_choice, ..Batch::default() };
        for length in lengths {
            let rows = batch.tokens.len()..batch.tokens.len() + length;
            batch.tokens.resize(rows.end, Token::Id(0));
            let tables = vec![vec![0; length.div_ceil(BLOCK_TOKENS)]; pools];
            batch.spans.push(Span { rows, tables, ..Span::default() });
        }
        let sampling = Sampling {
            temperature: self.below(2) as f32,
            top_k: self.below(2) as u32,
            top_p: [0.5, 1.0][self.below(2)],
            ..Sampling::GREEDY
        };
        for row in 0..self.count(SEQUENCES).min(batch.tokens.len()) {
            batch.outputs.push(Output { row, want: Want::Token(sampling.clone()) });
        }
        batch
    }
}

#[test]
fn no_step_compiles_after_a_warm_up() {
    for case in ["model/plain", "model/experts", "deterministic/plain"] {
        let device = |compiled| {
            let options = DeviceOptions::default();
            celer_backend_cuda::device_with_compiler(Idle::default(), Counting(compiled), true, &options)
        };
        let compiled = Arc::<AtomicUsize>::default();
        let probe = Probe { gpu: device(compiled.clone()), compiled, outcome: OnceLock::new() };
        let options = Options { level: Level::Quick, filter: case.into(), jobs: 1 };
        celer_conformance::run(&probe, &device(Arc::default()), &options, |_, _, _| {});
        probe.outcome.into_inner().expect("the case was planned").unwrap();
    }
}
