//! The number of threads, which follows the quota and never changes a result.

use std::thread::available_parallelism;

use celer_conformance::{Level, Options, Verdict};
use celer_core::{Backend, DeviceOptions, Precision};

use crate::open;

#[test]
fn threads_are_capped_at_what_the_process_may_use() {
    let allowed = available_parallelism().unwrap().get();
    let description = open(None, Precision::Fast, allowed + 40).describe();
    assert!(description.contains(&format!(", {allowed} thread")), "{description}");
}

#[test]
fn zero_threads_are_refused() {
    let options = DeviceOptions { threads: Some(0), ..DeviceOptions::default() };
    let error = (Backend::all()[0].open)(&options).err().unwrap();
    assert!(error.to_string().contains("at least one thread"), "{error}");
}

#[test]
fn one_thread_and_all_give_the_same_digests() {
    let reference = open(None, Precision::F32, 1);
    let digests = |threads| {
        let options = Options { level: Level::Quick, ..Options::default() };
        let report = celer_conformance::run(
            &*open(None, Precision::Fast, threads),
            &*reference,
            &options,
            |_, _, _| {},
        );
        assert!(report.passed(), "{report}");
        let ran = report.outcomes.into_iter().filter_map(|outcome| match outcome.verdict {
            Verdict::Passed { digest, .. } => Some((outcome.case, outcome.provider, digest)),
            _ => None,
        });
        ran.collect::<Vec<_>>()
    };
    for (one, all) in digests(1).iter().zip(digests(usize::MAX)) {
        assert_eq!(*one, all);
    }
}
