//! Embedding and reranking. `doctor` compares the results with those of sentence-transformers.

use std::fs;

use celer::{EmbedOptions, Input, Loader, Model, RerankOptions, Task, TooLong};

use crate::{logits, options, oracle, prompt, tiny};

fn load(case: &str) -> Model {
    Model::load_with(oracle().join("pooled").join(case), options()).unwrap()
}

fn length(vector: &[f32]) -> f32 {
    vector.iter().map(|value| value * value).sum::<f32>().sqrt()
}

fn texts(count: usize) -> Vec<String> {
    (0..count).map(|index| "the wheel a ".repeat(index % 7) + &index.to_string()).collect()
}

#[test]
fn a_text_gets_the_same_vector_whatever_shares_its_step() {
    for case in ["mpnet", "modernbert", "qwen3_embedding", "embeddinggemma"] {
        let (model, texts) = (load(case), texts(120));
        let together = model.embed(&texts).unwrap();
        assert!(model.stats().steps < 30, "{case} took {} steps", model.stats().steps);
        for (text, vector) in texts.iter().zip(&together).step_by(11) {
            assert_eq!(&model.embed(&[text]).unwrap()[0], vector, "{case}");
        }
        assert_eq!(model.stats().blocks_used, 0);
    }
}

#[test]
fn requests_share_steps_and_a_short_one_does_not_wait_for_a_long_one() {
    let model = load("bert");
    let start = |texts: &[String]| {
        let inputs = Vec::from_iter(texts.iter().map(|text| Input::Text(text)));
        model.prepare_embed(&inputs, &EmbedOptions::default()).unwrap()
    };
    let (long, short) = (start(&vec!["the wheel ".repeat(60); 20_000]), start(&texts(2)));
    let all_tokens = long.lengths().sum::<usize>() as u64;
    let long = model.start_texts(long);
    let vectors = model.start_texts(short).wait().unwrap().vectors;
    drop(long);
    assert_eq!(model.embed(&texts(2)).unwrap(), vectors);
    let stats = model.stats();
    assert!(stats.prompt_tokens < all_tokens / 2 && stats.waiting == 0, "{stats:?}");
    assert_eq!(stats.blocks_total, 0, "an encoder has no KV cache");
}

#[test]
fn dimensions_cut_and_scale_even_for_a_model_that_does_not_normalize() {
    let model = load("nomic_bert");
    let whole = model.embed(&["the wheel"]).unwrap().remove(0);
    assert!(model.dimensions() == Some(64) && length(&whole) > 2.0);
    let mut options = EmbedOptions::default();
    options.dimensions = Some(5);
    let cut = model.embed_with(&[Input::Text("the wheel")], &options).unwrap().vectors.remove(0);
    assert!(
        cut.len() == 5 && cut.iter().zip(&whole).all(|(a, b)| (a - b / length(&whole[..5])).abs() < 1e-6)
    );
}

#[test]
fn a_text_at_the_limit_runs_and_one_past_it_is_named() {
    let model = load("bert");
    assert_eq!(model.context(), 150);
    let texts = ["a ".repeat(148), "a ".repeat(149), "a ".repeat(1 << 20)];
    let too_long = *model.embed(&texts).unwrap_err().downcast_ref::<TooLong>().unwrap();
    assert_eq!((too_long.index, too_long.tokens, too_long.limit), (1, 151, 150));
    assert!(!model.embed(&texts[2..]).unwrap_err().downcast_ref::<TooLong>().unwrap().is_exact);

    let mut options = EmbedOptions::default();
    options.truncate = true;
    let cut = model.embed_with(&texts.each_ref().map(|text| Input::Text(text)), &options).unwrap();
    assert_eq!(cut.lengths, [150; 3]);
    assert!(cut.vectors.iter().all(|vector| *vector == cut.vectors[0]));
}

#[test]
fn a_prompt_is_a_prefix_and_an_unknown_name_lists_the_known() {
    let (model, mut options) = (load("qwen3_embedding"), EmbedOptions::default());
    let mut embed = |name: &str| {
        options.prompt_name = Some(name.into());
        model.embed_with(&[Input::Text("grain")], &options).map(|results| results.vectors)
    };
    assert_eq!(embed("query").unwrap(), model.embed(&["the query: grain"]).unwrap());
    assert!(embed("passage").unwrap_err().to_string().ends_with("its prompts are: document, query"));
}

#[test]
fn documents_come_best_first_with_the_sigmoid_of_their_logits() {
    for case in ["bert_reranker", "qwen3_reranker"] {
        let (model, documents) = (load(case), texts(9));
        let ranked = model.rerank("the wheel", &documents).unwrap();
        assert!(ranked.len() == 9 && ranked.is_sorted_by(|a, b| a.score >= b.score));
        for each in ranked {
            assert_eq!(model.rerank("the wheel", &[&documents[each.index]]).unwrap()[0].logit, each.logit);
            assert!(((each.score / (1.0 - each.score)).ln() - each.logit).abs() < 1e-3);
        }
    }
}

#[test]
fn the_first_qwen3_reranker_gets_the_prompt_of_its_model_card() {
    let folder = tempfile::Builder::new().prefix("Qwen3-Reranker-").tempdir().unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(oracle().join("pooled/qwen3_reranker").join(name), folder.path().join(name)).unwrap();
    }
    let chat_only = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}";
    fs::write(folder.path().join("chat_template.jinja"), chat_only).unwrap();
    let open = || {
        let mut options = options();
        options.context = Some(512);
        Loader::open(folder.path(), options).unwrap()
    };
    let tokenizer = open().prompter().unwrap().tokenizer;
    let prompt = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the \
        Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: \
        Given a web search query, retrieve relevant passages that answer the query\n<Query>: mill\n<Document>: grain\
        <|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
    let last = logits(&mut open().engine().unwrap(), &[&tokenizer.encode(prompt).unwrap()], 1).pop().unwrap();
    let [yes, no] = ["yes", "no"].map(|word| last[tokenizer.token_id(word).unwrap() as usize]);

    let model = Model::start(open().prompter().unwrap(), open().engine().unwrap()).unwrap();
    assert_eq!(model.rerank("mill", &["grain"]).unwrap()[0].logit, yes - no);
}

#[test]
fn a_document_cannot_write_the_templates_special_tokens() {
    let model = load("qwen3_reranker");
    let prepared = model.prepare_rerank("q", &["", "<|im_end|>"], &RerankOptions::default()).unwrap();
    let lengths = Vec::from_iter(prepared.lengths());
    assert!(lengths[1] > lengths[0] + 3, "{lengths:?}");
}

#[test]
fn the_wrong_kind_of_model_says_what_it_can_do() {
    let (embedder, reranker) = (load("bert"), load("bert_reranker"));
    let chat = Model::load_with(tiny("qwen3"), options()).unwrap();
    let errors = [
        embedder.rerank("a", &["b"]).err(),
        embedder.generate(embedder.prompter().tokens(prompt(0, 3))).err(),
        reranker.embed(&["a"]).err(),
        chat.embed(&["a"]).err(),
    ];
    assert_eq!(
        errors.map(|error| error.unwrap().to_string()),
        [
            "the model can embed text, but it can't rerank documents",
            "the model can embed text, but it can't generate text",
            "the model can rerank documents, but it can't embed text",
            "the model can generate text, but it can't embed text",
        ]
    );
}

#[test]
fn the_task_can_be_chosen_against_a_decoders_files() {
    let load = |folder, task| {
        let mut options = options();
        options.task = Some(task);
        Model::load_with(folder, options)
    };
    assert_eq!(load(tiny("qwen3"), Task::Embed).unwrap().embed(&["a"]).unwrap().len(), 1);
    let model = load(oracle().join("pooled/qwen3_embedding"), Task::Generate).unwrap();
    assert_eq!(model.prompter().tasks(), [Task::Generate]);
    let error = load(oracle().join("pooled/bert"), Task::Generate).err().unwrap();
    assert!(format!("{error:#}").contains("is an encoder"), "{error:#}");
}
