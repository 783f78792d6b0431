//! Logit biases and penalties, stated once so that the host and devices agree.

use std::collections::BTreeMap;
use std::sync::Arc;

/// The most [adjusted tokens](Adjustments::tokens) in all the draws of one step.
pub const MAX_ADJUSTED_TOKENS: usize = 1 << 21;

/// What changes a row's logits before a draw: first each token's bias, and then its penalties.
///
/// Every step carries the whole list, at 12 bytes for each distinct token, which is little beside the KV cache that
/// it reads for them. So a device keeps no history that preemption or a rejected draft would have to take back.
#[derive(Clone, Debug, PartialEq)]
pub struct Adjustments {
    pub penalties: Penalties,
    /// The [chosen token](crate::Token::Chosen) at this place is in the reply too, though the host has not seen it.
    pub pending: Option<usize>,
    tokens: Arc<Vec<AdjustedToken>>,
}

/// What a token's logit loses for having been seen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Divides a positive logit, and multiplies a negative one, if the token is in the prompt or the reply.
    pub repetition: f32,
    /// Is then subtracted if the token is in the reply.
    pub presence: f32,
    /// Is subtracted too, once for each time that the token is in the reply.
    pub frequency: f32,
}

/// A token that has a bias, or that has been seen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdjustedToken {
    pub token: u32,
    /// Is added to the logit. Negative infinity bans the token.
    pub bias: f32,
    /// How often it is in the reply. That is zero if it is only in the prompt, and `None` if it is in neither.
    pub count: Option<u32>,
}

impl Adjustments {
    /// For a reply that is still empty. The biases of one token add up.
    pub fn new(penalties: Penalties, biases: &[(u32, f32)], prompt: &[u32]) -> Self {
        let mut tokens = BTreeMap::new();
        for &(token, bias) in biases {
            let entry = tokens.entry(token).or_insert(AdjustedToken::unseen(token));
            entry.bias = (entry.bias + bias).min(f32::MAX);
        }
        // No other penalty looks at the prompt.
        if penalties.repetition != 1.0 {
            let mut distinct = prompt.to_vec();
            distinct.sort_unstable();
            distinct.dedup();
            for token in distinct {
                tokens.entry(token).or_insert(AdjustedToken::unseen(token)).count = Some(0);
            }
        }
        Self { penalties, pending: None, tokens: Arc::new(tokens.into_values().collect()) }
    }

    /// In the order of their ids, so that a device can search them. No other token's logit changes, unless it is
    /// the pending one.
    pub fn tokens(&self) -> &[AdjustedToken] {
        &self.tokens
    }

    /// Counts the next token of the reply.
    pub fn add_to_reply(&mut self, token: u32) {
        if self.penalties == Penalties::NONE {
            return;
        }
        let tokens = Arc::make_mut(&mut self.tokens);
        let index = tokens.binary_search_by_key(&token, |entry| entry.token).unwrap_or_else(|index| {
            tokens.insert(index, AdjustedToken::unseen(token));
            index
        });
        *tokens[index].count.get_or_insert(0) += 1;
    }

    /// Changes a row of finite logits. A pending token counts only once it is [added](Self::add_to_reply).
    pub fn apply(&self, logits: &mut [f32]) {
        for &AdjustedToken { token, bias, count } in self.tokens() {
            let logit = &mut logits[token as usize];
            *logit = (*logit + bias).min(f32::MAX);
            // A banned token stays banned.
            if let Some(count) = count
                && logit.is_finite()
            {
                *logit = self.penalties.apply(*logit, count);
            }
        }
    }
}

impl Penalties {
    pub const NONE: Self = Self { repetition: 1.0, presence: 0.0, frequency: 0.0 };

    /// The logit of a token that has been seen, and that is in the reply `count` times.
    fn apply(self, logit: f32, count: u32) -> f32 {
        let scaled = if logit > 0.0 { logit / self.repetition } else { logit * self.repetition };
        let penalty = if count > 0 { self.presence + self.frequency * count as f32 } else { 0.0 };
        // It is clamped twice, so that absurd penalties give neither infinity nor NaN.
        (scaled.clamp(f32::MIN, f32::MAX) - penalty).clamp(f32::MIN, f32::MAX)
    }
}

impl AdjustedToken {
    fn unseen(token: u32) -> Self {
        Self { token, bias: 0.0, count: None }
    }
}
