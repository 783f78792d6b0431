//! GGUF files, from their bytes to a bound graph and a tokenizer.

use std::sync::LazyLock;

use anyhow::Result;
use arbitrary::{Arbitrary, Unstructured};
use celer_checkpoint::{BindOptions, Checkpoint};
use celer_core::{Module, OwnHead};
use celer_gguf_fixtures::{GgufFile, Tensor, cases, stored};
use celer_template::ChatTemplate;
use celer_tokenizer::Tokenizer;
use serde_json::{Map, Value, json};

use crate::checkpoint::read_in_pieces;
use crate::edit::{Samples, edit_bytes, repeat};
use crate::folder::Folder;
use crate::tokenizer::check_ids;

const MODEL: &str = "model.gguf";
const PROJECTOR: &str = "mmproj.gguf";
/// A larger tensor is given no data, which leaves its file cut short.
const MAX_TENSOR_VALUES: usize = 1 << 18;

/// A model and its vision tower, with edits to their keys and their tensors, and then to the bytes of the model's header.
#[derive(Debug)]
pub struct Gguf {
    files: Value,
    byte_edits: Vec<u8>,
}

/// A tensor is described by its type and its shape.
fn describe(file: GgufFile) -> Value {
    let entry = |tensor: Tensor| (tensor.name, json!({"type": tensor.type_number, "shape": tensor.shape}));
    json!({"keys": file.keys, "tensors": Map::from_iter(file.tensors.into_iter().map(entry))})
}

fn samples() -> Samples {
    let sample = |case: &String| {
        let files = if case.starts_with("vision/") { &[MODEL, PROJECTOR][..] } else { &[MODEL] };
        files.iter().map(|&file| (file, describe(GgufFile::of_case(case, file)))).collect()
    };
    let vocabularies =
        ["gemma4.gguf", "llama.gguf"].map(|name| json!({MODEL: describe(GgufFile::read(&stored(name)))}));
    Samples::new(cases().iter().map(sample).chain(vocabularies).collect())
}

fn made_up(description: &Value) -> GgufFile {
    let tensor = |(name, entry): (&String, &Value)| {
        let shape: Vec<usize> = serde_json::from_value(entry["shape"].clone()).ok()?;
        let values = shape.iter().try_fold(1usize, |values, &length| values.checked_mul(length));
        // No type is wider than F32, in which this is a value that any setting may have.
        let data =
            1f32.to_le_bytes().repeat(values.filter(|&values| values <= MAX_TENSOR_VALUES).unwrap_or(0));
        Some(Tensor { name: name.clone(), shape, type_number: entry["type"].as_u64()? as u32, data })
    };
    GgufFile {
        keys: description["keys"].as_object().cloned().unwrap_or_default(),
        tensors: description["tensors"].as_object().into_iter().flatten().filter_map(tensor).collect(),
    }
}

impl Arbitrary<'_> for Gguf {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        static SAMPLES: LazyLock<Samples> = LazyLock::new(samples);
        // Few headers survive an edit to their bytes, so most inputs have none.
        let byte_edits = if u.len().is_multiple_of(4) { u.len() / 2 } else { 0 };
        let (_, files) = SAMPLES.draw(&mut Unstructured::new(u.bytes(u.len() - byte_edits)?))?;
        Ok(Self { files, byte_edits: u.bytes(byte_edits)?.into() })
    }
}

impl Gguf {
    /// Whatever binds can be read in any pieces, and the tokenizer's ids are within its vocabulary.
    pub fn check(&self) -> bool {
        let folder = Folder::of(&Value::Null);
        if let Some(tower) = self.files.get(PROJECTOR) {
            folder.write(PROJECTOR, made_up(tower).to_bytes());
        }
        let model = made_up(&self.files[MODEL]);
        let (mut header, whole) = (model.header(), model.to_bytes());
        let data = &whole[header.len()..];
        _ = repeat(&mut Unstructured::new(&self.byte_edits), |u| edit_bytes(&mut header, u));
        let path = folder.write(MODEL, [&header, data].concat());

        _ = ChatTemplate::load(&path);
        let has_tokenizer = Tokenizer::load(&path).inspect(check_ids).is_ok();
        let Ok(module) = Checkpoint::open(&path).and_then(|checkpoint| bind(&checkpoint)) else {
            return false;
        };
        module.declared().iter().for_each(|&(param, _)| read_in_pieces(module.weight(param).unwrap()));
        has_tokenizer
    }
}

fn bind(checkpoint: &Checkpoint) -> Result<Module> {
    let vision =
        checkpoint.has_tower(false)?.then(|| checkpoint.vision_part(std::iter::empty())).transpose()?;
    let own_head = if checkpoint.has_own_head(false)? { OwnHead::Described } else { OwnHead::Absent };
    let mut module = checkpoint.describe_with(own_head, vision.as_ref())?;
    checkpoint.bind(&mut module, &BindOptions::default()).map(|()| module)
}
