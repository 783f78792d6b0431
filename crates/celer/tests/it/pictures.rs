//! Pictures through the library. On the CPU, nothing that saves work may change a bit of a reply about one.

use std::path::PathBuf;

use celer::serde_json::json;
use celer::{
    BadImage, Conversation, Image, ImageAccess, LoadOptions, Message, Model, Piece, Quantization, Speculation,
};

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
