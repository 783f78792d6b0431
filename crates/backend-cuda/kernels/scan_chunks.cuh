// Mamba-2's selective scan for long spans, as matmuls over chunks of tokens. This is the state space duality
// of https://arxiv.org/abs/2405.21060.
//
// Within a chunk, let L[i] be the logarithm of the decay from its start through token i, and d[j] the time
// step of token j. With S as the state before the chunk, and the tokens as the rows of X, B and C:
//
//     M[i][j] = (C B^T)[i][j] * exp(L[i] - L[j]) * d[j], for j <= i      what token i reads of token j
//
//     Y = exp(L) * (C S^T) + M X                                         before the skip and the gate
//     S = exp(L[last]) * S + (exp(L[last] - L) * d * X)^T B
//
// scan_terms.cu computes M, and chunked_scan.cu does the rest.
//
// Defines: those of chunk.cuh; those of scan.cuh, in which X, B, C, Z and Y are bf16.
#ifndef SCAN_CHUNKS_CUH
#define SCAN_CHUNKS_CUH
#include "chunk.cuh"
#include "scan.cuh"

// A token's terms for one head are its row of M.
constexpr int TERMS = CHUNK_TOKENS;

HOST_STRUCT(ChunkedScanArgs);
#endif
