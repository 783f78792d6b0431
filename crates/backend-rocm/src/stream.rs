//! The [`Stream`] that programs run on: a HIP stream with its launches, graphs and staged uploads.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use celer_gpu_kernels::{Address, Arg, Handle, Launch, Stream};

use crate::context::Context;
use crate::hip::{self, hipGraph_t};
use crate::queue::Queue;
use crate::staging::Staging;

pub(crate) struct HipStream {
    // It is dropped first, so that nothing can still be copying from the staging memory.
    queue: Queue,
    staging: Staging,
    graphs: Vec<Handle>,
}

impl HipStream {
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        let staging = Staging::new(&context.settings);
        Ok(Self { queue: Queue::new(context)?, staging, graphs: Vec::new() })
    }

    /// The launches as a graph, which must be instantiated before it can run.
    fn capture(&mut self, launches: &[(Handle, Launch)]) -> Result<hipGraph_t> {
        let context = self.queue.context.clone();
        let api = context.bind()?;
        let stream = self.queue.raw();
        // SAFETY: the stream is ours.
        api.check(unsafe { (api.hipStreamBeginCapture)(stream, hip::hipStreamCaptureModeRelaxed) })?;
        let launched = launches.iter().try_for_each(|(function, launch)| self.launch(*function, launch));
        // The capture must end even if a launch failed, or the stream would be of no more use.
        // SAFETY: it writes the graph.
        let graph = unsafe { api.output(|graph| (api.hipStreamEndCapture)(stream, graph)) };
        launched?;
        graph
    }
}

impl Stream for HipStream {
    fn upload(&mut self, to: Address, from: &[u8]) -> Result<()> {
        self.staging.upload(&mut self.queue, to, from)
    }

    unsafe fn start_upload(&mut self, to: Address, from: *const [u8]) -> Result<()> {
        // SAFETY: the caller keeps `from` as it is.
        unsafe { self.queue.start_upload(to, from) }
    }

    unsafe fn start_download(&mut self, to: *mut [u8], from: Address) -> Result<()> {
        // SAFETY: the caller leaves `to` alone.
        unsafe { self.queue.start_copy(to.cast(), from.0 as _, to.len(), hip::hipMemcpyDeviceToHost) }
    }

    fn copy(&mut self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        unsafe { self.queue.start_copy(to.0 as _, from.0 as _, bytes, hip::hipMemcpyDeviceToDevice) }
    }

    fn zero(&mut self, at: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        self.queue.call(|api, stream| unsafe { (api.hipMemsetAsync)(at.0 as _, 0, bytes, stream) })
    }

    fn launch(&mut self, function: Handle, launch: &Launch) -> Result<()> {
        let args = launch.args.iter().map(Arg::bytes).collect::<Result<Vec<_>>>()?;
        let mut pointers: Vec<*mut c_void> = args.iter().map(|arg| arg.as_ptr().cast_mut().cast()).collect();
        let &Launch { grid: [x, y, z], threads, shared, .. } = launch;
        let function = function.0 as _;
        let args = pointers.as_mut_ptr();
        let no_extra = ptr::null_mut();
        // SAFETY: a launch has an argument of the right size for each of its kernel's parameters, and HIP
        // copies them before it returns.
        let launched = self.queue.call(|api, stream| unsafe {
            (api.hipModuleLaunchKernel)(function, x, y, z, threads, 1, 1, shared, stream, args, no_extra)
        });
        launched
            .with_context(|| format!("launching `{}` on a grid of {:?}", launch.kernel.entry, launch.grid))
    }

    fn record(&mut self, launches: &[(Handle, Launch)]) -> Result<Handle> {
        let captured = self.capture(launches)?;
        let api = self.queue.context.bind()?;
        // SAFETY: the first call writes a handle, which does not need the captured graph afterwards.
        let executable = unsafe {
            let executable = api.output(|graph| (api.hipGraphInstantiateWithFlags)(graph, captured, 0));
            (api.hipGraphDestroy)(captured);
            executable?
        };
        let graph = Handle(executable as usize);
        self.graphs.push(graph);
        Ok(graph)
    }

    fn replay(&mut self, graph: Handle) -> Result<()> {
        // SAFETY: the graph is one of ours.
        self.queue.call(|api, stream| unsafe { (api.hipGraphLaunch)(graph.0 as _, stream) })
    }

    fn forget_graph(&mut self, graph: Handle) {
        // Unlike CUDA, HIP does not promise that a replay outlives its graph.
        if self.finish().is_err() {
            return;
        }
        let Some(index) = self.graphs.iter().position(|&own| own == graph) else { return };
        self.graphs.swap_remove(index);
        // SAFETY: the graph is one of ours, and is at rest. If this fails, it is only leaked.
        let _ = self.queue.call(|api, _| unsafe { (api.hipGraphExecDestroy)(graph.0 as _) });
    }

    fn new_event(&mut self, timed: bool) -> Result<Handle> {
        self.queue.new_event(timed)
    }

    fn mark(&mut self, event: Handle) -> Result<()> {
        self.queue.mark(event)
    }

    fn wait(&mut self, event: Handle) -> Result<()> {
        self.queue.wait(event)
    }

    fn between(&mut self, start: Handle, end: Handle) -> Result<Duration> {
        self.queue.between(start, end)
    }

    fn finish(&mut self) -> Result<()> {
        self.queue.finish()?;
        self.staging.release();
        Ok(())
    }
}

impl Drop for HipStream {
    fn drop(&mut self) {
        // A stream that has failed copies nothing more, and one that is stuck is left as it is.
        let _ = self.finish();
        let Ok(api) = self.queue.context.bind() else { return };
        for graph in &self.graphs {
            // SAFETY: the graph is one of ours, and is not used again.
            unsafe { (api.hipGraphExecDestroy)(graph.0 as _) };
        }
    }
}
