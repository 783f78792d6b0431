//! Bounds the open connections, and how long one may stall.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{Instant, Sleep, sleep};

/// The open connections. When they are at their limit, a new one takes the place of the one that has been quiet
/// longest, so that idle and stalled clients can't shut the others out.
pub(crate) struct Connections {
    limit: usize,
    open: Vec<Connection>,
}

struct Connection {
    task: JoinHandle<()>,
    activity: Arc<Activity>,
}

impl Connections {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, open: Vec::new() }
    }

    /// Says whether there is room for one more. There is none only if the server is working for them all.
    pub(crate) async fn make_room(&mut self) -> bool {
        if self.open.len() >= self.limit {
            self.open.retain(|connection| !connection.task.is_finished());
        }
        if self.open.len() < self.limit {
            return true;
        }
        let quiet = self
            .open
            .iter()
            .enumerate()
            .filter_map(|(index, connection)| Some((connection.activity.quiet_since()?, index)));
        let Some((_, quietest)) = quiet.min() else { return false };
        self.open.swap_remove(quietest).task.abort();
        // Its file is closed when its task next runs.
        yield_now().await;
        true
    }

    pub(crate) fn add(&mut self, task: JoinHandle<()>, activity: Arc<Activity>) {
        self.open.push(Connection { task, activity });
    }
}

/// What one connection is doing.
pub(crate) struct Activity {
    last_transfer: Mutex<Instant>,
    requests: AtomicUsize,
}

/// While one lives, its connection is waiting for the server and not the other way round.
pub(crate) struct Working(Arc<Activity>);

impl Default for Activity {
    fn default() -> Self {
        Self { last_transfer: Instant::now().into(), requests: 0.into() }
    }
}

impl Activity {
    pub(crate) fn work(self: Arc<Self>) -> Working {
        self.requests.fetch_add(1, Ordering::Relaxed);
        Working(self)
    }

    fn note_transfer(&self) {
        *self.last_transfer.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }

    fn quiet_since(&self) -> Option<Instant> {
        if self.requests.load(Ordering::Relaxed) > 0 {
            return None;
        }
        Some(*self.last_transfer.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        self.0.note_transfer();
        self.0.requests.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A socket that notes its transfers, and fails once its reader has taken nothing for too long.
pub(crate) struct Socket {
    stream: TcpStream,
    pub(crate) activity: Arc<Activity>,
    patience: Duration,
    /// Runs while a write is blocked.
    stall: Option<Pin<Box<Sleep>>>,
}

impl Socket {
    pub(crate) fn new(stream: TcpStream, patience: Duration) -> Self {
        // A token is a small write that must not wait for the next.
        _ = stream.set_nodelay(true);
        Self { stream, activity: Arc::default(), patience, stall: None }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.stream).poll_read(cx, buffer));
        self.activity.note_transfer();
        Poll::Ready(read)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write_vectored(cx, parts) {
            self.stall = None;
            self.activity.note_transfer();
            return Poll::Ready(written);
        }
        let patience = self.patience;
        ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    /// Without this, hyper would copy each response into a buffer of its own, which no budget covers.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
