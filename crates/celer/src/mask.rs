//! The token masks that a [`Constraint`](crate::Constraint) gives. Token `t` is allowed if bit `t % 32` of word
//! `t / 32` is set.

const WORD_BITS: usize = u32::BITS as usize;

/// A mask that allows one token of the vocabulary.
pub(crate) fn only(token: u32, vocab: usize) -> Vec<u32> {
    let mut mask = vec![0; vocab.div_ceil(WORD_BITS)];
    if let Some(word) = mask.get_mut(word_of(token)) {
        *word = bit_of(token);
    }
    mask
}

/// A mask that allows the whole vocabulary.
pub(crate) fn all(vocab: usize) -> Vec<u32> {
    vec![u32::MAX; vocab.div_ceil(WORD_BITS)]
}

pub(crate) fn allows(mask: &[u32], token: u32) -> bool {
    mask.get(word_of(token)).is_some_and(|word| word & bit_of(token) != 0)
}

pub(crate) fn ban(mask: &mut [u32], token: u32) {
    if let Some(word) = mask.get_mut(word_of(token)) {
        *word &= !bit_of(token);
    }
}

/// Clears the last word's spare bits, which stand for no token.
pub(crate) fn ban_padding(mask: &mut [u32], vocab: usize) {
    for token in vocab..vocab.next_multiple_of(WORD_BITS) {
        ban(mask, token as u32);
    }
}

fn word_of(token: u32) -> usize {
    token as usize / WORD_BITS
}

fn bit_of(token: u32) -> u32 {
    1 << (token % u32::BITS)
}
