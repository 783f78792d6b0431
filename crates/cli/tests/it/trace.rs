//! `logit-trace`: its rows, its dump and its comparison.

use safetensors::SafeTensors;

use crate::fixture::Place;

/// What version 1 of the format holds for [`TRACE`].
const SAMPLE: &str = include_str!("../samples/trace-v1.tsv");
const TRACE: &str = "logit-trace -m model --ids 5,80,200,7 --top-k 3 --precision f32";

#[test]
fn a_trace_keeps_the_format_of_the_sample() {
    let trace = Place::with("llama").run(TRACE).ok();
    assert_eq!(trace.lines().count(), SAMPLE.lines().count());
    let fields = |text: &str| {
        let lines = text.lines().filter(|line| !line.starts_with("# device\t"));
        lines.flat_map(|line| line.split(['\t', ','])).map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(fields(&trace).len(), fields(SAMPLE).len());
    for (ours, kept) in fields(&trace).iter().zip(fields(SAMPLE)) {
        match ours.parse::<f64>() {
            Ok(value) => {
                assert!((value - kept.parse::<f64>().unwrap()).abs() < 1e-3 && ours.len() == kept.len())
            }
            Err(_) => assert_eq!(*ours, kept),
        }
    }
}

#[test]
fn a_dump_holds_the_reference_logits() {
    let place = Place::with("llama");
    let words = |name, tensor| {
        let bytes = place.read(name);
        let view = SafeTensors::deserialize(&bytes).unwrap().tensor(tensor).unwrap();
        (view.shape().to_vec(), view.data().as_chunks::<4>().0.to_vec())
    };
    let ids: Vec<_> = words("model/expected.safetensors", "tokens")
        .1
        .into_iter()
        .map(|id| u32::from_le_bytes(id).to_string())
        .collect();
    place
        .run(&format!("logit-trace -m model --precision f32 --width 5 --dump d --ids {}", ids.join(",")))
        .ok();
    let ours = words("d", "logits");
    let expected = words("model/expected.safetensors", "logits");
    assert_eq!(ours.0, expected.0);
    assert!(
        ours.1
            .iter()
            .zip(expected.1)
            .all(|(&a, b)| (f32::from_le_bytes(a) - f32::from_le_bytes(b)).abs() < 1e-3)
    );
    assert!(place.run("logit-trace --compare model/expected.safetensors d").ok().contains("0 of 47 (0.00%)"));
}

#[test]
fn a_text_traces_alike_at_any_width_and_however_it_was_saved() {
    let place = Place::with("llama");
    let text = "One line.\nAnd another, é.\n";
    place.write("clean", text);
    let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    place.write("utf8", &saved);
    place.write("utf16", saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let clean = place.run("logit-trace -m model --text clean").ok();
    assert_eq!(place.run("logit-trace -m model --text utf8 --width 1").ok(), clean);
    assert_eq!(place.run("logit-trace -m model --text utf16 --width 8").ok(), clean);

    place.write("long", "#".repeat(300));
    place.run("logit-trace -m model --text long").fails(1, &["300 tokens", "256", "--max-tokens"]);
    assert!(place.run("logit-trace -m model --text long --max-tokens 9").ok().contains("# tokens\t9\n"));
    place.run("logit-trace -m model --ids 1,320").fails(1, &["320", "vocabulary"]);
}

#[test]
fn a_comparison_gives_disagreement_distance_and_perplexity() {
    let place = Place::with("llama");
    place.write("a", "0\t0\t9\t1.0\t1,2\t5.0,1.0\n0\t1\t8\t3.0\t3,4\t2.0,1.5\n");
    place.write(
        "b",
        "\u{feff}# celer_trace\t1\r\n0\t0\t9\t2.0\t\"1,2\"\t\"4.0,1.0\"\r0\t1\t8\t4.0\t4,7\t2.0,1.0\r\n",
    );
    assert_eq!(
        place.run("logit-trace --compare a b").ok(),
        "positions           2\n\
         top-1 disagreement  1 of 2 (50.00%)\n  where decided     0 of 1 (0.00%)\n\
         logit distance      mean 0.500000, max 1.000000\n\
         perplexity          7.3891 to 20.0855 (+171.828%)\n"
    );
    place.write("sample", SAMPLE);
    assert!(place.run("logit-trace --compare sample sample").ok().starts_with("positions           3\n"));
    place.run("logit-trace --compare a sample").fails(2, &["different tokens"]);
    place.write("newer", SAMPLE.replace("celer_trace\t1", "celer_trace\t2"));
    place.run("logit-trace --compare sample newer").fails(1, &["newer", "version 2"]);
    place.write("cut", &SAMPLE[..SAMPLE.len() - 15]);
    place.run("logit-trace --compare sample cut").fails(1, &["cut", "line 8"]);
}
