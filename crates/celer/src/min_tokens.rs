//! Keeps a reply from ending before it has its least number of tokens.

use std::sync::Arc;

use anyhow::Result;

use crate::Constraint;

pub(crate) struct MinTokens {
    inner: Option<Box<dyn Constraint>>,
    left: usize,
    /// Every token but those that end a reply.
    going_on: Arc<[u32]>,
}

impl MinTokens {
    /// Adds the rule to a request's own constraint, if there is anything for it to do.
    pub(crate) fn around(
        inner: Option<Box<dyn Constraint>>,
        count: usize,
        end_tokens: &[u32],
        vocab: usize,
    ) -> Option<Box<dyn Constraint>> {
        if count == 0 || end_tokens.is_empty() {
            return inner;
        }
        let mut going_on = vec![u32::MAX; vocab.div_ceil(32)];
        for token in end_tokens.iter().map(|&token| token as usize).chain(vocab..vocab.next_multiple_of(32)) {
            if let Some(word) = going_on.get_mut(token / 32) {
                *word &= !(1 << (token % 32));
            }
        }
        Some(Box::new(Self { inner, left: count, going_on: going_on.into() }))
    }
}

impl Constraint for MinTokens {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let allowed = self.inner.as_mut().map(|inner| inner.mask()).transpose()?.flatten();
        if self.left == 0 {
            return Ok(allowed);
        }
        let Some(allowed) = allowed else { return Ok(Some(self.going_on.clone())) };
        let both: Arc<[u32]> = allowed.iter().zip(self.going_on.iter()).map(|(a, b)| a & b).collect();
        // A grammar that is complete has nothing left but its end.
        Ok(Some(if both.iter().all(|&word| word == 0) { allowed } else { both }))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.left = self.left.saturating_sub(1);
        self.inner.as_mut().map_or(Ok(()), |inner| inner.accept(token))
    }
}
