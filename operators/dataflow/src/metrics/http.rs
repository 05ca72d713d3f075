//! A read-only HTTP server. It has its own thread, so that it answers however busy the store's threads are.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::{Result, error};
use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::Semaphore;

/// Further connections wait to be accepted, so that clients cannot use up a sink's file descriptors.
const MAX_CONNECTIONS: usize = 64;

/// A connection that is silent for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'";

pub const TEXT: &str = "text/plain; charset=utf-8";

pub fn reply(status: StatusCode, content_type: &'static str, body: impl Into<String>) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let headers = [
        (CONTENT_TYPE, content_type),
        (ALLOW, "GET, HEAD"),
        (CACHE_CONTROL, "no-store"),
        (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

pub fn bind(address: &str) -> Result<(TcpListener, SocketAddr)> {
    let bound = TcpListener::bind(address).and_then(|listener| {
        listener.set_nonblocking(true)?;
        listener.local_addr().map(|address| (listener, address))
    });
    bound.map_err(|cause| {
        error!(Options(cause), "cannot listen on {address:?} ({cause}); give a free HOST:PORT, such as 127.0.0.1:9464")
    })
}

/// Serves until the process ends, and calls `upkeep` every few seconds.
pub fn serve(
    listener: TcpListener,
    handler: impl Fn(&Parts) -> Response<String> + Send + Sync + 'static,
    upkeep: impl Fn() + Send + 'static,
) -> Result<()> {
    let start = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(2).build()?;
        let listener = {
            let _inside = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        runtime.spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                upkeep();
            }
        });
        let run = move || runtime.block_on(accept(listener, Arc::new(handler)));
        std::thread::Builder::new().name("ddlake-http".into()).spawn(run)?;
        std::io::Result::Ok(())
    };
    start().map_err(|cause| {
        error!(Aborted(cause), "the server cannot start ({cause}); raise the limit on threads or open files")
    })
}

type HttpHandler = Arc<dyn Fn(&Parts) -> Response<String> + Send + Sync>;

async fn accept(listener: tokio::net::TcpListener, handler: HttpHandler) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let handler = handler.clone();
        let service = service_fn(move |request: Request<_>| respond(request.into_parts().0, handler.clone()));
        tokio::spawn(async move {
            let _permit = permit;
            let mut server = http1::Builder::new();
            let connection = server
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_TIMEOUT)
                .serve_connection(TokioIo::new(socket), service);
            // An error concerns only this client, for example one that disconnected.
            connection.await.unwrap_or_default();
        });
    }
}

async fn respond(request: Parts, handler: HttpHandler) -> Result<Response<String>, Infallible> {
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Ok(reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "This server is read-only.\n"));
    }
    let response = tokio::task::spawn_blocking(move || handler(&request)).await;
    Ok(response.unwrap_or_else(|_| reply(StatusCode::INTERNAL_SERVER_ERROR, TEXT, "The answer could not be made.\n")))
}
