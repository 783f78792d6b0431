//! Accepts connections until it is told to stop, and then drains them.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use celer::Model;
use futures_util::future::{Either, select};
use futures_util::stream::{self, Stream, StreamExt};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};

use crate::access::Access;
use crate::service::Service;
use crate::{Options, limits, routes};

/// Templates and grammars recurse as deep as a body nests.
const STACK_BYTES: usize = 16 << 20;
/// Threads that parse, render and tokenize. Each may hold a parsed body, so they bound that memory too.
const PREPARERS: usize = 8;

/// A server that is ready to run. It brings its own runtime, so call it from plain threads.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    router: Router,
    drain_timeout: Duration,
    runtime: Runtime,
}

impl Server {
    pub fn new(model: Model, listener: std::net::TcpListener, options: Options) -> Result<Self> {
        // One thread moves every stream's bytes, which leaves the other cores to the model.
        let mut runtime = Builder::new_current_thread();
        runtime.enable_all().max_blocking_threads(PREPARERS).thread_stack_size(STACK_BYTES);
        let runtime = runtime.build().context("the server's runtime can't start")?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
        let (access, drain_timeout) = (Access::new(&options, address.ip()), options.drain_timeout);
        if access.is_open() {
            tracing::warn!("anyone who can reach {address} can use this server; set --api-key");
        }
        let router = routes::router(Arc::new(Service::new(model, options)?), access);
        Ok(Self { listener, address, router, drain_timeout, runtime })
    }

    /// Serves until SIGTERM or Ctrl-C, and then lets running requests finish. A second signal cuts them off.
    pub fn run(self) -> Result<()> {
        let signals = self.runtime.block_on(async { signals() }).context("can't listen for signals")?;
        self.serve(signals);
        Ok(())
    }

    /// Like [`run`](Self::run), with a future in place of the signals.
    pub fn run_until(self, stop: impl Future<Output = ()>) {
        self.serve(stream::once(stop).chain(stream::pending()));
    }

    fn serve(self, stops: impl Stream<Item = ()>) {
        let Self { listener, address, router, drain_timeout, runtime } = self;
        tracing::info!("listening on http://{address}");
        runtime.block_on(async {
            let (connections, mut stops) = (GracefulShutdown::new(), pin!(stops));
            select(pin!(accept(listener, router, &connections)), stops.next()).await;
            tracing::info!("finishing the running requests; signal again to cut them off");
            let drained = pin!(timeout(drain_timeout, connections.shutdown()));
            if !matches!(select(drained, stops.next()).await, Either::Left((Ok(()), _))) {
                tracing::warn!("stopped with requests unfinished");
            }
        });
        // Dropping it would wait for every prompt that is still being prepared.
        runtime.shutdown_timeout(Duration::from_secs(1));
    }
}

/// Runs until it is dropped, which closes the port.
async fn accept(listener: TcpListener, router: Router, connections: &GracefulShutdown) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits::HEADER_TIME);
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                // A token is a small write that must not wait for the next.
                _ = socket.set_nodelay(true);
                let service = TowerToHyperService::new(router.clone());
                // When a client hangs up, this drops its handler or its stream, and that cancels its replies.
                tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(socket), service)));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("can't accept a connection: {error}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

#[cfg(unix)]
fn signals() -> io::Result<impl Stream<Item = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let each = |kind| signal(kind).map(|mut signal| stream::poll_fn(move |cx| signal.poll_recv(cx)));
    Ok(stream::select(each(SignalKind::terminate())?, each(SignalKind::interrupt())?))
}

#[cfg(windows)]
fn signals() -> io::Result<impl Stream<Item = ()>> {
    tokio::signal::windows::ctrl_c().map(|mut signal| stream::poll_fn(move |cx| signal.poll_recv(cx)))
}
