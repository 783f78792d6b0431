// One block's share of multi-head latent attention (https://arxiv.org/abs/2405.04434), in its absorbed form.
//
// All the heads share one key, whose start is also the value. So a query here is any pair of a row and a
// head, and the block's queries read a page of the cache once between them. No warp has the registers for
// whole queries or outputs of this size, so the warps divide the dims, and meet in shared memory:
//
//   step         a warp takes                                 and leaves
//   scores       16 queries and a slice of the key's dims     partial scores
//   softmax      some of the queries                          probabilities, and how the outputs shrink
//   values       all the queries and a slice of the value     its slice of the outputs, in registers
//
// The next page is copied meanwhile.
//
// Defines: those of latent_page.cuh; Q, the queries' type; ALIGNED_Q, if `q` can be read as pairs of bf16;
// HEADS; Q_TILES, the block's tiles of 16 queries; SHARED_BYTES, the shared memory that the launch
// has.
#ifndef LATENT_ATTENTION_CUH
#define LATENT_ATTENTION_CUH
#include "latent_page.cuh"
#include "mma.cuh"
#include "splits.cuh"

HOST_STRUCT(LatentAttentionArgs);

constexpr int QUERIES = Q_TILES * MMA_M;
constexpr int KEY_SLICES = WARPS / Q_TILES;
// The `mma` steps in a warp's slice of the key, and the pairs of C fragments in its slice of the value.
constexpr int KEY_SLICE_STEPS = ceil_div(KEY_DIM / MMA_K, KEY_SLICES);
constexpr int VALUE_SLICE_TILES = ceil_div(VALUE_DIM / MMA_K, WARPS);
// In the softmax, these lanes share a query, and each takes some of the page's keys.
constexpr int QUERY_LANES = THREADS / QUERIES;
constexpr int LANE_KEYS = BLOCK_TOKENS / QUERY_LANES;

// Padding puts neighbouring rows of each matrix in different banks.
struct alignas(CP_ASYNC_BYTES) SharedMemory {
    KeyPage keys[2];
    float partial_scores[KEY_SLICES][QUERIES][BLOCK_TOKENS + VECTOR_LEN];
    bf16 probabilities[QUERIES][BLOCK_TOKENS + VECTOR_LEN];
    // What each query's output is to be multiplied by.
    float factors[QUERIES];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

// Up to QUERIES queries of neighbouring rows of one span. They count through the heads, and then the rows.
struct QueryGroup {
    int first_row, first_position;
    // The index of its first query, from the first head of `first_row`, and the index after its last.
    int begin, end;

    DEVICE bool has(int query) const {
        return begin + query < end;
    }
    // A query that the group doesn't have repeats its last one.
    DEVICE int index(int query) const {
        return min(begin + query, end - 1);
    }
    DEVICE int head(int query) const {
        return index(query) % HEADS;
    }
    DEVICE int row(int query) const {
        return first_row + index(query) / HEADS;
    }
    DEVICE int position(int query) const {
        return first_position + index(query) / HEADS;
    }
};

// The whole block calls each function.
struct LatentAttention {
    const LatentAttentionArgs& args;
    SharedMemory& memory;
    QueryGroup group;
    // This warp's A operands for the scores.
    u32 queries[KEY_SLICE_STEPS][A_REGISTERS];
    // Its slice of the outputs, which have not yet been divided by their weights.
    float outputs[Q_TILES][2 * VALUE_SLICE_TILES][C_REGISTERS] = {};
    // For the query of this lane's softmax: its greatest score so far, and the lane's part of its weight.
    float max_score = NO_SCORE, weight = 0;

    DEVICE LatentAttention(const LatentAttentionArgs& args, SharedMemory& memory, QueryGroup group)
        : args(args), memory(memory), group(group) {}

    // Attends to these pages of the group's sequence, of which there is at least one. With `starts_old`,
    // earlier steps filled the first, so that its copy need not wait for this step's inputs.
    DEVICE void attend(int first_page, int end_page, bool starts_old) {
        const u32* page_table = block_table(args.rows, args.rows[group.first_row], args.cache.pool);
        const int last_key = group.position(QUERIES - 1);
        const auto look_up = [&](int page) { return page_table[min(page, end_page - 1)]; };
        const auto start_copy = [&](int page, u32 found) {
            start_page_copy(memory.keys[page % 2], args.cache, found, last_key - page * BLOCK_TOKENS);
        };
        // A page is looked up well before its copy starts, to hide the table's latency.
        const u32 first_found = look_up(first_page);
        u32 next_found = look_up(first_page + 1);
        if (!starts_old) await_inputs();
        start_copy(first_page, first_found);
        await_inputs();
        load_queries();
#pragma unroll 1
        for (int page = first_page; page < end_page; page++) {
            cp_async_wait<0>();
            __syncthreads();
            if (page + 1 < end_page) start_copy(page + 1, next_found);
            next_found = look_up(page + 2);
            compute_scores(memory.keys[page % 2]);
            __syncthreads();
            update_softmax(page * BLOCK_TOKENS);
            __syncthreads();
            accumulate_values(memory.keys[page % 2]);
        }
        weight = warp_reduce_sum<QUERY_LANES>(weight);
        __syncthreads();
    }

    // Stores the results, if the block has attended to all the keys.
    DEVICE void store_outputs() {
        if (is_first_lane_of_query()) memory.factors[softmax_query()] = 1.0f / weight;
        __syncthreads();
        scale_outputs();
        for_each_output_pair([&](int query, int dim, float first, float second) {
            *(u32*)(args.y[group.row(query)] + group.head(query) * VALUE_DIM + dim) =
                to_bf16x2(first, second);
        });
    }

    // Leaves the results for merge_splits.cu, at `partial_of(head)`.
    template <class PartialOf>
    DEVICE void store_partials(PartialOf partial_of) {
        if (is_first_lane_of_query() && group.has(softmax_query())) {
            Partial& partial = partial_of(group.head(softmax_query()));
            partial.max_score = max_score;
            partial.total_weight = weight;
        }
        for_each_output_pair([&](int query, int dim, float first, float second) {
            *(float2*)&partial_of(group.head(query)).sums[dim] = {first, second};
        });
    }

private:
    DEVICE static int score_tile() {
        return warp_id() % Q_TILES;
    }
    DEVICE static int key_slice() {
        return warp_id() / Q_TILES;
    }
    DEVICE static int softmax_query() {
        return threadIdx.x / QUERY_LANES;
    }
    DEVICE static bool is_first_lane_of_query() {
        return threadIdx.x % QUERY_LANES == 0;
    }

    // Calls `visit(step, dim)` with each run of 16 dims in one of SLICES slices, each of up to STEPS runs.
    template <int DIM, int SLICES, int STEPS, class Visit>
    DEVICE static void for_each_step(int slice, Visit visit) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int dim = (slice * STEPS + step) * MMA_K;
            if (SLICES * STEPS * MMA_K == DIM || dim < DIM) visit(step, dim);
        }
    }
    template <class Visit>
    DEVICE static void for_each_key_step(Visit visit) {
        for_each_step<KEY_DIM, KEY_SLICES, KEY_SLICE_STEPS>(key_slice(), visit);
    }
    template <class Visit>
    DEVICE static void for_each_value_step(Visit visit) {
        for_each_step<VALUE_DIM, WARPS, VALUE_SLICE_TILES>(warp_id(), visit);
    }

    DEVICE void load_queries() {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int query = score_tile() * MMA_M + fragment_row(lane_id(), half);
            const Q* own = args.q[group.row(query)] + group.head(query) * KEY_DIM + c_column(lane_id(), 0);
            const auto pair_at = [&](int dim) {
                return ALIGNED_Q ? *(const u32*)(own + dim) : to_bf16x2(widen(own[dim]), widen(own[dim + 1]));
            };
            for_each_key_step([&](int step, int dim) {
                queries[step][half] = pair_at(dim);
                queries[step][half + 2] = pair_at(dim + MMA_K / 2);
            });
        }
    }

    DEVICE void compute_scores(const KeyPage& keys) {
        constexpr int FRAGMENTS = BLOCK_TOKENS / MMA_N;
        // Each `ldmatrix` gives the B operands of 8 keys, and then of the next 8.
        const int lane = lane_id();
        const int key = lane % LDMATRIX_ROWS + lane / (2 * LDMATRIX_ROWS) * LDMATRIX_ROWS;
        const int column = lane / LDMATRIX_ROWS % 2 * LDMATRIX_COLS;
        float scores[FRAGMENTS][C_REGISTERS] = {};
        for_each_key_step([&](int step, int dim) {
#pragma unroll
            for (int n = 0; n < FRAGMENTS; n += 2) {
                u32 k[LDMATRIX_COUNT];
                ldmatrix(k, &keys[n * MMA_N + key][dim + column]);
                mma(scores[n], queries[step], k);
                mma(scores[n + 1], queries[step], k + B_REGISTERS);
            }
        });
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float* row = memory.partial_scores[key_slice()][score_tile() * MMA_M + fragment_row(lane, half)];
#pragma unroll
            for (int n = 0; n < FRAGMENTS; n++) {
                *(float2*)(row + n * MMA_N + c_column(lane, 0)) = {scores[n][2 * half],
                                                                   scores[n][2 * half + 1]};
            }
        }
    }

    // The online softmax. A new maximum shrinks everything that was summed under the old one.
    DEVICE void update_softmax(int page_start) {
        const int query = softmax_query(), first_key = threadIdx.x % QUERY_LANES * LANE_KEYS;
        float scores[LANE_KEYS] = {};
#pragma unroll
        for (int slice = 0; slice < KEY_SLICES; slice++) {
            const auto part = *(const Pack<float, LANE_KEYS>*)&memory.partial_scores[slice][query][first_key];
#pragma unroll
            for (int i = 0; i < LANE_KEYS; i++) {
                scores[i] += part.at[i];
            }
        }
        const int visible = group.position(query) + 1 - page_start - first_key;
        float new_max = max_score;
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++) {
            scores[i] = i < visible ? scores[i] * args.scale : NO_SCORE;
            new_max = fmaxf(new_max, scores[i]);
        }
        new_max = warp_reduce_max<QUERY_LANES>(new_max);
        const float correction = __expf(max_score - new_max);
        max_score = new_max;
        weight *= correction;

        Pack<u32, LANE_KEYS / 2> probabilities;
#pragma unroll
        for (int i = 0; i < LANE_KEYS / 2; i++) {
            const float first = __expf(scores[2 * i] - new_max), second = __expf(scores[2 * i + 1] - new_max);
            weight += first + second;
            probabilities.at[i] = to_bf16x2(first, second);
        }
        *(Pack<u32, LANE_KEYS / 2>*)&memory.probabilities[query][first_key] = probabilities;
        if (is_first_lane_of_query()) memory.factors[query] = correction;
    }

    DEVICE void scale_outputs() {
#pragma unroll
        for (int tile = 0; tile < Q_TILES; tile++) {
#pragma unroll
            for (int i = 0; i < C_REGISTERS; i++) {
                const float factor = memory.factors[tile * MMA_M + fragment_row(lane_id(), c_half(i))];
#pragma unroll
                for (auto& fragment : outputs[tile]) {
                    fragment[i] *= factor;
                }
            }
        }
    }

    DEVICE void accumulate_values(const KeyPage& keys) {
        scale_outputs();
        const int row = lane_id() % MMA_M, column = lane_id() / MMA_M * LDMATRIX_COLS;
#pragma unroll
        for (int first_key = 0; first_key < BLOCK_TOKENS; first_key += MMA_K) {
            u32 p[Q_TILES][A_REGISTERS];
#pragma unroll
            for (int tile = 0; tile < Q_TILES; tile++) {
                ldmatrix(p[tile], &memory.probabilities[tile * MMA_M + row][first_key + column]);
            }
            for_each_value_step([&](int step, int dim) {
                u32 v[LDMATRIX_COUNT];
                ldmatrix_transposed(v, &keys[first_key + row][dim + column]);
#pragma unroll
                for (int tile = 0; tile < Q_TILES; tile++) {
                    mma(outputs[tile][2 * step], p[tile], v);
                    mma(outputs[tile][2 * step + 1], p[tile], v + B_REGISTERS);
                }
            });
        }
    }

    // Calls `visit(query, dim, first, second)` with each pair of dims that this lane holds of the outputs.
    template <class Visit>
    DEVICE void for_each_output_pair(Visit visit) const {
#pragma unroll
        for (int i = 0; i < 2 * Q_TILES; i++) {
            const int tile = i / 2, half = i % 2, query = tile * MMA_M + fragment_row(lane_id(), half);
            if (!group.has(query)) continue;
            for_each_value_step([&](int step, int dim) {
#pragma unroll
                for (int n = 0; n < 2; n++) {
                    const float* pair = outputs[tile][2 * step + n] + 2 * half;
                    visit(query, dim + n * MMA_N + c_column(lane_id(), 0), pair[0], pair[1]);
                }
            });
        }
    }
};
#endif
