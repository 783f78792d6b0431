//! Holds a program's choice of tokens against the definition of [`Sampling`].

mod judge;
mod settings;

use anyhow::{Context, Result, ensure};
use celer_core::{
    Adjustments, Batch, DType, Device, Limits, Output, Penalties, Plan, PlanOptions, Program, Sampling, Span,
    StepResult, Token, Want,
};

use self::judge::judge;
use self::settings::random_sampling;
use crate::builder::CaseBuilder;
use crate::random::Random;
use crate::{Level, Verdict};

/// Rows in a step.
const ROWS: usize = 12;

#[derive(Clone, Copy)]
pub(crate) enum Check {
    /// Draws from a vocabulary of this size.
    Draws(usize),
    /// Logits that are not finite, and masks that allow nothing.
    NoToken,
    /// Tokens that go from step to step without the host.
    Chained,
    /// Penalties on tokens that the host has not seen yet.
    PendingPenalties,
    /// Biases and penalties that would overflow, and biases that ban every token.
    ExtremeAdjustments,
}

pub(crate) fn checks(level: Level) -> Vec<Check> {
    let sizes: &[usize] =
        if level == Level::Quick { &[325, 5003] } else { &[325, 5003, 49_152, 151_943, 262_208] };
    let others = [Check::NoToken, Check::Chained, Check::PendingPenalties, Check::ExtremeAdjustments];
    sizes.iter().map(|&vocab| Check::Draws(vocab)).chain(others).collect()
}

/// The checks that bear on a model with this many tokens.
pub(crate) fn checks_for(vocab: usize) -> [Check; 2] {
    [Check::Draws(if vocab < 4096 { 325 } else { 49_152 }), Check::Chained]
}

impl Check {
    pub(crate) fn name(self) -> String {
        match self {
            Self::Draws(vocab) => format!("sampling/draws/{vocab}"),
            Self::NoToken => "sampling/no-token".into(),
            Self::Chained => "sampling/chained".into(),
            Self::PendingPenalties => "sampling/pending-penalties".into(),
            Self::ExtremeAdjustments => "sampling/extreme-adjustments".into(),
        }
    }

    pub(crate) fn run(self, device: &dyn Device) -> Result<Verdict> {
        let mut random = Random::from_name(&self.name());
        let (tokens, vocab) = match self {
            Self::Draws(vocab) => (ROWS, vocab),
            Self::PendingPenalties | Self::ExtremeAdjustments => (ROWS, 1001),
            Self::NoToken | Self::Chained => (67, 67),
        };
        // With only eight significant bits, many logits tie.
        let mut logits: Vec<_> =
            (0..tokens).map(|token| random.values(vocab, 1.0 + (token % 4) as f32)).collect();
        if matches!(self, Self::NoToken | Self::Chained) {
            (logits[1][40], logits[2][66], logits[3][0]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
        }
        let mut sampler = Sampler { program: load(device, &logits)?, logits, random };
        if !sampler.program.can_sample(&Sampling::GREEDY) {
            return Ok(Verdict::Skipped("the device leaves sampling to the host".into()));
        }
        let adjusts = sampler.program.can_sample(&greedy_with(Adjustments::new(Penalties::NONE, &[], &[])));
        match self {
            Check::PendingPenalties | Check::ExtremeAdjustments if !adjusts => {
                return Ok(Verdict::Skipped("the device leaves penalties to the host".into()));
            }
            Check::PendingPenalties => sampler.pending_penalties()?,
            Check::ExtremeAdjustments => sampler.extreme_adjustments()?,
            Check::Draws(_) | Check::NoToken => sampler.draws()?,
            Check::Chained => sampler.chained()?,
        }
        Ok(Verdict::Passed { error: 0.0, limit: 0.0, digest: 0 })
    }
}

/// A program whose logits for token `t` are `logits[t]`.
fn load(device: &dyn Device, logits: &[Vec<f32>]) -> Result<Box<dyn Program>> {
    let mut b = CaseBuilder::new("");
    let table = b.dense(DType::F32, logits[0].len(), &logits.concat());
    let rows = b.embed(table, 1.0)?;
    let limits = Limits { rows: ROWS, outputs: ROWS, spans: 1, context: ROWS, blocks: Vec::new(), slots: 1 };
    device.load(Plan::new(b.finish(rows)?, device.abilities(), limits, &PlanOptions::default())?)
}

fn batch(tokens: Vec<Token>, wants: impl IntoIterator<Item = Want>) -> Batch {
    let outputs = wants.into_iter().enumerate().map(|(row, want)| Output { row, want }).collect();
    Batch {
        spans: vec![Span { rows: 0..tokens.len(), ..Span::default() }],
        tokens,
        outputs,
        ..Batch::default()
    }
}

fn greedy_with(adjustments: Adjustments) -> Sampling {
    Sampling { adjustments: Some(adjustments), ..Sampling::GREEDY }
}

struct Sampler {
    program: Box<dyn Program>,
    logits: Vec<Vec<f32>>,
    random: Random,
}

impl Sampler {
    /// Random settings for a draw after `token`, or now and then a request for logits.
    fn want(&mut self, token: usize) -> Want {
        if self.random.below(16) == 0 {
            return Want::Logits;
        }
        Want::Token(random_sampling(&mut self.random, &self.logits[token], &*self.program))
    }

    /// Submits a step. Half of the time it is first started without its masks.
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        if self.random.below(2) == 0 {
            let mut unmasked = batch.clone();
            for output in &mut unmasked.outputs {
                if let Want::Token(sampling) = &mut output.want {
                    sampling.mask = None;
                }
            }
            self.program.start_without_masks(&unmasked)?;
        }
        self.program.submit(batch)
    }

    /// The results of the oldest step, which had this many outputs.
    fn collect(&mut self, outputs: usize) -> Result<Vec<StepResult>> {
        let results = self.program.collect()?;
        ensure!(results.len() == outputs, "{outputs} outputs gave {} results", results.len());
        Ok(results)
    }

    fn draws(&mut self) -> Result<()> {
        for rows in [1, ROWS, 3, 1, 8, ROWS, ROWS, 5, ROWS] {
            let wants: Vec<_> = (0..rows).map(|token| self.want(token)).collect();
            self.submit(&batch((0..rows as u32).map(Token::Id).collect(), wants.clone()))?;
            let results = self.collect(rows)?;
            for ((logits, want), result) in self.logits.iter().zip(&wants).zip(&results) {
                match want {
                    Want::Token(sampling) => judge(logits, sampling, result)?,
                    Want::Logits => ensure!(
                        is_copy_of(logits, result),
                        "logits that were asked for beside draws came back wrong"
                    ),
                    Want::Nothing => {}
                }
            }
        }
        Ok(())
    }

    /// Each step takes the choices of the one before, in another order, and is submitted before those are seen. A
    /// step between them leaves its own choices elsewhere in the list.
    fn chained(&mut self) -> Result<()> {
        const WIDTH: usize = 5;
        let first_chosen = |step: usize| step % 3 * (WIDTH - 2);
        let submit = |program: &mut dyn Program, tokens, first_chosen| {
            program
                .submit(&Batch { first_chosen, ..batch(tokens, vec![Want::Token(Sampling::GREEDY); WIDTH]) })
        };
        let mut fed: Vec<u32> = vec![7, 1, 30, 2, 66];
        submit(&mut *self.program, fed.iter().copied().map(Token::Id).collect(), 0)?;
        for step in 1..=8 {
            let earlier = first_chosen(step - 1);
            let next: Vec<_> = (0..WIDTH)
                .map(|row| {
                    if row == step {
                        Token::Id(step as u32)
                    } else {
                        Token::Chosen(earlier + (row + step) % WIDTH)
                    }
                })
                .collect();
            submit(&mut *self.program, vec![Token::Id(3); WIDTH], 3 * WIDTH)?;
            submit(&mut *self.program, next.clone(), first_chosen(step))?;
            let results = self.collect(WIDTH)?;
            self.collect(WIDTH)?;
            for (&token, result) in fed.iter().zip(&results) {
                judge(&self.logits[token as usize], &Sampling::GREEDY, result)
                    .with_context(|| format!("in step {step}"))?;
            }
            let resolve = |token| match token {
                Token::Id(id) => id,
                Token::Chosen(place) => match results[place - earlier] {
                    StepResult::Token(id) => id,
                    _ => 0,
                },
            };
            fed = next.into_iter().map(resolve).collect();
        }
        self.program.collect().map(drop)
    }

    /// Each sequence draws from the same logits again and again, so only its penalties make it move on. It changes
    /// its output from step to step, and each step is submitted before the one ahead of it is seen.
    fn pending_penalties(&mut self) -> Result<()> {
        const SEQUENCES: usize = 5;
        const PENALTIES: Penalties = Penalties { repetition: 1.1, presence: 0.1, frequency: 0.3 };
        let mut histories = vec![Adjustments::new(PENALTIES, &[], &[]); SEQUENCES];
        let sequence_at = |step: usize, output: usize| (step + output) % SEQUENCES;
        let step_batch = |step: usize, histories: &[Adjustments]| {
            let tokens = (0..SEQUENCES).map(|output| Token::Id(sequence_at(step, output) as u32));
            let wants = (0..SEQUENCES).map(|output| {
                let mut adjustments = histories[sequence_at(step, output)].clone();
                adjustments.pending = (step > 0).then_some((output + 1) % SEQUENCES);
                Want::Token(greedy_with(adjustments))
            });
            batch(tokens.collect(), wants)
        };

        self.submit(&step_batch(0, &histories))?;
        for step in 0..12 {
            self.submit(&step_batch(step + 1, &histories))?;
            let results = self.collect(SEQUENCES)?;
            for (output, result) in results.iter().enumerate() {
                let sequence = sequence_at(step, output);
                judge(&self.logits[sequence], &greedy_with(histories[sequence].clone()), result)
                    .with_context(|| format!("in step {step}"))?;
                histories[sequence].add_to_reply(result.token().context("a draw gave no token")?);
            }
        }
        self.program.collect().map(drop)
    }

    fn extreme_adjustments(&mut self) -> Result<()> {
        let every_token: Vec<_> = (0..self.logits[0].len() as u32).collect();
        let bans: Vec<_> = every_token.iter().map(|&token| (token, f32::NEG_INFINITY)).collect();
        let replied = |penalties, biases: &[(u32, f32)]| {
            let mut adjustments = Adjustments::new(penalties, biases, &every_token);
            for token in [700, 300, 700] {
                adjustments.add_to_reply(token);
            }
            greedy_with(adjustments)
        };
        let draws = [
            replied(Penalties::NONE, &bans),
            replied(Penalties { presence: f32::MIN, ..Penalties::NONE }, &bans[..900]),
            replied(Penalties { frequency: f32::MIN, ..Penalties::NONE }, &[]),
            replied(
                Penalties { frequency: f32::MAX, ..Penalties::NONE },
                &[&bans[..700], &bans[701..]].concat(),
            ),
            replied(Penalties { repetition: 1e-30, ..Penalties::NONE }, &[(600, f32::MAX), (900, f32::MAX)]),
            replied(Penalties { repetition: 1e30, ..Penalties::NONE }, &[(0, f32::MIN)]),
        ];
        self.submit(&batch(
            (0..draws.len() as u32).map(Token::Id).collect(),
            draws.clone().map(Want::Token),
        ))?;
        let results = self.collect(draws.len())?;
        for ((logits, sampling), result) in self.logits.iter().zip(&draws).zip(&results) {
            judge(logits, sampling, result)?;
        }
        Ok(())
    }
}

fn is_copy_of(logits: &[f32], result: &StepResult) -> bool {
    let StepResult::Logits(found) = result else { return false };
    let same = |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan();
    found.len() == logits.len() && found.iter().zip(logits).all(same)
}
