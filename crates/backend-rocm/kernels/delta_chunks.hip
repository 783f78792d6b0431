// The gated delta rule for long spans, on the matrix cores, in chunks of 16 tokens. For the derivation, see
// "Parallelizing Linear Transformers with the Delta Rule" (https://arxiv.org/abs/2406.06484).
//
// Within a chunk, let L[i] be the logarithm of the decay from its start through token i. With S as the state
// before the chunk, and the tokens as the rows of Q, K and V:
//
//     A[i][j] = beta[i] * (K K^T)[i][j] * exp(L[i] - L[j]), for j < i
//     T       = (I + A)^-1 diag(beta)
//     M[i][j] = (Q K^T)[i][j] * exp(L[i] - L[j]), for j <= i
//
//     D = T (V - exp(L) * (K S^T))
//     Y = exp(L) * (Q S^T) + M D
//     S = exp(L[last]) * S + (exp(L[last] - L) * D)^T K
//
// `delta_terms` computes T and M for all the chunks at once, and `chunked_delta_rule` takes them in order.
// Both multiply the queries and keys as they are given, and scale the products afterwards. A block is one
// wave.
//
// Defines: those of delta_rule.cuh, in which Q and K are bf16.
#include "delta_rule.cuh"
#include "mma.cuh"

constexpr int CHUNK_TOKENS = MMA_DIM;
constexpr int KEY_FRAGMENTS = KEY_DIM / MMA_DIM;

// What the second kernel needs for one token and head.
struct alignas(32) TokenTerms {
    // Its rows of T and of M.
    bf16 solve[CHUNK_TOKENS], mix[CHUNK_TOKENS];
    // The factors on what its query and its key recall, on its delta as that joins the state, and on the
    // state.
    float query_recall, key_recall, carry, chunk_decay;
};
static_assert(sizeof(TokenTerms) == TERMS_BYTES);

HOST_STRUCT(ChunkedDeltaRuleArgs);

// Neighbouring rows of a span. The tokens past its end repeat its last one.
struct Chunk {
    int first_row, count;

    DEVICE int row(int token) const {
        return first_row + min(token, count - 1);
    }
};

struct ChunkProducts {
    float key_key[CHUNK_TOKENS][CHUNK_TOKENS + 1], query_key[CHUNK_TOKENS][CHUNK_TOKENS + 1];
    float query_squares[CHUNK_TOKENS];
    float log_decay[CHUNK_TOKENS], beta[CHUNK_TOKENS];

    DEVICE void multiply(const bf16* q, const bf16* k) {
        Accumulator kk = {}, qk = {}, qq = {};
#pragma unroll
        for (int f = 0; f < KEY_FRAGMENTS; f++) {
            const Operand queries = load_operand(q + f * MMA_DIM), keys = load_operand(k + f * MMA_DIM);
            kk = mma(keys, keys, kk);
            qk = mma(queries, keys, qk);
            qq = mma(queries, queries, qq);
        }
#pragma unroll
        for (int i = 0; i < ACCUMULATOR_ELEMENTS; i++) {
            const int to = accumulator_row(i), from = mma_lane();
            key_key[to][from] = kk[i];
            query_key[to][from] = qk[i];
            if (to == from) query_squares[to] = qq[i];
        }
    }
};

// The grid is heads, runs, and the chunks of a run.
KERNEL(WAVE_SIZE) delta_terms(ChunkedDeltaRuleArgs launch) {
    __shared__ ChunkProducts products;
    const DeltaRuleArgs& args = launch.rule;
    const QueryRun run = launch.runs[blockIdx.y];
    const int skipped = blockIdx.z * CHUNK_TOKENS, head_index = blockIdx.x;
    if (skipped >= run.count) return;
    const Chunk chunk = {run.first_row + skipped, min(run.count - skipped, CHUNK_TOKENS)};
    const DeltaHead head(args, head_index, 0);

    const int own = mma_lane(), row = chunk.row(own);
    products.multiply(args.q[row] + head.key_start, args.k[row] + head.key_start);
    if (mma_lane_group() == 0) {
        products.log_decay[own] = own < chunk.count ? head.log_decay(widen(args.a[row][head_index])) : 0.0f;
        products.beta[own] = sigmoid(widen(args.b[row][head_index]));
    }
    __syncthreads();
    if (mma_lane_group() > 0) return;

    // A lane computes its own token's column of T, by forward substitution, and of M.
    float remainders[CHUNK_TOKENS] = {};
    float decay_so_far = 1, own_decay = 1, weight = 0;
#pragma unroll
    for (int token = 0; token < CHUNK_TOKENS; token++) {
        const float decay = expf(products.log_decay[token]),
                    k_factor = key_factor(products.key_key[token][token]);
        decay_so_far *= decay;
        // What this lane's key is multiplied by, as that token meets it.
        weight = token == own ? k_factor : weight * decay;
        own_decay = token == own ? decay_so_far : own_decay;

        const float solved =
            products.beta[token] * (float(token == own) - decay * k_factor * remainders[token]);
#pragma unroll
        for (int later = token + 1; later < CHUNK_TOKENS; later++) {
            remainders[later] =
                fmaf(solved * k_factor, products.key_key[later][token], decay * remainders[later]);
        }
        if (token >= chunk.count) continue;
        TokenTerms& terms = launch.terms[chunk.row(token)][head_index];
        assign(terms.solve[own], solved);
        assign(terms.mix[own],
               products.query_key[token][own] * query_factor(products.query_squares[token]) * weight);
    }
    if (own >= chunk.count) return;
    TokenTerms& terms = launch.terms[row][head_index];
    terms.query_recall = own_decay * query_factor(products.query_squares[own]);
    terms.key_recall = own_decay * key_factor(products.key_key[own][own]);
    terms.carry = weight;
    terms.chunk_decay = decay_so_far;
}

DEVICE Operand identity() {
    Accumulator ones = {};
#pragma unroll
    for (int i = 0; i < ACCUMULATOR_ELEMENTS; i++) {
        ones[i] = accumulator_row(i) == mma_lane();
    }
    return transpose_to_operand(ones);
}

// A wave takes 16 channels through a span. Each is a column in every accumulator, so a lane has only one.
struct ChannelState {
    // The transpose of S.
    Accumulator fragments[KEY_FRAGMENTS];

    template <class Visit>
    DEVICE void for_each_element(Visit visit) {
#pragma unroll
        for (int f = 0; f < KEY_FRAGMENTS; f++) {
#pragma unroll
            for (int i = 0; i < ACCUMULATOR_ELEMENTS; i++) {
                fragments[f][i] = visit(f * MMA_DIM + accumulator_row(i), fragments[f][i]);
            }
        }
    }

    DEVICE void advance(const ChunkedDeltaRuleArgs& launch, const DeltaHead& head, Chunk chunk, int channel) {
        const DeltaRuleArgs& args = launch.rule;
        const auto terms_of = [&](int token) -> const TokenTerms& {
            return launch.terms[chunk.row(token)][channel / VALUE_DIM];
        };
        const bf16* q = args.q[chunk.row(mma_lane())] + head.key_start;
        const bf16* k = args.k[chunk.row(mma_lane())] + head.key_start;

        Accumulator errors = {}, results = {};
#pragma unroll
        for (int f = 0; f < KEY_FRAGMENTS; f++) {
            const Operand state = transpose_to_operand(fragments[f]);
            errors = mma(load_operand(k + f * MMA_DIM), state, errors);
            results = mma(load_operand(q + f * MMA_DIM), state, results);
        }
#pragma unroll
        for (int i = 0; i < ACCUMULATOR_ELEMENTS; i++) {
            const int token = accumulator_row(i);
            errors[i] = widen(args.v[chunk.row(token)][channel]) - terms_of(token).key_recall * errors[i];
            results[i] *= terms_of(token).query_recall;
        }
        Accumulator deltas =
            mma(load_operand(terms_of(mma_lane()).solve), transpose_to_operand(errors), Accumulator{});
        results = mma(load_operand(terms_of(mma_lane()).mix), transpose_to_operand(deltas), results);
#pragma unroll
        for (int i = 0; i < ACCUMULATOR_ELEMENTS; i++) {
            const int token = accumulator_row(i);
            if (token < chunk.count) assign(args.y[chunk.row(token)][channel], results[i]);
            deltas[i] *= token < chunk.count ? terms_of(token).carry : 0.0f;
        }

        const Operand carried = transpose_to_operand(deltas), ones = identity();
        const float decay = terms_of(0).chunk_decay;
#pragma unroll
        for (int f = 0; f < KEY_FRAGMENTS; f++) {
            // A product with the identity turns the keys into an accumulator, which can be transposed.
            const Operand keys =
                transpose_to_operand(mma(load_operand(k + f * MMA_DIM), ones, Accumulator{}));
            fragments[f] = mma(keys, carried, fragments[f] * decay);
        }
    }
};

// The grid is runs of 16 channels, and runs of rows. Only the blocks of a span's first run have work.
KERNEL(WAVE_SIZE) chunked_delta_rule(ChunkedDeltaRuleArgs launch) {
    const int first_row = launch.runs[blockIdx.y].first_row;
    const Row row = launch.rule.rows[first_row];
    if (row.position != row.span_position) return;
    const int channel = blockIdx.x * MMA_DIM + mma_lane();
    const DeltaHead head(launch.rule, channel / VALUE_DIM, row.slot);
    float* stored = head.state + channel % VALUE_DIM * KEY_DIM;

    ChannelState state = {};
    // A sequence starts with a state of zeros.
    if (row.position > 0) state.for_each_element([&](int dim, float) { return stored[dim]; });
    for (int done = 0; done < row.span_rows; done += CHUNK_TOKENS) {
        state.advance(launch, head, {first_row + done, min(row.span_rows - done, CHUNK_TOKENS)}, channel);
    }
    state.for_each_element([&](int dim, float value) { return stored[dim] = value; });
}
