//! `bench`: its figures and its log.

use crate::fixture::{Place, Run, keys};

/// A log in version 1 of the format.
const SAMPLE: &str = include_str!("../samples/bench-v1.csv");
const SHAPE: &str = "--pp 12 --tg 5 --batch 3 --runs 2";

#[test]
fn a_bare_config_gives_every_figure_and_a_profile() {
    let place = Place::with("llama");
    place.write("bare/shape.json", place.read("model/config.json"));
    let run =
        place.run(&format!("bench -m bare/shape.json --synthetic --quantize 4 {SHAPE} --json --profile"));
    // Three layers in each of five steps.
    let decode = run.stderr.split("\ndecode").nth(1).unwrap();
    let attention = decode.lines().find(|line| line.starts_with("attention")).unwrap();
    assert_eq!(attention.split_whitespace().nth(1), Some("15"));

    let figures = run.json();
    let names =
        ["prefill_tok_s", "decode_tok_s", "decode_gb_s", "load_s", "peak_host_bytes", "peak_device_bytes"];
    assert_eq!(keys(&figures), names);
    assert!(names[..5].iter().all(|&name| figures[name].as_f64() > Some(0.0)), "{figures}");
    // A step of three tokens reads each projection once, at 4.5 bits a weight.
    let step_bytes =
        3e9 * figures["decode_gb_s"].as_f64().unwrap() / figures["decode_tok_s"].as_f64().unwrap();
    let weights = 3.0 * 128.0 * (2.0 * 128.0 + 2.0 * 64.0 + 3.0 * 192.0) + 320.0 * 128.0;
    assert!((step_bytes - weights * 4.5 / 8.0).abs() < 1.0, "{step_bytes}");
}

#[test]
fn rows_are_appended_to_a_log_however_it_was_saved() {
    let place = Place::with("llama");
    let name = "=SUM(1,\"2\")";
    place.copy("llama", name);
    let resaved = format!("\u{feff}{}", SAMPLE.trim_end().replace('\n', "\r\n"));
    for (before, rows) in [("", 2), (SAMPLE, 3), (&resaved, 3)] {
        place.write("log.csv", before);
        Run::of(place.command(&format!("bench {SHAPE} --csv log.csv --temp 0.7")).args(["-m", name])).ok();
        let log = String::from_utf8(place.read("log.csv")).unwrap();
        assert!(
            log.starts_with(before) && log.lines().next().unwrap().ends_with(SAMPLE.lines().next().unwrap())
        );

        let records: Vec<_> =
            csv::Reader::from_reader(log.as_bytes()).records().map(Result::unwrap).collect();
        let last: Vec<_> = records[rows - 1].iter().collect();
        assert_eq!((records.len(), &last[..5]), (rows, &["1", "'=SUM(1,\"2\")", "12", "5", "3"][..]));
        assert!(last[19].contains("temperature: 0.7"), "{last:?}");
    }
}

#[test]
fn another_kind_of_file_is_left_alone() {
    let place = Place::with("llama");
    place.write("other.csv", "name,age\n");
    place.run(&format!("bench -m model {SHAPE} --csv other.csv")).fails(1, &["other.csv", "other columns"]);
    assert_eq!(place.read("other.csv"), b"name,age\n");
}

#[test]
fn the_shape_must_fit_the_context() {
    let place = Place::with("llama");
    place.run("bench -m model --pp 20 --tg 12 --runs 1 --ctx-size 32").ok();
    place.run("bench -m model --pp 20 --tg 13 --ctx-size 32").fails(1, &["33 tokens", "context of 32"]);
}
