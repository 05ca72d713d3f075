//! A read-only HTTP server, on a thread of its own so that it answers however busy the store's are.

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

/// More wait to be accepted, so that they cannot take a sink's file descriptors.
const MAX_CONNECTIONS: usize = 64;

/// A connection that is silent for this long is closed.
const IDLE: Duration = Duration::from_secs(10);

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'";

pub const TEXT: &str = "text/plain; charset=utf-8";

pub fn reply(status: StatusCode, content_type: &'static str, body: impl Into<String>) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let headers = [
        (CONTENT_TYPE, content_type),
        (ALLOW, "GET, HEAD"),
        (CACHE_CONTROL, "no-store"),
        (CONTENT_SECURITY_POLICY, POLICY),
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
        error!(Options, "cannot listen on {address:?} ({cause}); give a free HOST:PORT, such as 127.0.0.1:9464")
    })
}

/// Serves until the process ends, and calls `tend` every few seconds.
pub fn serve(
    listener: TcpListener,
    answer: impl Fn(&Parts) -> Response<String> + Send + Sync + 'static,
    tend: impl Fn() + Send + 'static,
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
                tend();
            }
        });
        let run = move || runtime.block_on(accept(listener, Arc::new(answer)));
        std::thread::Builder::new().name("ddlake-http".into()).spawn(run).map(drop)
    };
    start()
        .map_err(|cause| error!(Aborted, "the server cannot start ({cause}); raise the limit on threads or open files"))
}

type Answer = Arc<dyn Fn(&Parts) -> Response<String> + Send + Sync>;

async fn accept(listener: tokio::net::TcpListener, answer: Answer) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let answer = answer.clone();
        let service = service_fn(move |request: Request<_>| respond(request.into_parts().0, answer.clone()));
        tokio::spawn(async move {
            let _place = place;
            let mut server = http1::Builder::new();
            let connection = server
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE)
                .serve_connection(TokioIo::new(socket), service);
            // A client that breaks off is its own concern.
            connection.await.unwrap_or_default();
        });
    }
}

async fn respond(request: Parts, answer: Answer) -> Result<Response<String>, Infallible> {
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Ok(reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "This server is read-only.\n"));
    }
    let answered = tokio::task::spawn_blocking(move || answer(&request)).await;
    Ok(answered.unwrap_or_else(|_| reply(StatusCode::INTERNAL_SERVER_ERROR, TEXT, "The answer could not be made.\n")))
}
