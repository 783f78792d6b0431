//! The text of a `wgmma` instruction for wgmma.cuh, whose operand lists the preprocessor can't count out.

use std::ops::Range;

use celer_gpu_kernels::KernelSource;

pub(super) struct Wgmma {
    tokens: usize,
    /// The end of its name: its K, and the types of C, A and B.
    suffix: &'static str,
    /// Its last operands, which say to negate and to transpose nothing. FP8 can't be transposed.
    flags: &'static str,
}

impl Wgmma {
    pub(super) fn bf16(tokens: usize) -> Self {
        Self { tokens, suffix: "k16.f32.bf16.bf16", flags: "1, 1, 0" }
    }

    pub(super) fn fp8(tokens: usize) -> Self {
        Self { tokens, suffix: "k32.f32.e4m3.e4m3", flags: "1, 1" }
    }

    pub(super) fn define_in(&self, kernel: KernelSource) -> KernelSource {
        kernel
            .define("WGMMA_TOKENS", self.tokens)
            .define("WGMMA_INSTRUCTION", self.instruction())
            .define("WGMMA_ACCUMULATORS(c)", self.constraints())
    }

    /// A warpgroup's 128 threads hold 64 sums for each token.
    fn accumulators(&self) -> usize {
        self.tokens / 2
    }

    /// It is a C string. Its operands are the accumulators, the four registers of the A fragment, the descriptor of
    /// B, and whether to accumulate.
    fn instruction(&self) -> String {
        let Self { tokens, suffix, flags } = self;
        let operands =
            |indices: Range<usize>| Vec::from_iter(indices.map(|index| format!("%{index}"))).join(",");
        let first_a = self.accumulators();
        let first_b = first_a + 4;
        let c = operands(0..first_a);
        let a = operands(first_a..first_b);
        let rest = operands(first_b..first_b + 2);
        format!("\"wgmma.mma_async.sync.aligned.m64n{tokens}{suffix} {{{c}}}, {{{a}}}, {rest}, {flags};\"")
    }

    /// The `asm` constraints that bind the accumulators to the array `c`.
    fn constraints(&self) -> String {
        Vec::from_iter((0..self.accumulators()).map(|index| format!("\"+f\"(c[{index}])"))).join(",")
    }
}
