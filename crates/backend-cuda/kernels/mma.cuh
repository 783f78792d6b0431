// The tensor cores' warp-level matmul, `mma.m16n8k16`, and the loads that feed it.
//
// A warp holds each matrix as a fragment: a few registers in every lane. Four neighbouring lanes are a quad.
// Below, q = lane / 4 is the quad, and c = 2 * (lane % 4). A register of A or B is a bf16x2.
//
//   A: 16 x 16                             B: 16 x 8              C: 16 x 8, in f32
//              k = c, c+1   k = c+8, c+9                  n = q               n = c   n = c+1
//             +------------+------------+                +------+            +-------+-------+
//   m = q     |    a[0]    |    a[2]    |   k = c, c+1   | b[0] |  m = q     | c[0]  | c[1]  |
//             +------------+------------+                +------+            +-------+-------+
//   m = q + 8 |    a[1]    |    a[3]    |   k = c+8, c+9 | b[1] |  m = q + 8 | c[2]  | c[3]  |
//             +------------+------------+                +------+            +-------+-------+
//
// Rows 0 to 7 of A and C are half 0, and rows 8 to 15 are half 1.
//
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
#ifndef MMA_CUH
#define MMA_CUH
#include "ptx.cuh"

constexpr int MMA_M = 16, MMA_N = 8, MMA_K = 16;
// The registers of each fragment in one lane.
constexpr int A_REGISTERS = 4, B_REGISTERS = 2, C_REGISTERS = 4;
constexpr int QUAD_LANES = 4;
constexpr int HALF_ROWS = MMA_M / 2;

// The half of a C fragment that register `i` is in.
DEVICE constexpr int c_half(int i) {
    return i / 2;
}

// The row of an A or C fragment that a lane holds in one half.
DEVICE constexpr int fragment_row(int lane, int half) {
    return lane / QUAD_LANES + HALF_ROWS * half;
}

// The column of a C fragment that a lane holds in register `i`.
DEVICE constexpr int c_column(int lane, int i) {
    return 2 * (lane % QUAD_LANES) + i % 2;
}

// Computes C += A B.
DEVICE void mma(float* c, const u32* a, const u32* b) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// `ldmatrix` loads four 8 x 8 matrices of 16-bit elements from shared memory, each into one register. Lane l
// gives the address of row l % 8 of matrix l / 8, so the rows need not be neighbours. Quad q then receives
// row q of every matrix:
//
//   elements    0, 1      2, 3     4, 5     6, 7
//            +---------+--------+--------+--------+
//   row q    | lane 4q | 4q + 1 | 4q + 2 | 4q + 3 |
//            +---------+--------+--------+--------+
constexpr int LDMATRIX_COUNT = 4, LDMATRIX_ROWS = 8, LDMATRIX_COLS = 8;
constexpr int LDMATRIX_ROW_BYTES = LDMATRIX_COLS * sizeof(bf16);

DEVICE void ldmatrix(u32* to, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// The same, but quad q receives column q of each matrix.
DEVICE void ldmatrix_transposed(u32* to, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Transposes an 8 x 8 matrix that the warp holds as `ldmatrix` leaves it.
DEVICE u32 transposed(u32 matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}
#endif
