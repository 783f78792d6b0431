// The gated delta rule for long spans, as matmuls over chunks of tokens. For the derivation, see
// "Parallelizing Linear Transformers with the Delta Rule" (https://arxiv.org/abs/2406.06484).
//
// Within a chunk, let L[i] be the logarithm of the decay from its start through token i. With S as the state
// before the chunk, and the tokens as the rows of Q, K and V:
//
//     A[i][j] = beta[i] * (K K^T)[i][j] * exp(L[i] - L[j]), for j < i    what token j's delta takes from i's
//     T       = (I + A)^-1 diag(beta)
//     M[i][j] = (Q K^T)[i][j] * exp(L[i] - L[j]), for j <= i             what token i reads of token j
//
//     D = T (V - exp(L) * (K S^T))                                       every token's delta
//     Y = exp(L) * (Q S^T) + M D
//     S = exp(L[last]) * S + (exp(L[last] - L) * D)^T K
//
// delta_terms.cu computes T and M, and chunked_delta_rule.cu does the rest. Both multiply the queries and
// keys as they are given, and scale the products afterwards.
//
// Defines: those of chunk.cuh; those of delta_rule.cuh, in which Q, K, V and Y are bf16.
#ifndef DELTA_CHUNKS_CUH
#define DELTA_CHUNKS_CUH
#include "chunk.cuh"
#include "delta_rule.cuh"

// A token's terms for one head are its row of T, and then its row of M.
constexpr int T_START = 0, M_START = CHUNK_TOKENS, TERMS = 2 * CHUNK_TOKENS;

HOST_STRUCT(ChunkedDeltaRuleArgs);
#endif
