// Takes Mamba-2's selective scan through a long span, as the transposes of the formulas in scan_chunks.cuh.
//
// Defines: those of scan_chunks.cuh and chunk_pipeline.cuh.
#include "chunk_pipeline.cuh"
#include "scan_chunks.cuh"

struct Stage {
    TokenTile<STATE_DIM> b, c;
    TokenTile<BLOCK_CHANNELS> x, z;
    StagedTerms<TERMS> terms;
};

// The grid is runs of channels, and runs of rows. Only the blocks of a span's first run have work.
KERNEL(THREADS, 1) chunked_scan(const ChunkedScanArgs launch) {
    DYNAMIC_SHARED(shared);
    const ScanArgs& args = launch.scan;
    const int first_row = launch.runs[blockIdx.y].first_row;
    const Row row = args.rows[first_row];
    if (row.position != row.span_position) return;
    const int block_channel = blockIdx.x * BLOCK_CHANNELS, head_index = block_channel / HEAD_DIM;
    const ScanHead head(args, head_index, row.slot);

    if (is_copying_warp()) {
        await_previous_kernel();
        return copy_chunks((Stage*)shared, first_row, row.span_rows, [&](Stage& stage, Chunk chunk) {
            stage.b.start_copy(args.b, chunk, head.group_start);
            stage.c.start_copy(args.c, chunk, head.group_start);
            stage.x.start_copy(args.x, chunk, block_channel);
            stage.z.start_copy(args.z, chunk, block_channel);
            stage.terms.start_copy(launch.terms, chunk, head_index);
        });
    }

    State<STATE_DIM> state(head.state + block_channel % HEAD_DIM * STATE_DIM, row.position);
    await_previous_kernel();
    compute_chunks((Stage*)shared, first_row, row.span_rows, [&](const Stage& stage, Chunk chunk) {
        ByToken inputs;
        inputs.for_each_with(stage.x, [](float& input, float x) { input = x; });
        ByToken results = state.recall(stage.c);
        results.scale(stage.terms.factors, &TokenFactors::query_recall);
        results.add_product(inputs, stage.terms.matrices, 0);
        results.for_each_with(stage.x, [&](float& result, float x) { result = head.with_skip(result, x); });
        results.for_each_with(stage.z, [](float& result, float z) { result = silu_gated(result, z); });
        results.store(args.y, chunk, block_channel);
        state.advance(inputs, stage.b, stage.terms.factors);
    });
    state.store();
}
