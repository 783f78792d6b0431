//! A bare HIP stream, with the copies and events that are queued on it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use celer_gpu_kernels::{Address, Handle};

use crate::context::Context;
use crate::hip::{self, Api, Status, hipMemcpyKind, hipStream_t};

/// Its owner [finishes](Queue::finish) it before dropping it.
pub(crate) struct Queue {
    pub(crate) context: Arc<Context>,
    stream: Handle,
    events: Vec<Handle>,
}

impl Queue {
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        let api = context.bind()?;
        // SAFETY: it writes the stream.
        let stream =
            unsafe { api.output(|new| (api.hipStreamCreateWithFlags)(new, hip::hipStreamNonBlocking))? };
        Ok(Self { context, stream: Handle(stream as usize), events: Vec::new() })
    }

    pub(crate) fn raw(&self) -> hipStream_t {
        self.stream.0 as _
    }

    /// Makes one call on this stream, and checks it.
    pub(crate) fn call(&self, call: impl FnOnce(&Api, hipStream_t) -> Status) -> Result<()> {
        let api = self.context.bind()?;
        api.check(call(api, self.raw()))
    }

    /// # Safety
    /// A side that is the host's is pinned, and is left alone until the stream has passed this point.
    pub(crate) unsafe fn start_copy(
        &self,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
        kind: hipMemcpyKind,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call(|api, stream| unsafe { (api.hipMemcpyAsync)(to.cast(), from.cast(), bytes, kind, stream) })
    }

    /// # Safety
    /// `from` is pinned, and is left alone until the stream has passed this point.
    pub(crate) unsafe fn start_upload(&self, to: Address, from: *const [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start_copy(to.0 as _, from.cast(), from.len(), hip::hipMemcpyHostToDevice) }
    }

    /// An event that lasts as long as the queue.
    pub(crate) fn new_event(&mut self, timed: bool) -> Result<Handle> {
        let api = self.context.bind()?;
        let flags = if timed { hip::hipEventDefault } else { hip::hipEventDisableTiming };
        // SAFETY: it writes the event.
        let raw = unsafe { api.output(|event| (api.hipEventCreateWithFlags)(event, flags))? };
        let event = Handle(raw as usize);
        self.events.push(event);
        Ok(event)
    }

    /// Puts the event after all that is queued so far.
    pub(crate) fn mark(&self, event: Handle) -> Result<()> {
        // SAFETY: the event is one of ours.
        self.call(|api, stream| unsafe { (api.hipEventRecord)(event.0 as _, stream) })
    }

    pub(crate) fn has_passed(&self, event: Handle) -> Result<bool> {
        let api = self.context.bind()?;
        // SAFETY: the event is one of ours.
        let status = unsafe { (api.hipEventQuery)(event.0 as _) };
        if status == hip::hipErrorNotReady {
            return Ok(false);
        }
        api.check(status)?;
        Ok(true)
    }

    pub(crate) fn wait(&self, event: Handle) -> Result<()> {
        let event = event.0 as _;
        // SAFETY: the event is one of ours.
        unsafe { self.context.wait(|api| (api.hipEventSynchronize)(event), |api| (api.hipEventQuery)(event)) }
    }

    /// The time between two timed events that have passed.
    pub(crate) fn between(&self, start: Handle, end: Handle) -> Result<Duration> {
        let api = self.context.bind()?;
        // SAFETY: the events are ours, and it writes the time.
        let millis =
            unsafe { api.output(|millis| (api.hipEventElapsedTime)(millis, start.0 as _, end.0 as _))? };
        Ok(Duration::try_from_secs_f32(millis / 1e3).unwrap_or_default())
    }

    /// Waits for all that is queued.
    pub(crate) fn finish(&self) -> Result<()> {
        let raw = self.raw();
        // SAFETY: the stream is ours.
        unsafe { self.context.wait(|api| (api.hipStreamSynchronize)(raw), |api| (api.hipStreamQuery)(raw)) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let Ok(api) = self.context.bind() else { return };
        // SAFETY: the events and the stream are ours, and are not used again.
        unsafe {
            for event in &self.events {
                (api.hipEventDestroy)(event.0 as _);
            }
            (api.hipStreamDestroy)(self.raw());
        }
    }
}
