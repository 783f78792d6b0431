//! SentencePiece models, with the side files that add to them.

use std::sync::LazyLock;

use arbitrary::{Arbitrary, Unstructured};
use serde_json::Value;

use crate::edit::{Samples, edit_bytes, repeat};
use crate::fixtures::{path, read_json};
use crate::folder::Folder;

const DATA: &str = "crates/tokenizer/tests/data";
const TEXT: &str = " the  café <s>ﬁne</s><|im_end|>\n社区 😀\u{0}";

/// A `tokenizer.model`, and the JSON files beside it.
#[derive(Debug)]
pub struct Tokenizer {
    model: Vec<u8>,
    files: Value,
}

/// The reference models, and in the same order the side files of each.
struct Cases {
    models: Vec<Vec<u8>>,
    files: Samples,
}

impl Cases {
    fn read() -> Self {
        let reference = read_json(&path(DATA).join("sentencepiece.json"));
        let mut models = Vec::new();
        let mut files = Vec::new();
        for case in reference["cases"].as_array().unwrap() {
            models.push(std::fs::read(path(DATA).join(case["model"].as_str().unwrap())).unwrap());
            files.push(case["files"].clone());
        }
        Self { models, files: Samples::new(files) }
    }
}

impl Arbitrary<'_> for Tokenizer {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        static CASES: LazyLock<Cases> = LazyLock::new(Cases::read);
        // The sample and the edits of its JSON take the first half of the bytes.
        let (index, files) = CASES.files.draw(&mut Unstructured::new(u.bytes(u.len().div_ceil(2))?))?;
        let mut model = CASES.models[index].clone();
        repeat(u, |u| edit_bytes(&mut model, u))?;
        Ok(Self { model, files })
    }
}

impl Tokenizer {
    pub fn check(&self) -> bool {
        let folder = Folder::of(&self.files);
        folder.write("tokenizer.model", &self.model);
        celer_tokenizer::Tokenizer::load(folder.path()).inspect(check_ids).is_ok()
    }
}

/// A tokenizer's ids are within its vocabulary, and decoding them never fails.
pub(crate) fn check_ids(tokenizer: &celer_tokenizer::Tokenizer) {
    for ids in [tokenizer.encode_with_specials(TEXT), tokenizer.encode_as_text(TEXT)].into_iter().flatten() {
        assert!(ids.iter().all(|&id| (id as usize) < tokenizer.vocab_size()), "{ids:?}");
        tokenizer.decode(&ids);
    }
}
