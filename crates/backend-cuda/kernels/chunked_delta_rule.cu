// Takes the gated delta rule through a long span, as the transposes of the formulas in delta_chunks.cuh.
//
// Defines: those of delta_chunks.cuh and chunk_pipeline.cuh.
#include "chunk_pipeline.cuh"
#include "delta_chunks.cuh"

struct Stage {
    TokenTile<KEY_DIM> q, k;
    TokenTile<BLOCK_CHANNELS> v;
    StagedTerms<TERMS> terms;
};

DEVICE ByToken find_deltas(const State<KEY_DIM>& state, const Stage& stage) {
    ByToken errors = state.recall(stage.k);
    errors.scale(stage.terms.factors, &TokenFactors::key_recall);
    errors.for_each_with(stage.v, [](float& recalled, float value) { recalled = value - recalled; });
    ByToken deltas;
    deltas.add_product(errors, stage.terms.matrices, T_START);
    return deltas;
}

// The grid is runs of channels, and runs of rows. Only the blocks of a span's first run have work.
KERNEL(THREADS, 1) chunked_delta_rule(const ChunkedDeltaRuleArgs launch) {
    DYNAMIC_SHARED(shared);
    const DeltaRuleArgs& args = launch.rule;
    const int first_row = launch.runs[blockIdx.y].first_row;
    const Row row = args.rows[first_row];
    if (row.position != row.span_position) return;
    const int block_channel = blockIdx.x * BLOCK_CHANNELS, head_index = block_channel / VALUE_DIM;
    const DeltaHead head(args, head_index, row.slot);

    if (is_copying_warp()) {
        await_previous_kernel();
        return copy_chunks((Stage*)shared, first_row, row.span_rows, [&](Stage& stage, Chunk chunk) {
            stage.q.start_copy(args.q, chunk, head.key_start);
            stage.k.start_copy(args.k, chunk, head.key_start);
            stage.v.start_copy(args.v, chunk, block_channel);
            stage.terms.start_copy(launch.terms, chunk, head_index);
        });
    }

    State<KEY_DIM> state(head.state + block_channel % VALUE_DIM * KEY_DIM, row.position);
    await_previous_kernel();
    compute_chunks((Stage*)shared, first_row, row.span_rows, [&](const Stage& stage, Chunk chunk) {
        const ByToken deltas = find_deltas(state, stage);
        ByToken results = state.recall(stage.q);
        results.scale(stage.terms.factors, &TokenFactors::query_recall);
        results.add_product(deltas, stage.terms.matrices, M_START);
        results.store(args.y, chunk, block_channel);
        state.advance(deltas, stage.k, stage.terms.factors);
    });
    state.store();
}
