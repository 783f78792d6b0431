//! Plants faults in a device, and sees the suite find them.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use celer_backend_cpu::{Kernel, Loader, provide};
use celer_conformance::{Level, Options, Outcome, Report};
use celer_core::{
    Abilities, Backend, Batch, Call, Device, DeviceOptions, Op, Plan, Precision, Program, Sampling,
    StepResult, Want, ops, require_device,
};

const UNTESTED: Op<()> = Op { name: "untested", shapes: |(), inputs| Ok(inputs.to_vec()) };

provide!(UNTESTED, "orphan", idle);
provide!(ops::ADD, "idle", idle, -1, |_| Ok(()));
provide!(ops::ADD, "exotic", idle, -2, |_| require_device(false, "a device from the future"));

fn idle(_: &mut Loader, _: &Call) -> Result<Kernel> {
    Ok(Box::new(|_, _, _| {}))
}

fn cpu() -> Box<dyn Device> {
    (Backend::all()[0].open)(&DeviceOptions { precision: Precision::F32, ..DeviceOptions::default() })
        .unwrap()
}

/// The CPU, with a fault on the way into a step or on the way out.
#[derive(Clone, Copy)]
enum Fault {
    Batch(fn(&mut Batch)),
    Logits(fn(&mut [Vec<f32>])),
}

struct Faulty<T>(T, Fault);

impl Device for Faulty<Box<dyn Device>> {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn fingerprint(&self) -> String {
        self.0.fingerprint()
    }

    fn abilities(&self) -> &Abilities {
        self.0.abilities()
    }

    fn free_memory(&self) -> Result<u64> {
        self.0.free_memory()
    }

    fn load(&self, plan: Plan) -> Result<Box<dyn Program>> {
        Ok(Box::new(Faulty(self.0.load(plan)?, self.1)))
    }
}

impl Program for Faulty<Box<dyn Program>> {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let mut batch = batch.clone();
        if let Fault::Batch(corrupt) = self.1 {
            corrupt(&mut batch);
        }
        self.0.submit(&batch)
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        let Fault::Logits(corrupt) = self.1 else { return self.0.collect() };
        let logits = |result| if let StepResult::Logits(row) = result { row } else { panic!("{result:?}") };
        let mut rows: Vec<_> = self.0.collect()?.into_iter().map(logits).collect();
        corrupt(&mut rows);
        Ok(rows.into_iter().map(StepResult::Logits).collect())
    }

    /// It claims more than the CPU can do, so that faults can be planted in warm draws too.
    fn can_sample(&self, sampling: &Sampling) -> bool {
        self.0.can_sample(&Sampling { temperature: 0.0, ..sampling.clone() })
    }
}

fn run(device: &dyn Device, filter: &str) -> Report {
    let options = Options { level: Level::Quick, filter: filter.into(), ..Options::default() };
    celer_conformance::run(device, &*cpu(), &options, |_, _, _| {})
}

#[track_caller]
fn assert_found(filter: &str, fault: Fault, message: &str) {
    assert!(run(&*cpu(), filter).passed());
    let report = run(&Faulty(cpu(), fault), filter);
    assert!(!report.passed() && report.to_string().contains(message), "{report}");
}

/// Moves a value to its neighbour, which is far within any tolerance.
fn nudge(value: &mut f32) {
    *value = value.next_up();
}

#[test]
fn only_wrong_and_unreached_providers_fail() {
    let report = run(&*cpu(), "");
    let providers = |test: fn(&Outcome) -> bool| {
        let mut names: Vec<_> = report
            .outcomes
            .iter()
            .filter(|outcome| test(outcome))
            .map(|outcome| &*outcome.provider)
            .collect();
        names.dedup();
        names
    };
    assert_eq!(providers(Outcome::failed), ["idle", "orphan"], "{report}");
    assert!(providers(Outcome::skipped).contains(&"exotic"), "{report}");
}

#[test]
fn a_filter_that_matches_nothing_does_not_pass() {
    assert!(!run(&*cpu(), "no-such-case").passed());
}

#[test]
fn one_wrong_element_is_found_and_placed() {
    let corrupt = |rows: &mut [Vec<f32>]| rows.iter_mut().skip(32).take(1).for_each(|row| row[5] += 0.01);
    assert_found("rms_norm/96", Fault::Logits(corrupt), "row 32 of");
    let corrupt = |rows: &mut [Vec<f32>]| rows.iter_mut().for_each(|row| row[5] = f32::NAN);
    assert_found("rms_norm/96", Fault::Logits(corrupt), "column 5 (NaN for");
}

#[test]
fn bits_that_depend_on_the_row_count_are_found() {
    let corrupt = |rows: &mut [Vec<f32>]| rows.iter_mut().skip(7).for_each(|row| nudge(&mut row[0]));
    assert_found("rms_norm/96", Fault::Logits(corrupt), "one row has different bits");
}

#[test]
fn bits_that_differ_between_runs_are_found() {
    static LARGE_STEPS: AtomicU32 = AtomicU32::new(0);
    let corrupt = |rows: &mut [Vec<f32>]| {
        if rows.len() > 60 && LARGE_STEPS.fetch_add(1, Ordering::Relaxed) == 0 {
            nudge(&mut rows[60][0]);
        }
    };
    assert_found("rms_norm/96", Fault::Logits(corrupt), "a second run gave other bits");
}

#[test]
fn ignored_copies_and_misread_positions_are_found() {
    for filter in ["attention/2-on-2x128", "delta_rule"] {
        assert_found(filter, Fault::Batch(|batch| batch.copies.clear()), "FAILED");
    }
    let wrap = |batch: &mut Batch| batch.spans.iter_mut().for_each(|span| span.position %= 1 << 16);
    assert_found("rope/ at-131071", Fault::Batch(wrap), "position 1310");
}

#[test]
fn draws_that_ignore_the_temperature_are_found() {
    let chill = |batch: &mut Batch| {
        for output in &mut batch.outputs {
            if let Want::Token(sampling) = &mut output.want {
                sampling.temperature = 0.0;
            }
        }
    };
    assert_found("sampling/draws", Fault::Batch(chill), "is no draw at temperature");
}

#[test]
fn a_panic_fails_its_case_alone() {
    assert_found("rms_norm/96", Fault::Batch(|_| panic!("planted")), "it panicked");
}

/// A device with no kernels at all.
struct Bare(Abilities);

impl Device for Bare {
    fn describe(&self) -> String {
        "bare".into()
    }

    fn fingerprint(&self) -> String {
        self.describe()
    }

    fn abilities(&self) -> &Abilities {
        &self.0
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(0)
    }

    fn load(&self, _: Plan) -> Result<Box<dyn Program>> {
        anyhow::bail!("nothing can be planned for it")
    }
}

#[test]
fn a_missing_kernel_is_a_plain_skip_only_where_it_is_optional() {
    let bare = Bare(Abilities { kernel_sets: &[], ..cpu().abilities().clone() });
    let line = |filter| run(&bare, filter).outcomes[0].to_string();
    assert_eq!(
        line("fused_add_rms_norm/96/sum"),
        "skipped fused_add_rms_norm/96/sum [-]: it is optional, and this backend does without it"
    );
    assert!(line("rms_norm/huge").starts_with("FAILED  rms_norm/huge [-]: this backend has no kernel for"));
}
