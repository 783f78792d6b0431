//! Attention over the paged cache.
//!
//! The keys are cut into segments at fixed positions. Each segment gives a partial softmax, and those are
//! merged in order, so a row is bit-identical whether one thread walks its segments or many share them. This is the
//! online softmax of [FlashAttention](https://arxiv.org/abs/2205.14135), split along the keys as in
//! [Flash-Decoding](https://crfm.stanford.edu/2023/10/12/flashdecoding.html).

mod append;
mod segment;
mod stored;

use std::ops::Range;

use anyhow::Result;
use celer_core::ops::{self, Attention};
use celer_core::{BLOCK_TOKENS, Call, Span, Values};

use self::segment::{BLOCKS, LINE, Partial, QUERIES, Query, SEGMENT_KEYS, Scores, Segment, queries_at_once};
use self::stored::Stored;
use super::{NAME, PRIORITY};
use crate::cache::{Block, Cache};
use crate::cache_type::for_cache;
use crate::simd::{LANES, Simd, vectorize, with_simd};
use crate::thread_pool::ThreadPool;
use crate::workspace::{Buffer, Parts};
use crate::{Input, Kernel, Loader, Output, Step, provide};

provide!(ops::ATTENTION, NAME, for_cache!(|E| with_simd!(attention::<_, E>)), PRIORITY, |_| Ok(()));

/// About this many queries share each segment while it is in the cache.
const TILE_QUERIES: usize = 64;
/// The most partial results that a step keeps, when threads share the segments of one row.
const MAX_PARTIALS: usize = 1 << 16;

/// Neighbouring rows of one span, with the query heads that share one head of the cache.
struct Tile {
    span: usize,
    head: usize,
    rows: Range<usize>,
    /// The segments that any of its rows sees.
    segments: Range<usize>,
    /// How many segments the tiles before it have.
    segments_before: usize,
}

fn attention<S: Simd, E: Stored>(s: S, loader: &mut Loader, call: &Call) -> Result<Kernel> {
    let op = *call.node.expect(ops::ATTENTION)?;
    let (sinks, layout) = (loader.optional(op.sinks)?, op.cache.layout);
    let gqa_group = call.inputs[0].width / layout.key_dim / layout.heads;
    let mut tiles = Vec::new();
    Ok(Box::new(move |step, inputs, outputs| {
        let Step { batch, pool, state, shared, .. } = step;
        let (cache, partial_len) = (state.cache::<E>(op.cache), Partial::len(layout.value_dim()));
        let job = Job {
            s,
            op: &op,
            sinks: sinks.as_deref(),
            gqa_group,
            partial_len,
            cache,
            spans: &batch.spans,
            q: inputs[0],
            output: &outputs[0],
        };
        let segments = job.cut(&mut tiles);
        let tile_queries = tiles.iter().map(|tile| tile.rows.len()).max().unwrap_or(0) * gqa_group;
        if tiles.len() >= 4 * pool.threads()
            || segments == tiles.len()
            || segments * tile_queries > MAX_PARTIALS
        {
            return pool.run(tiles.len(), &|tile| job.whole_tile(&tiles[tile]));
        }
        job.split_tiles(&tiles, segments, tile_queries * partial_len, pool, &mut shared.buffer);
    }))
}

/// One step's attention.
struct Job<'a, S, E> {
    s: S,
    op: &'a Attention,
    sinks: Option<&'a [f32]>,
    /// The size of a GQA group: the query heads for each head of the cache.
    gqa_group: usize,
    /// Floats in a [`Partial`].
    partial_len: usize,
    cache: Cache<'a, E>,
    spans: &'a [Span],
    q: Input<'a>,
    output: &'a Output<'a>,
}

impl<S: Simd, E: Stored> Job<'_, S, E> {
    /// The positions that a row of a span sees.
    fn visible(&self, span: usize, row: usize) -> Range<usize> {
        let span = &self.spans[span];
        self.op.visible(span, span.position + row - span.rows.start)
    }

    /// The positions that any of some rows sees.
    fn visible_to_any(&self, span: usize, rows: &Range<usize>) -> Range<usize> {
        self.visible(span, rows.start).start..self.visible(span, rows.end - 1).end
    }

    /// Lists the tiles, and counts their segments.
    fn cut(&self, tiles: &mut Vec<Tile>) -> usize {
        let (height, mut segments_before) = (TILE_QUERIES.div_ceil(self.gqa_group).next_power_of_two(), 0);
        tiles.clear();
        for head in 0..self.cache.layout.heads {
            for (span, Span { rows, .. }) in self.spans.iter().enumerate() {
                for first in rows.clone().step_by(height) {
                    let rows = first..rows.end.min(first + height);
                    let seen = self.visible_to_any(span, &rows);
                    let segments = seen.start / SEGMENT_KEYS..seen.end.div_ceil(SEGMENT_KEYS);
                    tiles.push(Tile { span, head, rows, segments: segments.clone(), segments_before });
                    segments_before += segments.len();
                }
            }
        }
        segments_before
    }

    /// The row and the query head of each of a tile's queries.
    fn queries(&self, tile: &Tile) -> impl Iterator<Item = (usize, usize)> {
        tile.rows
            .clone()
            .flat_map(|row| (tile.head * self.gqa_group..).take(self.gqa_group).map(move |head| (row, head)))
    }

    fn whole_tile(&self, tile: &Tile) {
        let size = tile.rows.len() * self.gqa_group * self.partial_len;
        Buffer::local(2 * size + self.spare_floats(), |buffer: &mut [f32]| {
            let (totals, rest) = buffer.split_at_mut(size);
            let (partials, spare) = rest.split_at_mut(size);
            self.start(tile, totals);
            for segment in tile.segments.clone() {
                self.attend(tile, segment, partials, spare);
                self.absorb(totals, partials);
            }
            self.write_results(tile, totals);
        });
    }

    /// For a few rows with a long past. Each segment is a task of its own, which leaves `task_len` floats of partial
    /// results, and those are merged afterwards.
    fn split_tiles(
        &self,
        tiles: &[Tile],
        segments: usize,
        task_len: usize,
        pool: &ThreadPool,
        buffer: &mut Buffer,
    ) {
        let partials = buffer.get(segments * task_len);
        let parts = Parts::new(partials);
        pool.run(segments, &|task| {
            let tile = &tiles[tiles.partition_point(|tile| tile.segments_before <= task) - 1];
            // SAFETY: each task has its own place.
            let kept = unsafe { parts.part(task * task_len..(task + 1) * task_len) };
            self.one_segment(tile, tile.segments.start + task - tile.segments_before, kept);
        });
        pool.run_small(tiles.len(), segments / tiles.len() * task_len, &|tile| {
            let tile = &tiles[tile];
            self.merge(tile, partials.chunks(task_len).skip(tile.segments_before).take(tile.segments.len()));
        });
    }

    fn one_segment(&self, tile: &Tile, segment: usize, partials: &mut [f32]) {
        Buffer::local(self.spare_floats(), |spare| self.attend(tile, segment, partials, spare));
    }

    fn merge<'p>(&self, tile: &Tile, segments: impl Iterator<Item = &'p [f32]>) {
        Buffer::local(tile.rows.len() * self.gqa_group * self.partial_len, |totals| {
            self.start(tile, totals);
            segments.for_each(|partials| self.absorb(totals, partials));
            self.write_results(tile, totals);
        });
    }

    fn start(&self, tile: &Tile, totals: &mut [f32]) {
        for ((_, head), total) in self.queries(tile).zip(totals.chunks_mut(self.partial_len)) {
            Partial::start(total, self.sinks.map(|sinks| sinks[head]));
        }
    }

    fn absorb(&self, totals: &mut [f32], partials: &[f32]) {
        for (total, partial) in totals.chunks_mut(self.partial_len).zip(partials.chunks(self.partial_len)) {
            vectorize!(self.s, Partial::merge(self.s, total, partial));
        }
    }

    fn write_results(&self, tile: &Tile, totals: &[f32]) {
        let dim = self.cache.layout.value_dim();
        for ((row, head), total) in self.queries(tile).zip(totals.chunks(self.partial_len)) {
            // SAFETY: one task writes each tile, and tiles share no head of any row.
            Partial::normalize(total, unsafe { self.output.part(row, head * dim..(head + 1) * dim) });
        }
    }

    /// Room for a copy of a segment's values, unless the cache holds them as the kernel wants them.
    fn spare_floats(&self) -> usize {
        match self.cache.layout.values {
            Values::Own(dim) if dim.is_multiple_of(LINE) => 0,
            _ => SEGMENT_KEYS * (self.partial_len - LANES),
        }
    }

    /// Fills a partial for each of a tile's queries, over one segment.
    fn attend(&self, tile: &Tile, index: usize, partials: &mut [f32], spare: &mut [f32]) {
        let (segment, mut scores) =
            (self.segment(tile, index, bytemuck::cast_slice_mut(spare)), Scores::default());
        let (dim, start, count) =
            (self.cache.layout.key_dim, index * SEGMENT_KEYS, tile.rows.len() * self.gqa_group);
        let within = |position: usize| position.clamp(start, start + SEGMENT_KEYS) - start;
        let mut queries = self.queries(tile).map(|(row, head)| {
            let sees = self.visible(tile.span, row);
            Query {
                vector: &self.q.row(row)[head * dim..][..dim],
                sees: within(sees.start)..within(sees.end),
            }
        });
        let at_once = count.div_ceil(count.div_ceil(queries_at_once::<S>()));
        for partials in partials[..count * self.partial_len].chunks_mut(at_once * self.partial_len) {
            let mut batch: [Query; QUERIES] = Default::default();
            let batch = &mut batch[..partials.len() / self.partial_len];
            batch.iter_mut().zip(&mut queries).for_each(|(place, query)| *place = query);
            segment.attend(self.s, batch, &mut scores, partials);
        }
    }

    /// Finds the blocks of a segment that a tile sees.
    fn segment<'a>(&'a self, tile: &Tile, index: usize, spare: &'a mut [E]) -> Segment<'a, E> {
        let (span, seen) = (&self.spans[tile.span], self.visible_to_any(tile.span, &tile.rows));
        let block = |block: usize| {
            let first = index * SEGMENT_KEYS + block * BLOCK_TOKENS;
            let wanted = first < seen.end && seen.start < first + BLOCK_TOKENS;
            if wanted { self.cache.block(span, first, tile.head) } else { Block::EMPTY }
        };
        let mut blocks: [_; BLOCKS] = std::array::from_fn(block);
        let copies = spare.chunks_exact_mut(BLOCK_TOKENS * (self.partial_len - LANES));
        for (block, copy) in blocks.iter_mut().zip(copies).filter(|(block, _)| !block.keys.is_empty()) {
            self.copy_values(block, copy);
            block.values = copy;
        }
        let next = std::array::from_fn(|at| {
            Some(block(BLOCKS + at)).filter(|next| !next.keys.is_empty()).unwrap_or(blocks[at])
        });
        let shared_dim = self.cache.layout.shared_dim();
        Segment { blocks, next, shared_dim, scale: self.op.scale, cap: self.op.cap }
    }

    /// Copies a block's values into rows of whole lines. What pads them reaches no result.
    fn copy_values(&self, Block { keys, values, .. }: &Block<E>, copy: &mut [E]) {
        for (token, out) in copy.chunks_exact_mut(self.partial_len - LANES).enumerate() {
            match self.cache.layout.values {
                Values::Own(dim) => out[..dim].copy_from_slice(&values[token * dim..][..dim]),
                Values::KeyPrefix(_) => out
                    .iter_mut()
                    .zip(keys.as_chunks::<BLOCK_TOKENS>().0)
                    .for_each(|(out, line)| *out = line[token]),
            }
        }
    }
}
