//! The special tokens that a tokenizer puts around a text, or around a pair of texts.

use anyhow::Result;
use tokenizers::{Encoding, Token};

use crate::tokenizer::{Tokenizer, encoded};

/// The ids that stand for the first and the second text.
const STAND_INS: [u32; 2] = [u32::MAX, u32::MAX - 1];

/// Those tokens do not depend on the texts, so they are found once.
#[derive(Clone, Debug)]
pub struct Frame {
    /// With a stand-in for each text.
    ids: Vec<u32>,
    /// The first of those whose token type is that of a second text.
    second_type: Option<usize>,
}

impl Tokenizer {
    /// What goes around one text.
    pub fn frame(&self) -> Result<Frame> {
        self.frame_of(None)
    }

    /// What goes around and between two texts.
    pub fn pair_frame(&self) -> Result<Frame> {
        self.frame_of(Some(STAND_INS[1]))
    }

    fn frame_of(&self, second: Option<u32>) -> Result<Frame> {
        let stand_in =
            |id, token_type| Encoding::from_tokens(vec![Token::new(id, String::new(), (0, 0))], token_type);
        let (first, second) = (stand_in(STAND_INS[0], 0), second.map(|id| stand_in(id, 1)));
        let framed = encoded(|| self.encoder().post_process(first, second, true))?;
        let second_type = framed.get_type_ids().iter().position(|&token_type| token_type > 0);
        Ok(Frame {
            ids: framed.get_ids().to_vec(),
            second_type: second_type.filter(|_| self.gives_token_types()),
        })
    }
}

impl Frame {
    /// How many tokens it adds.
    pub fn added(&self) -> usize {
        self.ids.iter().filter(|id| !STAND_INS.contains(id)).count()
    }

    /// The texts' ids among the frame's, and the position from which they have a second text's token type.
    pub fn around(&self, texts: &[&[u32]]) -> (Vec<u32>, Option<usize>) {
        let (mut ids, mut second_type) = (Vec::new(), None);
        for (place, id) in self.ids.iter().enumerate() {
            if self.second_type == Some(place) {
                second_type = Some(ids.len());
            }
            match STAND_INS.iter().zip(texts).find(|(stand_in, _)| *stand_in == id) {
                Some((_, text)) => ids.extend_from_slice(text),
                None => ids.push(*id),
            }
        }
        (ids, second_type)
    }
}
