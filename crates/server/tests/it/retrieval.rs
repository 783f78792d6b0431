//! The routes that embed and rerank.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::client::{each, list, with};
use crate::fixture::{GENERATING, Running, asking_at, load};

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";

fn serving(case: &str) -> Running {
    Running::of(load(&format!("../pooled/{case}"), |options| options.context = None))
}

fn floats(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn vectors(server: &Running, body: Value) -> Vec<Vec<f32>> {
    each(list(&server.post(EMBEDDINGS, &body)["data"]), "/embedding").iter().map(floats).collect()
}

#[track_caller]
fn refuses(server: &Running, path: &str, body: Value, words: &str) {
    let error = &server.call(path, &body).answer().json(400)["error"];
    assert!(error["message"].as_str().unwrap().contains(words), "{words} in {error}");
}

#[test]
fn every_form_of_input_gives_the_librarys_vectors() {
    let server = serving("bert");
    let texts = ["The wheel", "", "a 🙂"];
    let expected = server.model().embed(&texts).unwrap();
    let ids = texts.map(|text| server.model().prompter().tokenizer.encode_with_specials(text).unwrap());
    assert_eq!(vectors(&server, json!({"input": texts})), expected);
    assert_eq!(vectors(&server, json!({"input": ids})), expected);
    assert_eq!(vectors(&server, json!({"input": texts[0]})), expected[..1]);
    assert_eq!(vectors(&server, json!({"input": ids[0]})), expected[..1]);

    let answer = server.post(EMBEDDINGS, &json!({"input": texts, "encoding_format": "base64"}));
    let tokens = ids.concat().len();
    assert_eq!(answer["usage"], json!({"prompt_tokens": tokens, "total_tokens": tokens}));
    assert_eq!((&answer["object"], &answer["model"]), (&json!("list"), &json!("owner/tiny")));
    let last = &answer["data"][2];
    assert_eq!((&last["object"], &last["index"]), (&json!("embedding"), &json!(2)));
    let bytes = BASE64_STANDARD.decode(last["embedding"].as_str().unwrap()).unwrap();
    assert_eq!(Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)), expected[2]);

    let rows = server.post("/embedding", &json!({"content": texts}));
    assert_eq!((floats(&rows[2]["embedding"][0]), &rows[2]["index"]), (expected[2].clone(), &json!(2)));
    assert_eq!(server.metric("request_memory_bytes"), 0.0);
}

#[test]
fn options_reach_the_model() {
    let server = serving("modernbert");
    let prompted = vectors(&server, json!({"input": "grain", "prompt_name": "query"}));
    assert_eq!(prompted, vectors(&server, json!({"input": "the query: grain"})));
    let short = vectors(&server, json!({"input": "grain", "dimensions": 1})).concat();
    assert!(short == [1.0] || short == [-1.0]);
    assert_eq!(vectors(&server, json!({"input": vec!["a"; 2048], "dimensions": 2})).len(), 2048);
    let cut = server.post(EMBEDDINGS, &json!({"input": "a ".repeat(999), "truncate": true}));
    assert_eq!(cut["usage"]["prompt_tokens"], 160);
    let unscaled = server.post("/embedding", &json!({"content": "grain", "embd_normalize": -1}));
    assert!(floats(&unscaled[0]["embedding"][0]).iter().any(|value| value.abs() > 1.0));
}

#[test]
fn bad_inputs_are_refused_by_name() {
    let server = serving("bert");
    for (fault, words) in [
        (json!({"input": null}), "`input` is missing"),
        (json!({"input": []}), "`input` is empty"),
        (json!({"input": ["a", []]}), "`input[1]` must be a string or a list of token ids"),
        (json!({"input": ["a", 5]}), "`input[1]` must be"),
        (json!({"input": [5, "a"]}), "`input[1]` must be a token id"),
        (
            json!({"input": [[5], [6, 320]]}),
            "`input[1][1]` must be a token id below the vocabulary's size of 320",
        ),
        (json!({"input": [-1]}), "`input[0]` must be a token id"),
        (json!({"input": vec!["a"; 2049]}), "over the limit of 2048"),
        (json!({"input": ["a", "a ".repeat(149)]}), "input 1 has 151 tokens, over the model's limit of 150"),
        (json!({"input": [vec![5; 151]]}), "input 0 has 151 tokens, over the model's limit of 150"),
        (json!({"dimensions": 0}), "`dimensions` must be from 1 to 64"),
        (json!({"dimensions": 65}), "`dimensions` must be from 1 to 64"),
        (json!({"encoding_format": "int8"}), "one of float, base64"),
        (json!({"prompt_name": "other"}), "no prompt named \"other\""),
        (json!({"truncate_prompt_tokens": 5}), "not supported"),
    ] {
        refuses(&server, EMBEDDINGS, with(&json!({"input": "a"}), fault), words);
    }
}

#[test]
fn a_ranking_has_the_shape_of_jina_and_of_cohere() {
    let server = serving("bert_reranker");
    let documents = ["the wheel", "a \"boat\"\n", "grain", "the mill"];
    let expected = server.model().rerank("the river", &documents).unwrap();
    let body = json!({"query": "the river", "documents": documents, "top_n": 3});
    for (path, has_documents) in [(RERANK, true), ("/rerank", true), ("/v2/rerank", false)] {
        let answer = server.post(path, &body);
        let results = expected[..3].iter().map(|ranked| {
            let result = json!({"index": ranked.index, "relevance_score": ranked.score});
            let document = json!({"document": {"text": documents[ranked.index]}});
            if has_documents { with(&result, document) } else { result }
        });
        assert_eq!(
            each(list(&answer["results"]), "/index"),
            each(&Vec::from_iter(results.clone()), "/index")
        );
        assert_eq!(each(list(&answer["results"]), "/document"), each(&Vec::from_iter(results), "/document"));
        assert_eq!(answer["results"][0]["relevance_score"].as_f64().unwrap() as f32, expected[0].score);
        assert!(answer["usage"]["total_tokens"].as_u64().unwrap() > 4 * 3);
    }
    let objects =
        json!({"documents": documents.map(|text| json!({"text": text})), "return_documents": false});
    assert_eq!(
        server.post(RERANK, &with(&body, objects))["results"],
        server.post("/v2/rerank", &body)["results"]
    );

    let long = with(&body, json!({"documents": ["a", "a ".repeat(200)]}));
    refuses(&server, RERANK, long.clone(), "document 1 has 205 tokens, over the model's limit of 160");
    server.post(RERANK, &with(&long, json!({"truncate": true})));
    assert_eq!(
        server.post(RERANK, &with(&long, json!({"max_tokens_per_doc": 1})))["usage"]["total_tokens"],
        12
    );
    refuses(&server, RERANK, with(&body, json!({"documents": []})), "`documents` is empty");
    refuses(
        &server,
        RERANK,
        with(&body, json!({"documents": [{"image": "a"}]})),
        "`documents[0].text` is missing",
    );
    refuses(&server, RERANK, with(&body, json!({"query": null})), "`query` is missing");
}

#[test]
fn a_route_for_another_kind_of_model_names_the_right_one() {
    let embedder = serving("bert");
    for path in GENERATING {
        let words = "the model can embed text, but it can't generate text; use /v1/embeddings";
        refuses(&embedder, path, asking_at(path, "Hi", 2), words);
    }
    refuses(&embedder, RERANK, json!({}), "use /v1/embeddings");
    refuses(&serving("bert_reranker"), EMBEDDINGS, json!({"input": "a"}), "use /v1/rerank");
    refuses(&Running::tiny(), EMBEDDINGS, json!({"input": "a"}), "the model can generate text");
}
