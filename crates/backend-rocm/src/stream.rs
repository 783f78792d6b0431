//! A HIP stream, with its graphs and events.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, ptr};

use anyhow::{Context as _, Result};
use celer_gpu_kernels::{Address, Arg, Handle, Launch, Stream};

use crate::driver::Context;
use crate::hip::{self, Api, Status, hipMemcpyKind, hipStream_t};
use crate::staging::Staging;

pub(crate) struct HipStream {
    pub(crate) context: Arc<Context>,
    stream: Handle,
    staging: Staging,
    graphs: Vec<Handle>,
    events: Vec<Handle>,
}

impl HipStream {
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        let api = context.bound()?;
        // SAFETY: it writes the stream.
        let stream =
            unsafe { api.output(|new| (api.hipStreamCreateWithFlags)(new, hip::hipStreamNonBlocking))? };
        let (staging, graphs, events) = Default::default();
        Ok(Self { context, stream: Handle(stream as usize), staging, graphs, events })
    }

    /// Makes one call on this stream, and checks it.
    fn call(&self, call: impl FnOnce(&Api, hipStream_t) -> Status) -> Result<()> {
        let api = self.context.bound()?;
        api.check(call(api, self.stream.0 as _))
    }

    /// # Safety
    /// A side that is the host's is pinned, and is left alone until the stream has passed this point.
    unsafe fn start_copy(
        &self,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
        kind: hipMemcpyKind,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api, stream| unsafe { (api.hipMemcpyAsync)(to.cast(), from.cast(), bytes, kind, stream) })
    }

    pub(crate) fn has_passed(&self, event: Handle) -> Result<bool> {
        let api = self.context.bound()?;
        // SAFETY: the event is one of ours.
        let status = unsafe { (api.hipEventQuery)(event.0 as _) };
        if status == hip::hipErrorNotReady { Ok(false) } else { api.check(status).map(|()| true) }
    }
}

impl Stream for HipStream {
    fn upload(&mut self, to: Address, from: &[u8]) -> Result<()> {
        let mut staging = mem::take(&mut self.staging);
        let uploaded = staging.upload(self, to, from);
        self.staging = staging;
        uploaded
    }

    unsafe fn start_upload(&mut self, to: Address, from: *const [u8]) -> Result<()> {
        // SAFETY: the caller keeps `from` as it is.
        unsafe { self.start_copy(to.0 as _, from.cast(), from.len(), hip::hipMemcpyHostToDevice) }
    }

    unsafe fn start_download(&mut self, to: *mut [u8], from: Address) -> Result<()> {
        // SAFETY: the caller leaves `to` alone.
        unsafe { self.start_copy(to.cast(), from.0 as _, to.len(), hip::hipMemcpyDeviceToHost) }
    }

    fn copy(&mut self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        unsafe { self.start_copy(to.0 as _, from.0 as _, bytes, hip::hipMemcpyDeviceToDevice) }
    }

    fn zero(&mut self, at: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        self.call(|api, stream| unsafe { (api.hipMemsetAsync)(at.0 as _, 0, bytes, stream) })
    }

    fn launch(&mut self, function: Handle, launch: &Launch) -> Result<()> {
        let args = launch.args.iter().map(Arg::bytes).collect::<Result<Vec<_>>>()?;
        let mut pointers: Vec<*mut c_void> = args.iter().map(|arg| arg.as_ptr().cast_mut().cast()).collect();
        let &Launch { grid: [x, y, z], threads, shared, .. } = launch;
        let (function, args, extra) = (function.0 as _, pointers.as_mut_ptr(), ptr::null_mut());
        // SAFETY: a launch has an argument of the right size for each of its kernel's parameters, and HIP
        // copies them before it returns.
        self.call(|api, stream| unsafe {
            (api.hipModuleLaunchKernel)(function, x, y, z, threads, 1, 1, shared, stream, args, extra)
        })
        .with_context(|| format!("launching `{}` on a grid of {:?}", launch.kernel.entry, launch.grid))
    }

    fn record(&mut self, launches: &[(Handle, Launch)]) -> Result<Handle> {
        let (context, stream) = (self.context.clone(), self.stream.0 as _);
        let api = context.bound()?;
        // SAFETY: the capture always ends before this returns, and each call writes a handle.
        let graph = unsafe {
            api.check((api.hipStreamBeginCapture)(stream, hip::hipStreamCaptureModeRelaxed))?;
            let captured = launches.iter().try_for_each(|(function, launch)| self.launch(*function, launch));
            let template =
                captured.and(api.output(|template| (api.hipStreamEndCapture)(stream, template)))?;
            let graph = api.output(|graph| (api.hipGraphInstantiateWithFlags)(graph, template, 0));
            (api.hipGraphDestroy)(template);
            Handle(graph? as usize)
        };
        self.graphs.push(graph);
        Ok(graph)
    }

    fn replay(&mut self, graph: Handle) -> Result<()> {
        // SAFETY: the graph is one of ours.
        self.call(|api, stream| unsafe { (api.hipGraphLaunch)(graph.0 as _, stream) })
    }

    fn forget_graph(&mut self, graph: Handle) {
        // Unlike CUDA, HIP does not promise that a replay outlives its graph.
        if let (Some(index), Ok(())) = (self.graphs.iter().position(|&own| own == graph), self.finish()) {
            self.graphs.swap_remove(index);
            // SAFETY: the graph is one of ours, and is at rest. If this fails, it is only leaked.
            let _ = self.call(|api, _| unsafe { (api.hipGraphExecDestroy)(graph.0 as _) });
        }
    }

    fn new_event(&mut self, timed: bool) -> Result<Handle> {
        let api = self.context.bound()?;
        let flags = if timed { hip::hipEventDefault } else { hip::hipEventDisableTiming };
        // SAFETY: it writes the event.
        let event =
            Handle(unsafe { api.output(|event| (api.hipEventCreateWithFlags)(event, flags))? } as usize);
        self.events.push(event);
        Ok(event)
    }

    fn mark(&mut self, event: Handle) -> Result<()> {
        // SAFETY: the event is one of ours.
        self.call(|api, stream| unsafe { (api.hipEventRecord)(event.0 as _, stream) })
    }

    fn wait(&mut self, event: Handle) -> Result<()> {
        let event = event.0 as _;
        // SAFETY: the event is one of ours.
        unsafe { self.context.wait(|api| (api.hipEventSynchronize)(event), |api| (api.hipEventQuery)(event)) }
    }

    fn between(&mut self, start: Handle, end: Handle) -> Result<Duration> {
        let api = self.context.bound()?;
        // SAFETY: the events are ours, and it writes the time.
        let millis =
            unsafe { api.output(|millis| (api.hipEventElapsedTime)(millis, start.0 as _, end.0 as _))? };
        Ok(Duration::try_from_secs_f32(millis / 1e3).unwrap_or_default())
    }

    fn finish(&mut self) -> Result<()> {
        let own = self.stream.0 as _;
        // SAFETY: the stream is ours.
        unsafe { self.context.wait(|api| (api.hipStreamSynchronize)(own), |api| (api.hipStreamQuery)(own))? };
        self.staging = Staging::default();
        Ok(())
    }
}

impl Drop for HipStream {
    fn drop(&mut self) {
        // A stream that has failed copies nothing more, and one that is stuck is left as it is.
        let _ = self.finish();
        let Ok(api) = self.context.bound() else { return };
        // SAFETY: all of these are ours, and are not used again.
        unsafe {
            for graph in &self.graphs {
                (api.hipGraphExecDestroy)(graph.0 as _);
            }
            for event in &self.events {
                (api.hipEventDestroy)(event.0 as _);
            }
            (api.hipStreamDestroy)(self.stream.0 as _);
        }
    }
}
