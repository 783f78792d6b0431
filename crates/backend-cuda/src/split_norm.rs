//! The rule that removes a norm between products, by giving half of its work to each side.

use anyhow::Result;
use celer_core::{FusionRule, Rewrite, Site, inventory, ops};
use celer_gpu_kernels::{Product, SPLIT_NORM_LINEAR, Stack, TILE_ROWS};

// After the rules that fold a residual and a gate into their products.
inventory::submit!(FusionRule { name: "split_norm", priority: 15, switch: None, propose });

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let (input, normed) = (site.node().inputs.first().copied(), site.node().outputs.first().copied());
    let found = (|| {
        let norm = *site.node().attrs(ops::RMS_NORM)?;
        let product_at = |at: usize| {
            let node = site.node_at(at)?;
            Some((at, node.clone(), Product::of(site.graph, node)?))
        };
        let source = product_at(site.producer(input?)?.0)?;
        let Product { residual: Some(_), stack: Stack::One, gate: None, next_gain: None, linear, .. } =
            source.2
        else {
            return None;
        };
        let readers: Vec<_> =
            site.readers(normed?).iter().map(|&at| product_at(at)).collect::<Option<_>>()?;
        // A reader may use the norm as its input, but not as its residual.
        let only_multiplied =
            readers.iter().all(|(_, node, _)| !node.inputs[1..].iter().any(|&v| Some(v) == normed));
        let whole_tiles = norm.gain.rows == linear.weight.rows && norm.gain.rows.is_multiple_of(TILE_ROWS);
        (whole_tiles && only_multiplied && !readers.is_empty()).then_some((norm, source, readers))
    })();
    let Some((norm, (source_at, source, product), readers)) = found else { return Ok(None) };

    let mut first =
        site.graph.node(SPLIT_NORM_LINEAR, &source.inputs, Product { next_gain: Some(norm), ..product })?;
    first.outputs[0] = source.outputs[0];
    let (gained, squares) = (first.outputs[1], first.outputs[2]);
    let mut changes = vec![(source_at, vec![first]), (site.position(), Vec::new())];
    for (at, reader, product) in readers {
        let inputs = [&[gained], &reader.inputs[1..], &[squares]].concat();
        let product = Product { rescale: Some(norm.eps), ..product };
        changes.push((at, vec![site.replacement(SPLIT_NORM_LINEAR, &inputs, product, &reader.outputs)?]));
    }
    Ok(Some(Rewrite(changes)))
}
