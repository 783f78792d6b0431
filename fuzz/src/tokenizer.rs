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

impl Arbitrary<'_> for Tokenizer {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        static CASES: LazyLock<(Vec<Vec<u8>>, Samples)> = LazyLock::new(|| {
            let reference = read_json(&path(DATA).join("sentencepiece.json"));
            let read = |case: &Value| {
                (
                    std::fs::read(path(DATA).join(case["model"].as_str().unwrap())).unwrap(),
                    case["files"].clone(),
                )
            };
            let (models, files) = reference["cases"].as_array().unwrap().iter().map(read).unzip();
            (models, Samples::new(files))
        });
        // The sample and the edits of its JSON take the first half of the bytes.
        let (index, files) = CASES.1.draw(&mut Unstructured::new(u.bytes(u.len().div_ceil(2))?))?;
        let mut model = CASES.0[index].clone();
        repeat(u, |u| edit_bytes(&mut model, u))?;
        Ok(Self { model, files })
    }
}

impl Tokenizer {
    /// Its ids are within its vocabulary, and decoding them never fails.
    pub fn check(&self) -> bool {
        let folder = Folder::of(&self.files);
        folder.write("tokenizer.model", &self.model);
        let Ok(tokenizer) = celer_tokenizer::Tokenizer::load(folder.path()) else { return false };
        for ids in
            [tokenizer.encode_with_specials(TEXT), tokenizer.encode_as_text(TEXT)].into_iter().flatten()
        {
            assert!(ids.iter().all(|&id| (id as usize) < tokenizer.vocab_size()), "{ids:?}");
            tokenizer.decode(&ids);
        }
        true
    }
}
