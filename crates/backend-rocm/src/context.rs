//! One opened GPU, and how the host waits for it.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use celer_env_config::rocm::RocmSettings;

use crate::hip::{self, Api, Status};

/// Between polls the host sleeps for this fraction of the time that it has already waited, so the delay that
/// polling adds is a small part of any wait.
const POLL_DIVISOR: u32 = 64;
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// One device, as its driver and its streams share it.
pub(crate) struct Context {
    api: Api,
    pub(crate) ordinal: c_int,
    pub(crate) integrated: bool,
    pub(crate) settings: RocmSettings,
    /// The watchdog has fired. Any call that waits for the GPU, as freeing does, would now never return.
    stuck: AtomicBool,
}

impl Context {
    pub(crate) fn new(api: Api, ordinal: c_int, integrated: bool, settings: RocmSettings) -> Self {
        Self { api, ordinal, integrated, settings, stuck: AtomicBool::new(false) }
    }

    /// Makes this device the thread's current one, and gives HIP's calls.
    pub(crate) fn bind(&self) -> Result<&Api> {
        ensure!(!self.stuck.load(Ordering::Relaxed), "the GPU is stuck; restart the process");
        // SAFETY: it takes only an integer.
        self.api.check(unsafe { (self.api.hipSetDevice)(self.ordinal) })?;
        Ok(&self.api)
    }

    pub(crate) fn has_watchdog(&self) -> bool {
        self.settings.watchdog_seconds > 0
    }

    /// Waits with `block`, or by polling `query` if there is a watchdog.
    pub(crate) fn wait(&self, block: impl Fn(&Api) -> Status, query: impl Fn(&Api) -> Status) -> Result<()> {
        let api = self.bind()?;
        if !self.has_watchdog() {
            return api.check(block(api));
        }
        let seconds = self.settings.watchdog_seconds as u64;
        let start = Instant::now();
        loop {
            // The clock is read first, so that a pause of this thread is never blamed on the GPU.
            let waited = start.elapsed();
            let status = query(api);
            if status != hip::hipErrorNotReady {
                return api.check(status);
            }
            if waited.as_secs() >= seconds {
                self.stuck.store(true, Ordering::Relaxed);
                bail!(
                    "the GPU did not answer in {seconds} s (MLX_ROCM_GPU_WATCHDOG_SECS); restart the process"
                );
            }
            thread::sleep((waited / POLL_DIVISOR).min(MAX_POLL_INTERVAL));
        }
    }
}
