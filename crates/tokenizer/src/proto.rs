//! Reads the fields that encoding needs from SentencePiece's `ModelProto`.

// A piece's kinds, by their numbers in `sentencepiece_model.proto`.
pub(crate) const NORMAL: u64 = 1;
pub(crate) const UNKNOWN: u64 = 2;
pub(crate) const CONTROL: u64 = 3;
pub(crate) const USER_DEFINED: u64 = 4;

pub(crate) struct Piece<'a> {
    pub(crate) text: &'a str,
    pub(crate) score: f32,
    pub(crate) kind: u64,
}

pub(crate) struct Model<'a> {
    pub(crate) pieces: Vec<Piece<'a>>,
    pub(crate) unigram: bool,
    pub(crate) byte_fallback: bool,
    pub(crate) charsmap: &'a [u8],
    pub(crate) dummy_prefix: bool,
    pub(crate) collapse_spaces: bool,
    pub(crate) escape_spaces: bool,
}

impl<'a> Model<'a> {
    /// `None` if the bytes are cut short or are something else. The defaults are the schema's.
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let model = Message::parse(bytes)?;
        let (trainer, normalizer) = (Message::parse(model.bytes(2)?)?, Message::parse(model.bytes(3)?)?);
        let piece = |field: &Field<'a>| {
            let piece = Message::parse(field.bytes)?;
            Some(Piece {
                text: std::str::from_utf8(piece.bytes(1)?).ok().filter(|text| !text.is_empty())?,
                score: f32::from_le_bytes(piece.bytes(2).unwrap_or(&[0; 4]).try_into().ok()?),
                kind: piece.integer(3, NORMAL),
            })
        };
        Some(Self {
            pieces: model.0.iter().filter(|field| field.number == 1).map(piece).collect::<Option<_>>()?,
            unigram: trainer.integer(3, 1) == 1,
            byte_fallback: trainer.integer(35, 0) != 0,
            charsmap: normalizer.bytes(2).unwrap_or_default(),
            dummy_prefix: normalizer.integer(3, 1) != 0,
            collapse_spaces: normalizer.integer(4, 1) != 0,
            escape_spaces: normalizer.integer(5, 1) != 0,
        })
    }
}

struct Field<'a> {
    number: u64,
    integer: u64,
    bytes: &'a [u8],
}

/// One level of the protobuf wire format.
struct Message<'a>(Vec<Field<'a>>);

impl<'a> Message<'a> {
    fn parse(mut input: &'a [u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !input.is_empty() {
            let key = varint(&mut input)?;
            let (integer, len) = match key & 7 {
                0 => (varint(&mut input)?, 0),
                1 => (0, 8),
                2 => (0, varint(&mut input)?.try_into().ok()?),
                5 => (0, 4),
                _ => return None,
            };
            fields.push(Field { number: key >> 3, integer, bytes: input.split_off(..len)? });
        }
        Some(Self(fields))
    }

    fn field(&self, number: u64) -> Option<&Field<'a>> {
        self.0.iter().rfind(|field| field.number == number)
    }

    fn bytes(&self, number: u64) -> Option<&'a [u8]> {
        self.field(number).map(|field| field.bytes)
    }

    fn integer(&self, number: u64, default: u64) -> u64 {
        self.field(number).map_or(default, |field| field.integer)
    }
}

fn varint(input: &mut &[u8]) -> Option<u64> {
    let last = input.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    Some(input.split_off(..=last)?.iter().rfold(0, |value, byte| value << 7 | u64::from(byte & 0x7F)))
}
