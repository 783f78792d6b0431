//! Mamba-2's selective scan. Tokens follow one another, so threads split the heads.

use anyhow::Result;
use celer_core::{Call, ops, require};

use super::{NAME, PRIORITY};
use crate::reference::scan::{Scan, ScanInput};
use crate::simd::{LANES, Math, Simd, vectorize, with_simd};
use crate::workspace::Parts;
use crate::{Kernel, Loader, provide};

provide!(ops::SELECTIVE_SCAN, NAME, with_simd!(selective_scan), PRIORITY, |query| {
    let head_dim = query.node.expect(ops::SELECTIVE_SCAN)?.head_dim;
    require(head_dim.is_multiple_of(LANES), "needs heads that fill whole vectors")
});

fn selective_scan<S: Simd>(s: S, loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let scan = Scan::load(loader, call)?;
    let (head_dim, size) = (scan.op.head_dim, scan.op.head_dim * scan.op.state_dim);
    // Each vector of columns has a sum of its own, and several of those hide one another's latency.
    let advance = match head_dim / LANES {
        vectors if S::REGISTERS >= 32 && vectors.is_multiple_of(4) => advance::<S, 4>,
        vectors if vectors.is_multiple_of(2) => advance::<S, 2>,
        _ => advance::<S, 1>,
    };
    Ok(Box::new(move |step, inputs, outputs| {
        for segment in step.segments {
            let states = Parts::new(step.state.recurrent(scan.op.state, segment));
            step.pool.run(scan.op.state.len / size, &|head| {
                // SAFETY: each task has its own head.
                let state = unsafe { states.part(head * size..(head + 1) * size) };
                for row in segment.rows.clone() {
                    // SAFETY: as above.
                    let out = unsafe { outputs[0].part(row, head * head_dim..(head + 1) * head_dim) };
                    advance(s, state, scan.input(inputs, row, head), out);
                }
            });
        }
    }))
}

/// One token for one head, `N` vectors of columns at a time. The state is read and written once.
fn advance<S: Simd, const N: usize>(s: S, state: &mut [f32], input: ScanInput, out: &mut [f32]) {
    let ScanInput { x, b, c, z, time_step, decay, skip } = input;
    let [x, z] = [x, z].map(|head| head.as_chunks::<LANES>().0.as_chunks::<N>().0);
    let [state, out] = [state, out].map(|values| values.as_chunks_mut::<LANES>().0.as_chunks_mut::<N>().0);
    vectorize!(s, {
        for part in 0..x.len() {
            let (mut stepped, mut sums) = ([s.splat(0.0); N], [s.splat(0.0); N]);
            for (i, x) in x[part].iter().enumerate() {
                stepped[i] = s.mul(s.load(x), s.splat(time_step));
                sums[i] = s.mul(s.load(x), s.splat(skip));
            }
            for ((line, &b), &c) in state.chunks_exact_mut(x.len()).zip(b).zip(c) {
                for (i, stored) in line[part].iter_mut().enumerate() {
                    let new = s.mul_add(s.splat(b), stepped[i], s.mul(s.load(stored), s.splat(decay)));
                    (*stored, sums[i]) = (s.to_array(new), s.mul_add(s.splat(c), new, sums[i]));
                }
            }
            for ((out, z), sum) in out[part].iter_mut().zip(&z[part]).zip(sums) {
                *out = s.to_array(s.times_sigmoid(s.mul(sum, s.load(z)), 1.0, s.load(z)));
            }
        }
    });
}
