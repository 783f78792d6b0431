//! Accepts connections until it is told to stop, and then drains them.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::Request;
use celer::{Catalog, ListedModel, Model};
use futures_util::future::{Either, FutureExt, select};
use futures_util::stream::{self, Stream, StreamExt};
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};

use crate::access::Access;
use crate::connection::{Connections, Socket};
use crate::shared::Shared;
use crate::{Options, limits, routes};

/// Files that the rest of the process may have open.
const OTHER_FILES: u64 = 128;

/// A server that is ready to run. It brings its own runtime, so call it from plain threads.
///
/// Making one raises the process's soft limit on open files to what its connections need.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    router: Router,
    connections: Connections,
    options: Options,
    runtime: Runtime,
}

impl Server {
    /// Serves one model, under the names that the options give it, and its named adapters.
    pub fn new(model: Model, listener: std::net::TcpListener, options: Options) -> Result<Self> {
        Self::of_catalog(Catalog::of_running(model, &options.name, &options.aliases)?, listener, options)
    }

    /// Serves every model of a catalog, and loads each when a request asks for it.
    pub fn of_catalog(catalog: Catalog, listener: std::net::TcpListener, options: Options) -> Result<Self> {
        // One thread moves every stream's bytes, which leaves the other cores to the model.
        let runtime =
            Builder::new_current_thread().enable_all().build().context("the server's runtime can't start")?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
        let access = Access::new(&options, address.ip());
        if access.is_open() {
            tracing::warn!("anyone who can reach {address} can use this server; set --api-key");
        }
        let shared = Shared::new(catalog, options.clone())?;
        announce(&shared);
        let limit = connection_limit(&shared)?;
        // Linux stalls the thread that outgrows the table of files, for 300 ms if the cores are busy. Opening a file
        // at its far end makes it grow now.
        #[cfg(target_os = "linux")]
        drop(rustix::io::fcntl_dupfd_cloexec(&listener, limit.try_into()?));
        let connections = Connections::new(limit);
        let router = routes::router(Arc::new(shared), access);
        Ok(Self { listener, address, router, connections, options, runtime })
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
        let Self { listener, address, router, connections, options, runtime } = self;
        tracing::info!("listening on http://{address}");
        runtime.block_on(async {
            let (draining, mut stops) = (GracefulShutdown::new(), pin!(stops));
            select(
                pin!(accept(listener, router, connections, &draining, options.stall_timeout)),
                stops.next(),
            )
            .await;
            tracing::info!("finishing the running requests; signal again to cut them off");
            let drained = pin!(timeout(options.drain_timeout, draining.shutdown()));
            if !matches!(select(drained, stops.next()).await, Either::Left((Ok(()), _))) {
                tracing::warn!("stopped with requests unfinished");
            }
        });
    }
}

/// Tells the operator how the server is set up. Each model has a line of its own, when it is loaded.
fn announce(Shared { catalog, options, .. }: &Shared) {
    if catalog.loaded().is_empty() {
        match Vec::from_iter(catalog.list().iter().map(ListedModel::name)).join(", ") {
            names if names.is_empty() => {
                tracing::warn!("the cache has no models yet; `celer pull owner/name` adds one")
            }
            names => tracing::info!("these models are loaded on demand: {names}"),
        }
    }
    let keys = match options.api_keys.len() {
        0 => "no API key is needed".into(),
        1 => "an API key is needed".into(),
        count => format!("one of {count} API keys is needed"),
    };
    tracing::info!("a model has {} slots and a queue of {}, and {keys}", options.parallel, options.queue);
}

/// As many as the budget has, or as a full queue needs, unless the process can't open that many files.
fn connection_limit(shared: &Shared) -> Result<usize> {
    let wanted = shared.budget.connections.max(shared.capacity().saturating_mul(2)) as u64;
    // With room to spare, in case the program has other servers.
    let files = rlimit::increase_nofile_limit(wanted.saturating_mul(4))
        .context("can't raise the limit on open files")?;
    Ok(wanted.min(files - OTHER_FILES.min(files / 2)) as usize)
}

/// Runs until it is dropped, which closes the port.
async fn accept(
    listener: TcpListener,
    router: Router,
    mut connections: Connections,
    draining: &GracefulShutdown,
    stall_timeout: Duration,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits::HEADER_TIME).max_buf_size(limits::HEADER_BYTES);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                if !connections.make_room().await {
                    continue;
                }
                let socket = Socket::new(stream, stall_timeout);
                let routes = TowerToHyperService::new(router.clone());
                let activity = socket.activity.clone();
                let for_routes = socket.activity.clone();
                let service = service_fn(move |mut request: Request<_>| {
                    request.extensions_mut().insert(for_routes.clone());
                    routes.call(request)
                });
                // When a client hangs up, this drops its handler or its stream, and that cancels its work.
                let serving = draining.watch(http.serve_connection(TokioIo::new(socket), service));
                connections.add(tokio::spawn(serving.map(drop)), activity);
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
