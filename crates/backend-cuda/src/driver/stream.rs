//! A CUDA stream, with its graphs and events.

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use anyhow::{Context as _, Result};
use celer_gpu_kernels::{Address, Arg, Handle, Launch, Stream};
use cudarc::driver::sys::{self, CUlaunchAttributeID as AttributeId};

use super::api::{Context, check, output};

pub(super) struct CudaStream {
    context: Context,
    stream: Handle,
    /// Lets each kernel start while the one before still runs.
    overlap: bool,
    graphs: Vec<Handle>,
    events: Vec<Handle>,
}

impl CudaStream {
    pub(super) fn new(context: Context, overlap: bool) -> Result<Self> {
        context.bind()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes the stream.
        let stream = Handle(unsafe { output(|stream| sys::cuStreamCreate(stream, flags))? } as usize);
        Ok(Self { context, stream, overlap, graphs: Vec::new(), events: Vec::new() })
    }

    /// The stream, with its context made current.
    fn bound(&self) -> Result<sys::CUstream> {
        self.context.bind()?;
        Ok(self.stream.0 as sys::CUstream)
    }

    fn attributes(&self, launch: &Launch) -> Vec<sys::CUlaunchAttribute> {
        let mut attributes = Vec::new();
        // A cooperative kernel needs the whole device, so there is nothing for it to overlap.
        if launch.cooperative {
            attributes.push(attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, ENABLED));
        } else if self.overlap {
            attributes
                .push(attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, ENABLED));
        }
        if launch.clustered {
            attributes
                .push(attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [1, 1, launch.grid[2]]));
        }
        attributes
    }
}

/// The value of an attribute that is a flag.
const ENABLED: [u32; 3] = [1, 0, 0];

/// A launch attribute whose value starts with these words.
fn attribute(id: AttributeId, words: [u32; 3]) -> sys::CUlaunchAttribute {
    // SAFETY: the value is a union of plain integers, which is larger than three words.
    let value = unsafe {
        let mut value: sys::CUlaunchAttributeValue = std::mem::zeroed();
        ptr::from_mut(&mut value).cast::<[u32; 3]>().write(words);
        value
    };
    sys::CUlaunchAttribute { id, pad: [0; 4], value }
}

impl Stream for CudaStream {
    fn upload(&mut self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the driver has staged pageable memory by the time that it returns.
        unsafe { self.start_upload(to, from) }
    }

    unsafe fn start_upload(&mut self, to: Address, from: *const [u8]) -> Result<()> {
        // SAFETY: the caller keeps `from` as it is.
        check(unsafe { sys::cuMemcpyHtoDAsync_v2(to.0, from.cast(), from.len(), self.bound()?) })
    }

    unsafe fn start_download(&mut self, to: *mut [u8], from: Address) -> Result<()> {
        // SAFETY: the caller leaves `to` alone.
        check(unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from.0, to.len(), self.bound()?) })
    }

    fn copy(&mut self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        check(unsafe { sys::cuMemcpyDtoDAsync_v2(to.0, from.0, bytes, self.bound()?) })
    }

    fn zero(&mut self, at: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        check(unsafe { sys::cuMemsetD8Async(at.0, 0, bytes, self.bound()?) })
    }

    fn launch(&mut self, function: Handle, launch: &Launch) -> Result<()> {
        let stream = self.bound()?;
        let args = launch.args.iter().map(Arg::bytes).collect::<Result<Vec<_>>>()?;
        let mut pointers: Vec<*mut c_void> = args.iter().map(|arg| arg.as_ptr().cast_mut().cast()).collect();
        let mut attributes = self.attributes(launch);
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: a launch has an argument of the right size for each of its kernel's parameters, and the
        // driver copies them before it returns.
        check(unsafe {
            sys::cuLaunchKernelEx(&config, function.0 as _, pointers.as_mut_ptr(), ptr::null_mut())
        })
        .with_context(|| format!("launching `{}` on a grid of {:?}", launch.kernel.entry, launch.grid))
    }

    fn record(&mut self, launches: &[(Handle, Launch)]) -> Result<Handle> {
        let stream = self.bound()?;
        // SAFETY: the capture always ends before this returns, and each call writes its result.
        let graph = unsafe {
            check(sys::cuStreamBeginCapture_v2(
                stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            ))?;
            let captured = launches.iter().try_for_each(|(function, launch)| self.launch(*function, launch));
            let template = output(|template| sys::cuStreamEndCapture(stream, template));
            let template = captured.and(template)?;
            let graph = output(|graph| sys::cuGraphInstantiateWithFlags(graph, template, 0));
            sys::cuGraphDestroy(template);
            Handle(graph? as usize)
        };
        self.graphs.push(graph);
        Ok(graph)
    }

    fn replay(&mut self, graph: Handle) -> Result<()> {
        // SAFETY: the graph is one of ours.
        check(unsafe { sys::cuGraphLaunch(graph.0 as _, self.bound()?) })
    }

    fn forget_graph(&mut self, graph: Handle) {
        let Some(index) = self.graphs.iter().position(|&own| own == graph) else { return };
        if self.context.bind().is_ok() {
            // SAFETY: the graph is one of ours, and the driver lets a replay that is under way finish.
            unsafe { sys::cuGraphExecDestroy(self.graphs.swap_remove(index).0 as _) };
        }
    }

    fn new_event(&mut self, timed: bool) -> Result<Handle> {
        self.bound()?;
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        // SAFETY: it writes the event.
        let event = Handle(unsafe { output(|event| sys::cuEventCreate(event, flags))? } as usize);
        self.events.push(event);
        Ok(event)
    }

    fn mark(&mut self, event: Handle) -> Result<()> {
        // SAFETY: the event is one of ours.
        check(unsafe { sys::cuEventRecord(event.0 as _, self.bound()?) })
    }

    fn wait(&mut self, event: Handle) -> Result<()> {
        self.bound()?;
        // SAFETY: the event is one of ours.
        check(unsafe { sys::cuEventSynchronize(event.0 as _) })
    }

    fn between(&mut self, start: Handle, end: Handle) -> Result<Duration> {
        self.bound()?;
        // SAFETY: the events are ours, and it writes the time.
        let millis = unsafe { output(|millis| sys::cuEventElapsedTime(millis, start.0 as _, end.0 as _))? };
        Ok(Duration::try_from_secs_f32(millis / 1e3).unwrap_or_default())
    }

    fn finish(&mut self) -> Result<()> {
        // SAFETY: the stream is ours.
        check(unsafe { sys::cuStreamSynchronize(self.bound()?) })
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        let Ok(stream) = self.bound() else { return };
        // SAFETY: all of these are ours, and are not used again.
        unsafe {
            for graph in &self.graphs {
                sys::cuGraphExecDestroy(graph.0 as _);
            }
            for event in &self.events {
                sys::cuEventDestroy_v2(event.0 as _);
            }
            sys::cuStreamDestroy_v2(stream);
        }
    }
}
