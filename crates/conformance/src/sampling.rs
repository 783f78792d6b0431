//! Holds a program's choice of tokens against the definition of [`Sampling`].

use anyhow::{Context, Result, ensure};
use celer_core::{
    Batch, DType, Device, Limits, Output, Plan, PlanOptions, Program, Sampling, Span, StepResult, Token, Want,
};

use crate::builder::CaseBuilder;
use crate::random::Random;
use crate::{Level, Verdict};

/// Rows in a step.
const ROWS: usize = 12;
/// How far a device's sums and logarithms may stray from the host's.
const SLACK: f64 = 1e-4;

#[derive(Clone, Copy)]
pub(crate) enum Check {
    /// Draws from a vocabulary of this size.
    Draws(usize),
    /// Logits that are not finite, and masks that allow nothing.
    NoToken,
    /// Tokens that go from step to step without the host.
    Chained,
}

pub(crate) fn checks(level: Level) -> Vec<Check> {
    let sizes: &[usize] = if level == Level::Quick { &[325] } else { &[325, 49_152, 151_943] };
    sizes.iter().map(|&vocab| Check::Draws(vocab)).chain([Check::NoToken, Check::Chained]).collect()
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
        }
    }

    pub(crate) fn run(self, device: &dyn Device) -> Result<Verdict> {
        let mut random = Random::from_name(&self.name());
        let (tokens, vocab) = if let Check::Draws(vocab) = self { (ROWS, vocab) } else { (67, 67) };
        // With only eight significant bits, many logits tie.
        let mut logits: Vec<_> =
            (0..tokens).map(|token| random.values(vocab, 1.0 + (token % 4) as f32)).collect();
        if !matches!(self, Check::Draws(_)) {
            (logits[1][40], logits[2][66], logits[3][0]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
        }
        let mut sampler = Sampler { program: load(device, &logits)?, logits, random };
        if !sampler.program.can_sample(&Sampling::GREEDY) {
            return Ok(Verdict::Skipped("the device leaves sampling to the host".into()));
        }
        match self {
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

struct Sampler {
    program: Box<dyn Program>,
    logits: Vec<Vec<f32>>,
    random: Random,
}

impl Sampler {
    /// Random settings that the program accepts, or now and then a request for logits.
    fn want(&mut self) -> Want {
        let (random, words) = (&mut self.random, self.logits[0].len().div_ceil(32));
        let mask = match random.below(8) {
            0 => Some((0..words).map(|_| random.next() as u32).collect()),
            1 => {
                Some((0..words / 2).map(|_| (random.next() & random.next() & random.next()) as u32).collect())
            }
            2 => Some((0..words).map(|_| 0).collect()),
            3 if random.below(2) == 0 => return Want::Logits,
            _ => None,
        };
        let sampling = Sampling {
            temperature: [0.0, 0.3, 1.0, 1.7][random.below(4)],
            top_k: [0, 0, 1, 5, 40, 1 << 20][random.below(6)],
            top_p: [1.0, 1.0, 0.95, 0.5, 0.01][random.below(5)],
            min_p: [0.0, 0.0, 0.05, 0.6][random.below(4)],
            key: random.next(),
            mask,
        };
        let plain = Sampling { top_k: 0, top_p: 1.0, min_p: 0.0, ..sampling.clone() };
        let greedy = Sampling { temperature: 0.0, ..plain.clone() };
        let accepted =
            [sampling, plain, greedy].into_iter().find(|sampling| self.program.can_sample(sampling));
        Want::Token(accepted.unwrap_or(Sampling::GREEDY))
    }

    fn draws(&mut self) -> Result<()> {
        for rows in [1, ROWS, 3, 1, 8, ROWS, ROWS, 5, ROWS] {
            let wants: Vec<_> = (0..rows).map(|_| self.want()).collect();
            self.program.submit(&batch((0..rows as u32).map(Token::Id).collect(), wants.clone()))?;
            let results = self.program.collect()?;
            ensure!(results.len() == rows, "{rows} outputs gave {} results", results.len());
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

    /// Each step takes the choices of the one before, in another order, and is submitted before those are seen.
    fn chained(&mut self) -> Result<()> {
        const WIDTH: usize = 5;
        let submit = |program: &mut dyn Program, tokens| {
            program.submit(&batch(tokens, vec![Want::Token(Sampling::GREEDY); WIDTH]))
        };
        let mut fed: Vec<u32> = vec![7, 1, 30, 2, 66];
        submit(&mut *self.program, fed.iter().copied().map(Token::Id).collect())?;
        for step in 1..=8 {
            let next: Vec<_> =
                (0..WIDTH)
                    .map(|row| {
                        if row == step { Token::Id(step as u32) } else { Token::Chosen((row + step) % WIDTH) }
                    })
                    .collect();
            submit(&mut *self.program, next.clone())?;
            let results = self.program.collect()?;
            ensure!(results.len() == WIDTH, "{WIDTH} outputs gave {} results", results.len());
            for (&token, result) in fed.iter().zip(&results) {
                judge(&self.logits[token as usize], &Sampling::GREEDY, result)
                    .with_context(|| format!("in step {step}"))?;
            }
            let resolve = |token| match token {
                Token::Id(id) => id,
                Token::Chosen(output) => match results[output] {
                    StepResult::Token(id) => id,
                    _ => 0,
                },
            };
            fed = next.into_iter().map(resolve).collect();
        }
        self.program.collect().map(drop)
    }
}

fn is_copy_of(logits: &[f32], result: &StepResult) -> bool {
    let StepResult::Logits(found) = result else { return false };
    let same = |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan();
    found.len() == logits.len() && found.iter().zip(logits).all(same)
}

/// Fails unless `result` is a draw that the definition allows, give or take rounding.
fn judge(logits: &[f32], sampling: &Sampling, result: &StepResult) -> Result<()> {
    let mut ranked: Vec<_> = (0..logits.len() as u32).filter(|&token| sampling.allows(token)).collect();
    ranked.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    let right = match *result {
        _ if ranked.is_empty() || !logits.iter().all(|logit| logit.is_finite()) => {
            *result == StepResult::NoToken
        }
        StepResult::Token(token) if sampling.temperature == 0.0 => token == ranked[0],
        StepResult::Token(token) => {
            let scaled = |token: u32| f64::from(logits[token as usize]) / f64::from(sampling.temperature);
            let score = |token: u32| scaled(token) + f64::from(sampling.noise(token));
            let descending: Vec<_> = ranked.iter().map(|&token| scaled(token)).collect();
            let [surely, perhaps] =
                [-SLACK, SLACK].map(|slack| &ranked[..kept(&descending, sampling, slack)]);
            perhaps.contains(&token) && surely.iter().all(|&rival| score(rival) <= score(token) + SLACK)
        }
        StepResult::NoToken | StepResult::Logits(_) | StepResult::Rows(_) => false,
    };
    let Sampling { temperature, top_k, top_p, min_p, mask, .. } = sampling;
    let found = if let StepResult::Logits(_) = result { "logits".into() } else { format!("{result:?}") };
    let masked = if mask.is_some() { ", masked" } else { "" };
    ensure!(
        right,
        "{found} is no draw at temperature {temperature}, top-k {top_k}, top-p {top_p}, min-p {min_p}{masked}"
    );
    Ok(())
}

/// How many of the best scaled logits pass the filters, with their thresholds eased by `slack`.
fn kept(descending: &[f64], sampling: &Sampling, slack: f64) -> usize {
    let with_ties = |count: usize| {
        descending.partition_point(|&logit| logit >= descending[count.min(descending.len()) - 1])
    };
    let top = with_ties(if sampling.top_k == 0 { descending.len() } else { sampling.top_k as usize });
    let odds: Vec<_> = descending[..top].iter().map(|logit| (logit - descending[0]).exp()).collect();
    let (wanted, mut mass) = ((f64::from(sampling.top_p) + slack) * odds.iter().sum::<f64>(), 0.0);
    let nucleus = odds.iter().position(|odds| {
        mass += odds;
        mass >= wanted && sampling.top_p < 1.0
    });
    let likely = odds.partition_point(|&odds| odds >= f64::from(sampling.min_p) * (1.0 - slack));
    with_ties(nucleus.map_or(top, |last| last + 1)).min(likely)
}
