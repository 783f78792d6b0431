//! The ops that choose by a row's adapter.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, Adapt};

use super::elementwise::fill_launcher;
use crate::launch::block_threads;
use crate::provider::NAME;
use crate::{Builder, KernelSource, Launcher, RowsArg, kernel_file, kernel_struct, provide};

provide!(ops::ADAPT, NAME, adapt);
provide!(ops::ADAPTER_MATRICES, NAME, adapter_matrices);

kernel_struct! {
    struct AdaptArgs {
        base: RowsArg as "Rows<Y>",
        other: RowsArg as "Rows<OTHER>",
        adapter_ids: RowsArg as "Rows<u32>",
        y: RowsArg as "Rows<Y>",
        /// For `REPLACES`: the id of the adapter whose rows take `other`.
        replacing_adapter: u32,
    }

    struct AdapterMatricesArgs {
        adapter_ids: RowsArg as "Rows<u32>",
        /// Absent if a row goes through all of its adapter's matrices.
        expert_ids: RowsArg as "Rows<u32>",
        ids: RowsArg as "Rows<u32>",
        /// The matrices of one adapter.
        each: u32,
    }
}

fn adapt(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let replacing_adapter = match *call.node.expect(ops::ADAPT)? {
        Adapt::Add => None,
        Adapt::ReplaceFor(adapter) => Some(adapter),
    };
    let [base, other, adapter_ids] = builder.tensors(&call.inputs);
    let [y] = builder.tensors(&call.outputs);
    let kernel = KernelSource::new(kernel_file!("adapt.cu"), "adapt")
        .define("OTHER", other.dtype)
        .define("REPLACES", replacing_adapter.is_some());
    let args = AdaptArgs {
        base: base.arg(),
        other: other.arg(),
        adapter_ids: adapter_ids.arg(),
        y: y.arg(),
        replacing_adapter: replacing_adapter.unwrap_or_default(),
    };
    Ok(fill_launcher(kernel, y, move |_| args))
}

fn adapter_matrices(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let [adapter_ids, expert_ids] = builder.tensors(&call.inputs);
    let [ids] = builder.tensors(&call.outputs);
    let threads = block_threads(ids.width);
    let kernel =
        KernelSource::new(kernel_file!("adapter_matrices.cu"), "adapter_matrices").define("THREADS", threads);
    let args = AdapterMatricesArgs {
        adapter_ids: adapter_ids.arg(),
        expert_ids: expert_ids.arg(),
        ids: ids.arg(),
        each: *call.node.expect(ops::ADAPTER_MATRICES)? as u32,
    };
    Ok(Box::new(move |step, out| {
        out.push(kernel.launch([step.count(ids.rows), 1, 1], threads).inlinable().args(args));
    }))
}
