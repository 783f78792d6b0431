//! Pictures through the library. On the CPU, nothing that saves work may change a bit of a reply about one.

use std::fs;
use std::path::{Path, PathBuf};

use celer::serde_json::json;
use celer::{
    BadImage, Conversation, Image, ImageAccess, LoadOptions, Message, Model, Piece, Precision, Quantization,
    Speculation,
};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{options, oracle};

/// With tiles, with M-RoPE and several levels, with recurrent state, with both kinds of mask that look ahead, and with
/// tokens between a picture's rows.
const KINDS: [&str; 6] = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3"];

fn vision(name: &str) -> PathBuf {
    oracle().join("vision").join(name)
}

fn load(case: &str, change: impl FnOnce(&mut LoadOptions)) -> Model {
    let mut options = options();
    change(&mut options);
    Model::load_with(vision(case), options).unwrap()
}

fn asking(pictures: &[&str]) -> Conversation {
    let open = |name: &&str| Image::open(vision("pictures").join(name)).unwrap();
    let mut conversation = Conversation::default();
    conversation.push_with_images(
        "user",
        "What is in these, and in those?",
        &Vec::from_iter(pictures.iter().map(open)),
    );
    conversation
}

/// Starts all the conversations before it reads any, and gives each one's pieces with their log-probabilities.
fn replies(model: &Model, conversations: &[Conversation]) -> Vec<Vec<Piece>> {
    let start = |conversation: &Conversation| {
        let mut request = model.prompter().chat(&conversation.request).unwrap();
        (request.max_tokens, request.ignore_eos, request.logprobs) = (16, true, Some(2));
        model.generate(request).unwrap()
    };
    let running = Vec::from_iter(conversations.iter().map(start));
    running.into_iter().map(|reply| reply.map(Result::unwrap).collect()).collect()
}

#[test]
fn neighbours_caches_and_drafts_change_no_piece() {
    let conversations =
        [&["wide.png"][..], &[], &["wide.png", "small.png"], &["strip.png", "wide.png"], &["wide.png"]]
            .map(asking);
    for case in KINDS {
        let alone = load(case, |options| (options.prefix_cache, options.sequences) = (false, 1));
        let expected = replies(&alone, &conversations);
        assert_ne!(expected[0], expected[1], "{case}");

        let copy = Speculation::DraftModel { model: vision(case), quantize: Quantization::affine(8).ok() };
        for speculation in [None, Some(Speculation::PromptLookup), Some(copy)] {
            let model = load(case, |options| (options.speculation, options.sequences) = (speculation, 4));
            assert_eq!(replies(&model, &conversations), expected, "{case}");
            assert_eq!(model.prompter().image_reader().unwrap().decoded_pictures(), 3, "{case}");
            assert!(model.stats().encoded_tiles < alone.stats().encoded_tiles, "{case}");
        }
    }
}

#[test]
fn a_tower_changes_no_piece_of_a_reply_to_text() {
    for case in KINDS {
        let blind = load(case, |options| options.image_tokens = Some(0));
        assert!(blind.prompter().image_reader().is_none());
        assert_eq!(replies(&load(case, |_| ()), &[asking(&[])]), replies(&blind, &[asking(&[])]), "{case}");
    }
}

#[test]
fn a_message_opens_no_file_unless_the_program_does() {
    let model = load("idefics3", |_| ());
    let mut message = Message::new("user", "");
    message.set("content", json!([{"type": "image", "path": vision("pictures/wide.png")}]));
    let mut conversation = Conversation::default();
    conversation.request.messages.push(message);

    let error = model.prepare_chat(conversation.clone()).err().unwrap().downcast::<BadImage>().unwrap();
    assert_eq!((error.number, error.name.as_str()), (1, "messages[0].content[0]"));
    let open = |path: &str| Image::open(path);
    let mut access = ImageAccess::default();
    access.fetch = &open;
    assert!(model.prepare_chat_with(conversation, access).is_ok());
}

/// Writes a copy of a case in which one matrix's last row is zero, and an adapter of rank one that has the same effect.
fn write_merged_and_adapter(case: &str, stored_as: &str, adapted_as: &str, folder: &Path) {
    let bytes = fs::read(vision(case).join("model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let (_, matrix) = tensors.iter_mut().find(|(name, _)| *name == format!("{stored_as}.weight")).unwrap();
    let (&[rows, columns], values) = (matrix.shape(), matrix.data()) else { panic!("it is no matrix") };
    let (other_rows, last_row) = values.split_at(values.len() - values.len() / rows);
    let cleared = [other_rows, &vec![0; last_row.len()]].concat();
    *matrix = TensorView::new(Dtype::BF16, vec![rows, columns], &cleared).unwrap();

    let (merged, adapter) = (folder.join("merged"), folder.join("adapter"));
    [&merged, &adapter].into_iter().try_for_each(fs::create_dir_all).unwrap();
    for file in vision(case).read_dir().unwrap().map(Result::unwrap) {
        fs::write(merged.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    safetensors::serialize_to_file(tensors, None, &merged.join("model.safetensors")).unwrap();

    let b = Vec::from_iter((1..=rows).flat_map(|row| if row == rows { -1.0 } else { 0.0_f32 }.to_le_bytes()));
    let factors = [
        ("lora_A", TensorView::new(Dtype::BF16, vec![1, columns], last_row)),
        ("lora_B", TensorView::new(Dtype::F32, vec![rows, 1], &b)),
    ];
    let factors =
        factors.map(|(name, view)| (format!("base_model.model.{adapted_as}.{name}.weight"), view.unwrap()));
    safetensors::serialize_to_file(factors, None, &adapter.join("adapter_model.safetensors")).unwrap();
    let config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1});
    fs::write(adapter.join("adapter_config.json"), config.to_string()).unwrap();
}

#[test]
fn an_adapter_changes_the_tower_as_merging_it_would() {
    const SIGLIP_VALUES: &str = "vision_tower.encoder.layers.0.self_attn.v_proj";
    const FUSED: &str = "model.visual.blocks.0.attn.qkv";
    for (case, stored_as, adapted_as) in
        [("gemma3", SIGLIP_VALUES, format!("model.{SIGLIP_VALUES}")), ("qwen3_vl", FUSED, FUSED.into())]
    {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tower-adapters").join(case);
        write_merged_and_adapter(case, stored_as, &adapted_as, &folder);
        let load = |model: PathBuf, adapter: Option<PathBuf>, adapters: &[(String, PathBuf)]| {
            let mut options = options();
            (options.precision, options.adapter, options.adapters) =
                (Precision::F32, adapter, adapters.into());
            Model::load_with(model, options).unwrap()
        };
        let logprobs = |model: &Model| {
            let first = replies(model, &[asking(&["wide.png"])]).remove(0).remove(0);
            Vec::from_iter(first.logprobs.unwrap().top.into_iter().map(|(_, logprob)| logprob))
        };
        let merged = logprobs(&load(folder.join("merged"), None, &[]));
        let distance = |model| logprobs(&model).iter().zip(&merged).map(|(a, b)| (a - b).abs()).sum::<f32>();
        assert!(distance(load(vision(case), Some(folder.join("adapter")), &[])) < 1e-4, "{case}");

        // The base goes first, and leaves features in the store that the adapter's request must not take.
        let base = load(vision(case), None, &[("named".into(), folder.join("adapter"))]);
        let named = base.with_adapter("named").unwrap();
        assert!(distance(base) > 1e-3, "{case}");
        assert!(distance(named) < 1e-4, "{case}");
    }
}
