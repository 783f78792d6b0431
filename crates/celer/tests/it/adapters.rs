//! Named adapters, each held against a model that was loaded with that adapter alone.

use std::fs;
use std::path::{Path, PathBuf};

use celer::{Device, LoadOptions, Loader, Model, Precision, Request, Speculation};
use celer_checkpoint::{BindOptions, Checkpoint};
use celer_conformance::{SpotCheck, Verdict};
use celer_core::PlanOptions;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::{options, oracle, prompt, tiny};

/// A PEFT adapter with random factors, for every matrix of a checkpoint that has one of `targets` in its name.
struct Adapter {
    name: &'static str,
    rank: usize,
    alpha: f32,
    targets: &'static [&'static str],
}

const REPLY_TOKENS: usize = 24;
const EVERYTHING: Adapter = Adapter { name: "everything", rank: 4, alpha: 6.0, targets: &[""] };
const QUERIES: Adapter = Adapter { name: "queries", rank: 20, alpha: 10.0, targets: &["q_", "v_proj"] };

impl Adapter {
    fn write(&self, model: &Path, test: &str) -> (String, PathBuf) {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("named-adapters").join(test);
        let folder = folder.join(model.file_name().unwrap()).join(self.name);
        fs::create_dir_all(&folder).unwrap();
        let stored = fs::read(model.join("model.safetensors")).unwrap();
        let mut factors = Vec::new();
        for (name, tensor) in SafeTensors::deserialize(&stored).unwrap().iter() {
            let (Some(module), &[rows, cols]) = (name.strip_suffix(".weight"), tensor.shape()) else {
                continue;
            };
            let shapes = match module.ends_with("embed_tokens") {
                true => [("lora_embedding_A", [self.rank, rows]), ("lora_embedding_B", [cols, self.rank])],
                false => [("lora_A.weight", [self.rank, cols]), ("lora_B.weight", [rows, self.rank])],
            };
            for (leaf, shape) in
                shapes.into_iter().filter(|_| self.targets.iter().any(|part| name.contains(part)))
            {
                let name = format!("base_model.model.{module}.{leaf}");
                let seed: usize = name.bytes().map(usize::from).sum();
                let values = (0..shape[0] * shape[1]).map(|at| ((at * at + 977 * seed) as f32).sin() / 12.0);
                factors.push((name, shape, Vec::from_iter(values.flat_map(f32::to_le_bytes))));
            }
        }
        let views = factors
            .iter()
            .map(|(name, shape, bytes)| (name, TensorView::new(Dtype::F32, shape.into(), bytes).unwrap()));
        safetensors::serialize_to_file(views, None, &folder.join("adapter_model.safetensors")).unwrap();
        let config = json!({"peft_type": "LORA", "r": self.rank, "lora_alpha": self.alpha});
        fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();
        (self.name.into(), folder)
    }
}

fn exact() -> LoadOptions {
    let mut options = options();
    options.precision = Precision::F32;
    options
}

fn with_named(model: &Path, adapters: &[(String, PathBuf)], mut options: LoadOptions) -> Model {
    options.adapters = adapters.into();
    Model::load_with(model, options).unwrap()
}

/// The plain handle, and then one for each adapter.
fn handles(model: &Model) -> Vec<Model> {
    [model.clone()]
        .into_iter()
        .chain(model.adapters().map(|name| model.with_adapter(name).unwrap()))
        .collect()
}

fn request(model: &Model) -> Request {
    let mut request = model.prompter().tokens(prompt(0, 60));
    (request.max_tokens, request.logprobs, request.ignore_eos) = (REPLY_TOKENS, Some(2), true);
    request.sampling = celer::SamplingOptions::default();
    request
}

/// Each token of each model's reply, with the log-probability of the next best. The requests are all queued first.
fn replies(models: &[Model]) -> Vec<Vec<(u32, f32)>> {
    let started = Vec::from_iter(models.iter().map(|model| model.generate(request(model)).unwrap()));
    let token = |piece: celer::Piece| Some((piece.token?, piece.logprobs?.top[1].1));
    started.into_iter().map(|reply| reply.filter_map(|piece| token(piece.unwrap())).collect()).collect()
}

fn are_close(ours: &[(u32, f32)], expected: &[(u32, f32)]) -> bool {
    assert_eq!((ours.len(), expected.len()), (REPLY_TOKENS, REPLY_TOKENS));
    ours.iter()
        .zip(expected)
        .all(|(ours, expected)| ours.0 == expected.0 && (ours.1 - expected.1).abs() < 1e-3)
}

fn check_against_each_alone(model: &Path, adapters: &[(String, PathBuf)], options: &LoadOptions) {
    let together = replies(&handles(&with_named(model, adapters, options.clone())));
    let folders = [None].into_iter().chain(adapters.iter().map(|(_, folder)| Some(folder.clone())));
    for (place, folder) in folders.enumerate() {
        let mut options = options.clone();
        options.adapter = folder;
        let alone = replies(&[Model::load_with(model, options).unwrap()]).remove(0);
        assert!(are_close(&together[place], &alone), "{model:?}, {place}: {:?} {alone:?}", together[place]);
        assert!(place == 0 || !are_close(&together[0], &alone), "{model:?}: adapter {place} does nothing");
    }
}

#[test]
fn each_request_gets_what_its_adapter_gives_alone() {
    for case in ["llama", "gemma2", "mixtral", "qwen3_5_moe_text", "deepseek_v3"] {
        let adapters = [EVERYTHING, QUERIES].map(|adapter| adapter.write(&tiny(case), "alone"));
        check_against_each_alone(&tiny(case), &adapters, &exact());
    }
}

#[test]
fn published_adapters_work_over_their_bases_and_over_quantized_ones() {
    let published = |case| [("own".into(), tiny(case).join("adapter"))];
    for case in ["llama_lora", "mlx_qwen3_moe_q4_lora"] {
        check_against_each_alone(&tiny(case), &published(case), &exact());
    }
}

#[test]
fn a_saved_table_or_head_replaces_the_bases_for_its_own_adapter_only() {
    let model = tiny("mixtral");
    let adapters = [EVERYTHING, QUERIES].map(|adapter| adapter.write(&model, "saved"));
    let file = adapters[0].1.join("adapter_model.safetensors");
    let (factors, base) = (fs::read(&file).unwrap(), fs::read(model.join("model.safetensors")).unwrap());
    let base = SafeTensors::deserialize(&base).unwrap();
    let mut tensors = SafeTensors::deserialize(&factors).unwrap().tensors();
    // The two have one shape, so each can stand in for a trained copy of the other.
    for (saved, source) in [("lm_head", "model.embed_tokens"), ("model.embed_tokens", "lm_head")] {
        let source = base.tensor(&format!("{source}.weight")).unwrap();
        tensors.push((format!("base_model.model.{saved}.base_layer.weight"), source));
    }
    safetensors::serialize_to_file(tensors, None, &file).unwrap();
    check_against_each_alone(&model, &adapters, &exact());
}

#[test]
fn a_reply_keeps_its_bits_beside_other_adapters_and_through_drafts_and_preemption() {
    for case in ["llama", "qwen3_5_moe_text"] {
        let adapters = [EVERYTHING, QUERIES].map(|adapter| adapter.write(&tiny(case), "bits"));
        let mut plain = options();
        (plain.prefix_cache, plain.speculation) = (false, None);
        let models = handles(&with_named(&tiny(case), &adapters, plain));
        let alone = Vec::from_iter(models.chunks(1).flat_map(replies));
        assert_eq!(replies(&models), alone, "{case} in one step");

        // Each sequence needs three blocks by its end, and two to begin with.
        let mut crowded = options();
        crowded.context = Some(96);
        let block_bytes =
            32 * Checkpoint::open(tiny(case)).unwrap().summary(None).unwrap().kv_bytes_per_token;
        crowded.kv_memory = (case == "llama").then_some(7 * block_bytes);
        let crowded = handles(&with_named(&tiny(case), &adapters, crowded));
        assert_eq!(replies(&crowded), alone, "{case} with the prefix cache");
        assert_eq!(crowded[0].stats().preemptions > 0, case == "llama");

        let mut drafting = options();
        drafting.speculation = Some(Speculation::PromptLookup);
        assert_eq!(
            replies(&handles(&with_named(&tiny(case), &adapters, drafting))),
            alone,
            "{case} with drafts"
        );
    }
}

#[test]
fn a_prefix_is_shared_only_within_one_adapter() {
    for case in ["llama", "qwen3_5_moe_text"] {
        let adapters = [EVERYTHING, QUERIES].map(|adapter| adapter.write(&tiny(case), "prefix"));
        for model in handles(&with_named(&tiny(case), &adapters, options())) {
            let cached_tokens = || {
                let before = model.stats().cached_tokens;
                let reply = replies(std::slice::from_ref(&model));
                (model.stats().cached_tokens - before, reply)
            };
            let ((first, reply), (second, repeat)) = (cached_tokens(), cached_tokens());
            assert_eq!((first, second), (0, 32), "{case}");
            assert_eq!(reply, repeat, "{case}");
        }
    }
}

#[test]
fn an_adapter_for_every_request_stays_beneath_the_named_ones() {
    let model = tiny("llama");
    let [first, second] = [EVERYTHING, QUERIES].map(|adapter| adapter.write(&model, "beneath"));
    let both = |beneath: &(String, PathBuf), named: &(String, PathBuf)| {
        let mut options = exact();
        options.adapter = Some(beneath.1.clone());
        replies(&handles(&with_named(&model, std::slice::from_ref(named), options)))
    };
    let (one_way, other_way) = (both(&first, &second), both(&second, &first));
    assert!(are_close(&one_way[1], &other_way[1]));
    assert!(!are_close(&one_way[0], &one_way[1]) && !are_close(&other_way[0], &other_way[1]));
}

#[test]
fn a_text_is_embedded_through_its_handles_adapter() {
    const TEXTS: [&str; 3] = ["the wheel", "a", "a wheel a wheel"];
    let model = oracle().join("pooled/bert");
    let adapter = Adapter { name: "attention", rank: 4, alpha: 40.0, targets: &["query", "value"] };
    let adapter = adapter.write(&model, "embedded");
    let mut alone = exact();
    alone.adapter = Some(adapter.1.clone());
    let expected = Model::load_with(&model, alone).unwrap().embed(&TEXTS).unwrap().concat();
    let distances = handles(&with_named(&model, &[adapter], exact())).into_iter().map(|handle| {
        handle.embed(&TEXTS).unwrap().concat().iter().zip(&expected).map(|(a, b)| (a - b).abs()).sum::<f32>()
    });
    let distances = Vec::from_iter(distances);
    assert!(distances[0] > 1e-2 && distances[1] < 1e-4, "{distances:?}");
}

#[test]
fn the_check_at_first_use_reaches_the_adapters_kernels() {
    let (model, mut options) = (tiny("deepseek_v3"), options());
    options.adapters = [EVERYTHING, QUERIES].map(|adapter| adapter.write(&model, "checked")).into();
    let checkpoint = Checkpoint::open(&model).unwrap();
    let mut module = checkpoint.describe().unwrap();
    let adapters = options.adapters.iter().map(|(_, folder)| folder.clone()).collect();
    checkpoint.bind(&mut module, &BindOptions { adapters, ..BindOptions::default() }).unwrap();

    let (device, reference) = (Device::choose(&options).unwrap(), Device::reference(&options).unwrap());
    let plan = Loader::open_on(&device, &model, options).unwrap().plan().unwrap();
    let planning = PlanOptions::default();
    let check = SpotCheck::new(&module, &plan, &planning).unwrap();
    assert!(["adapt ", "adapter_matmul ", "adapter_matrices "].iter().all(|op| check.subject().contains(op)));
    let report = check.run(device.as_ref(), reference.as_ref()).unwrap();
    let all_reached = report.outcomes.iter().all(|outcome| outcome.verdict != Verdict::Unreached);
    assert!(report.passed() && all_reached, "{report}");
}

#[test]
fn a_named_adapters_template_and_end_token_are_its_own() {
    let adapters = [EVERYTHING, QUERIES].map(|adapter| adapter.write(&tiny("llama"), "template"));
    fs::write(adapters[0].1.join("chat_template.jinja"), "own").unwrap();
    fs::write(adapters[0].1.join("tokenizer_config.json"), r#"{"eos_token": "<|im_start|>"}"#).unwrap();
    let own = handles(&with_named(&tiny("llama"), &adapters, options())).into_iter().map(|model| {
        let prompter = model.prompter();
        let source = prompter.template.as_ref().unwrap().source(false).unwrap();
        (source == "own", prompter.end_tokens.contains(&prompter.tokenizer.token_id("<|im_start|>").unwrap()))
    });
    assert_eq!(Vec::from_iter(own), [(false, false), (true, true), (false, false)]);
}

#[test]
fn bad_names_and_bad_adapters_are_refused() {
    let model = tiny("llama");
    let (_, folder) = QUERIES.write(&model, "refused");
    let refusal = |adapters: &[(&str, &Path)]| {
        let mut options = options();
        options.adapters = adapters.iter().map(|&(name, folder)| (name.into(), folder.into())).collect();
        format!("{:#}", Model::load_with(&model, options).err().unwrap())
    };
    assert!(refusal(&[("a", &folder), ("a", &folder)]).contains("two adapters are named `a`"));
    assert!(refusal(&[("", &folder)]).contains("needs a name"));
    assert!(refusal(&[("a", &folder), ("b", Path::new("nowhere"))]).contains("the adapter nowhere"));
    let loaded = with_named(&model, &[("a".into(), folder.clone())], options());
    assert!(
        loaded.with_adapter("b").err().unwrap().to_string().contains("named `b`; it was loaded with `a`")
    );
    drop(loaded);

    let file = folder.join("adapter_model.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    *bytes.last_chunk_mut().unwrap() = f32::NAN.to_le_bytes();
    fs::write(file, bytes).unwrap();
    assert!(refusal(&[("a", &folder)]).contains("not finite"));
}
