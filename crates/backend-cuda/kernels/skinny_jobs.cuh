// How skinny_gemm.cu divides a matmul among the blocks.
//
// A job multiplies a band of one matrix by a group of the items that meet it, over one slice of K. The slices
// take runs of STAGE_CHUNKS chunks in turn. With two slices, the jobs of one matrix are:
//
//              run 0   run 1   run 2   run 3
//            +-------+-------+-------+-------+
//   band 0   | job 0 | job 1 | job 0 | job 1 |   `band_tiles` rows of tiles
//            +-------+-------+-------+-------+
//   band 1   | job 2 | job 3 | job 2 | job 3 |
//            +-------+-------+-------+-------+
//
// A job may instead take several slices, one after another. That only gives its sums the same order.
//
// Defines: those of expert_groups.cuh; K_SLICES, the jobs of a band; LOCAL_SLICES, the slices of a job;
// STAGE_CHUNKS; WARP_TILES; MATRIX_TILE_ROWS; BLOCKS, the size of the grid. The last two are macros because
// divisions at run time would take a noticeable part of a short phase.
#ifndef SKINNY_JOBS_CUH
#define SKINNY_JOBS_CUH
#include "adapters.cuh"
#include "expert_groups.cuh"
#include "mailbox.cuh"

static_assert(K_SLICES == 1 || LOCAL_SLICES == 1, "slices are added up in their order, in one place");

HOST_STRUCT(SkinnyGemmArgs);
typedef SkinnyGemmArgs Args;

struct Job {
    int index;
    ItemGroup items;
    int first_tile_row, tile_rows;

    DEVICE int slice() const {
        return index % K_SLICES;
    }

    // The same, counted in local slices.
    DEVICE int first_slice() const {
        return slice() * LOCAL_SLICES;
    }

    DEVICE bool is_first_of_block() const {
        return index == blockIdx.x;
    }
};

// The jobs of one matmul. For experts, the table must have been filled.
struct Jobs {
    const Args& args;
    ExpertGroups table;

    DEVICE Jobs(const Args& args, u8* table) : args(args), table(table, args.rows, args.slots) {}

    // Calls `visit` with each of this block's jobs. The slices of a band wait for each other, so they must
    // run at the same time, which leaves out the blocks past the last whole set.
    template <class Visit>
    DEVICE void for_each(Visit visit) const {
        constexpr int BUSY_BLOCKS = BLOCKS / K_SLICES * K_SLICES;
        if (blockIdx.x >= BUSY_BLOCKS) return;
        const u32 groups = group_count();
        const u32 band_tiles = STACK == PER_EXPERT ? even_band_tiles(groups) : args.band_tiles;
        const u32 bands = (MATRIX_TILE_ROWS + band_tiles - 1) / band_tiles;
#pragma unroll 1
        for (u32 index = blockIdx.x;; index += BUSY_BLOCKS) {
            const u32 group = STACK == ONE_MATRIX ? 0 : index / K_SLICES / bands;
            const int first_tile_row = (index / K_SLICES - group * bands) * band_tiles;
            if (group >= groups || first_tile_row >= MATRIX_TILE_ROWS) return;
            const int tile_rows = min((int)band_tiles, MATRIX_TILE_ROWS - first_tile_row);
            visit(Job{(int)index, group_at(group), first_tile_row, tile_rows});
        }
    }

    // Calls `visit` with each of a job's slices.
    template <class Visit>
    DEVICE void for_each_slice(const Job& job, Visit visit) const {
#pragma unroll 1
        for (int local = 0; local < LOCAL_SLICES; local++) {
            visit(job.first_slice() + local);
        }
    }

    DEVICE int run_count(int slice) const {
        return ceil_div(max(args.w.chunks - slice * STAGE_CHUNKS, 0), RUN_STRIDE);
    }

    // Calls `visit(first_chunk, chunk_count)` with one run of a slice.
    template <class Visit>
    DEVICE void visit_run(int slice, int run, Visit visit) const {
        const int first = slice * STAGE_CHUNKS + run * RUN_STRIDE;
        visit(first, min(STAGE_CHUNKS, args.w.chunks - first));
    }

    // The same for each of its runs.
    template <class Visit>
    DEVICE void for_each_run(int slice, Visit visit) const {
        const int runs = run_count(slice);
#pragma unroll 1
        for (int run = 0; run < runs; run++) {
            visit_run(slice, run, visit);
        }
    }

    // The same for all of a job's slices.
    template <class Visit>
    DEVICE void for_each_run(const Job& job, Visit visit) const {
        for_each_slice(job, [&](int slice) { for_each_run(slice, visit); });
    }

    // One of a job's items. Past the end it is the last.
    DEVICE int item(const Job& job, int index) const {
        index = min(index, job.items.count - 1);
        if (STACK == PER_EXPERT) return table.item_at(job.items.first + index);
        return STACK == PER_HEAD ? index * MATRICES + job.items.matrix : index;
    }

private:
    // The chunks from one run of a slice to the next.
    static constexpr int RUN_STRIDE = K_SLICES * LOCAL_SLICES * STAGE_CHUNKS;

    // The host can't know how many experts a step uses. This is the lowest band that needs no more waves of
    // jobs than the tallest does, so that the last wave is nearly full.
    DEVICE static u32 even_band_tiles(u32 groups) {
        constexpr int FEWEST_BANDS = ceil_div(MATRIX_TILE_ROWS, CONSUMER_WARPS * WARP_TILES);
        const u32 waves = (groups * FEWEST_BANDS + BLOCKS - 1) / BLOCKS;
        const u32 bands = waves * BLOCKS / groups;
        return (MATRIX_TILE_ROWS + bands - 1) / bands;
    }

    // Every matrix but an expert meets all the rows, as one group.
    DEVICE int group_count() const {
        return STACK == PER_EXPERT ? table.size() : MATRICES;
    }

    DEVICE ItemGroup group_at(u16 group) const {
        return STACK == PER_EXPERT ? table.group(group) : ItemGroup{group, 0, args.rows};
    }
};
#endif
