//! An allocation that the Vulkan driver itself refuses. The test limits its process's memory, so it has one to itself.

#![cfg(target_os = "linux")]

use celer_backend_metal as _;
use celer_core::{Backend, DType, DeviceOptions, Graph, Limits, Plan, PlanOptions, Slab, Weight, ops};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

#[test]
#[ignore = "needs a Vulkan driver that notices when memory runs out, as Mesa 22's lavapipe does and 26's does not"]
fn a_refused_allocation_is_an_error_that_the_device_survives() {
    let vulkan = Backend::all().into_iter().find(|backend| backend.name == "vulkan").unwrap();
    let gpu = (vulkan.open)(&DeviceOptions { by_name: true, ..DeviceOptions::default() }).unwrap();
    let load = |mebibytes| {
        let mut graph = Graph::default();
        let table = graph.add_weight(Weight::from_slab("table", Slab::dense(DType::F32, 64, &[0.0; 64])));
        let ids = graph.token_ids();
        let x = graph.op(ops::EMBED, [ids], ops::Embed { table, scale: 1.0 })?;
        let logits = graph.op(ops::SELECT_ROWS, [x], ())?;
        graph.states.add_recurrent((1 << 20) / size_of::<f32>());
        let limits =
            Limits { rows: 1, outputs: 1, spans: 1, context: 1, blocks: Vec::new(), slots: mebibytes };
        gpu.load(Plan::new(graph.finish(logits).unwrap(), gpu.abilities(), limits, &PlanOptions::default())?)
            .map(drop)
    };
    load(1).unwrap();

    // A software driver's memory is the host's, which Linux would promise without end.
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.split_once("VmSize:").unwrap().1.split_whitespace().next().unwrap();
    let (usual, most) = getrlimit(Resource::RLIMIT_AS).unwrap();
    setrlimit(Resource::RLIMIT_AS, (kibibytes.parse::<u64>().unwrap() << 10) + (1 << 30), most).unwrap();
    let refused = load(1 << 20);
    setrlimit(Resource::RLIMIT_AS, usual, most).unwrap();

    let error = format!("{:#}", refused.unwrap_err());
    assert!(error.starts_with("the GPU is out of memory; lower --ctx-size"), "{error}");
    load(1).unwrap();
}
