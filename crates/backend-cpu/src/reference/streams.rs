//! Hyper-connections between several residual streams.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, StreamWeights};

use super::{NAME, sigmoid, softmax};
use crate::{Kernel, Loader, provide};

provide!(ops::STREAM_WEIGHTS, NAME, stream_weights);
provide!(ops::MIX_STREAMS, NAME, mix_streams);

fn stream_weights(loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::STREAM_WEIGHTS)?;
    let (scales, bias, streams) = (loader.values(op.scales)?, loader.values(op.bias)?, op.streams);
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            for (i, (out, logit)) in out.iter_mut().zip(inputs[0].row(row)).enumerate() {
                *out = logit * scales[(i / streams).min(2)] + bias[i];
            }
            let (reads, rest) = out.split_at_mut(streams);
            reads.iter_mut().for_each(|read| *read = sigmoid(*read) + op.eps);
            if op.mixes() {
                let (writes, matrix) = rest.split_at_mut(streams);
                writes.iter_mut().for_each(|write| *write = 2.0 * sigmoid(*write));
                sinkhorn(&op, matrix);
            }
        });
    }))
}

fn sinkhorn(op: &StreamWeights, matrix: &mut [f32]) {
    let StreamWeights { streams, iterations, eps, .. } = *op;
    let normalise = |matrix: &mut [f32], first: usize, stride: usize| {
        let sum = matrix[first..].iter().step_by(stride).take(streams).sum::<f32>() + eps;
        matrix[first..].iter_mut().step_by(stride).take(streams).for_each(|weight| *weight /= sum);
    };
    matrix.chunks_mut(streams).for_each(softmax);
    matrix.iter_mut().for_each(|weight| *weight += eps);
    for iteration in 0..iterations {
        if iteration > 0 {
            (0..streams).for_each(|row| normalise(matrix, row * streams, 1));
        }
        (0..streams).for_each(|column| normalise(matrix, column, streams));
    }
}

fn mix_streams(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let width = call.inputs[1].width;
    let count = call.inputs[0].width / width;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            out.fill(0.0);
            // The block's result comes first among the weights, like one more stream.
            let sources = [inputs[1].row(row)].into_iter().chain(inputs[0].row(row).chunks(width));
            for (source, weights) in sources.zip(inputs[2].row(row).chunks(count)) {
                for (stream, weight) in out.chunks_mut(width).zip(weights) {
                    stream.iter_mut().zip(source).for_each(|(out, x)| *out += weight * x);
                }
            }
        });
    }))
}
