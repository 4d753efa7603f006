//! The HTTP plumbing that the agent and the lookup server share.

mod connections;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Context;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

pub use connections::serve;

/// `/metrics`, `/healthz` and `/readyz`. An `Err` from `readiness` is the cause of a 503.
pub fn probes(
    metrics: impl Fn() -> String + Clone + Send + Sync + 'static,
    readiness: impl Fn() -> Result<(), String> + Clone + Send + Sync + 'static,
) -> Router {
    let readyz = move || match readiness() {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, cause + "\n"),
    };
    let content_type = [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    Router::new()
        .route("/metrics", get(move || async move { (content_type, metrics()) }))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(move || async move { readyz() }))
}

/// `[::]` means every address of both families, also on a node without IPv6.
pub fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return listen((Ipv4Addr::UNSPECIFIED, address.port()).into(), flag);
        }
        socket => socket,
    };
    socket
        .and_then(|socket| bind(socket, address))
        .with_context(|| format!("cannot listen on {address} ({flag})"))
}

fn bind(socket: Socket, address: SocketAddr) -> io::Result<TcpListener> {
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    // A client that stops reading would otherwise hold its response for ever.
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(std::time::Duration::from_mins(1)))?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

/// Resolves when the process is asked to stop. As PID 1 of a container, it would otherwise ignore
/// the request.
pub async fn termination() -> io::Result<()> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            result = tokio::signal::ctrl_c() => result,
        }
    }
    #[cfg(not(unix))]
    tokio::signal::ctrl_c().await
}
