//! The fields of a SentencePiece `tokenizer.model` that encoding needs.
//!
//! The names, numbers and defaults are those of its schema:
//! <https://github.com/google/sentencepiece/blob/master/src/sentencepiece_model.proto>

use prost::{Enumeration, Message};

#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer_spec: Option<TrainerSpec>,
    #[prost(message, optional, tag = "3")]
    normalizer_spec: Option<NormalizerSpec>,
}

#[derive(Clone, Message)]
pub(crate) struct Piece {
    #[prost(string, tag = "1")]
    pub(crate) text: String,
    #[prost(float, tag = "2")]
    pub(crate) score: f32,
    #[prost(enumeration = "PieceKind", optional, tag = "3", default = "Normal")]
    pub(crate) kind: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub(crate) enum PieceKind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Message)]
pub(crate) struct TrainerSpec {
    #[prost(enumeration = "ModelType", optional, tag = "3", default = "Unigram")]
    pub(crate) model_type: Option<i32>,
    #[prost(bool, tag = "35")]
    pub(crate) byte_fallback: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub(crate) enum ModelType {
    Unigram = 1,
    Bpe = 2,
    Word = 3,
    Char = 4,
}

#[derive(Message)]
pub(crate) struct NormalizerSpec {
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    pub(crate) add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    pub(crate) remove_extra_whitespaces: Option<bool>,
    #[prost(bool, optional, tag = "5", default = "true")]
    pub(crate) escape_whitespaces: Option<bool>,
}

/// A model that has all of its parts.
pub(crate) struct Model {
    pub(crate) pieces: Vec<Piece>,
    pub(crate) trainer: TrainerSpec,
    pub(crate) normalizer: NormalizerSpec,
}

impl Model {
    /// `None` if the bytes are cut short or are something else. The two specs come last in a file, so one that was
    /// cut between two pieces lacks them.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let model = ModelProto::decode(bytes).ok()?;
        if model.pieces.iter().any(|piece| piece.text.is_empty()) {
            return None;
        }
        Some(Self { pieces: model.pieces, trainer: model.trainer_spec?, normalizer: model.normalizer_spec? })
    }
}
