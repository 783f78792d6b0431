//! The providers of matmuls.
//!
//! For each shape of step, [`provider`] chooses a [`strategy`], divides the step's [`work`], and launches
//! [`gemv`] or [`gemm`]. [`fused_moe`] takes over the two matmuls of an expert block in decoding.

mod call;
mod dequantize;
mod fused_moe;
mod gemm;
mod gemv;
mod provider;
mod strategy;
mod work;
