//! Plain f32 kernels, which define every op. They are written to be read, and use no SIMD of their own.

mod adapters;
pub(crate) mod attention;
pub(crate) mod elementwise;
mod embed;
mod encoder;
mod experts;
mod layout;
mod matmul;
mod pool;
pub(crate) mod recurrent;
pub(crate) mod scan;
mod shortlist;
pub(crate) mod sparse;
mod streams;
mod vision;

const NAME: &str = "reference";

/// `Σ a·b`. Sixteen running sums lose less to rounding than one, and let the compiler vectorise.
#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..16 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// `cap * tanh(x / cap)`, or `x` with no cap.
pub(crate) fn soft_cap(x: f32, cap: Option<f32>) -> f32 {
    cap.map_or(x, |cap| cap * (x / cap).tanh())
}

pub(crate) fn softmax(scores: &mut [f32]) {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - max).exp());
    let sum = scores.iter().copied().map(f64::from).sum::<f64>() as f32;
    scores.iter_mut().for_each(|score| *score /= sum);
}
