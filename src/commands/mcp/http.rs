//! MCP over HTTP, and who may use it.

use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::IntoResponse;
use base::{Context, Error, Result, Secret};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};

use super::server::Server;

const REQUEST_BYTES_MAX: usize = 1 << 20;
const BLOCKING_THREADS_MAX: usize = 16;

/// It has threads and connections of its own, so that replication never waits behind a tool.
pub fn start(server: Server, addr: &str, token: Option<Secret>) -> Result<()> {
    let token = token
        .map(|it| Secret::new(it.expose().trim()))
        .filter(|it: &Secret| !it.expose().is_empty());
    // There are no sessions, so a caller leaves nothing behind. A web page always sends an `Origin`.
    let settings = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(REQUEST_BYTES_MAX)
        .enforce_origin_validation();
    let settings = match token {
        // A page that has rebound its name to this address still lacks the token.
        Some(_) => settings.disable_allowed_hosts(),
        None => settings.with_allowed_hosts(loopback_names(addr)?),
    };
    let service = StreamableHttpService::new(
        move || Ok(server.clone()),
        Arc::new(NeverSessionManager::default()),
        settings,
    );
    let routes = Router::new().fallback(async move |mut request: Request| {
        if token.is_some_and(|token| !has_token(&request, &token)) {
            let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
            return (
                StatusCode::UNAUTHORIZED,
                challenge,
                "send the config's mcp-token as a bearer token\n",
            )
                .into_response();
        }
        // Litestream asks for no `Accept`, and its callers may send none.
        let both = HeaderValue::from_static("application/json, text/event-stream");
        request.headers_mut().insert(header::ACCEPT, both);
        service.handle(request).await.into_response()
    });

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .max_blocking_threads(BLOCKING_THREADS_MAX)
        .enable_all()
        .build()?;
    let addr = addr.to_owned();
    Box::leak(Box::new(runtime)).spawn(async move {
        let listener = daemon::listen_on("MCP server", &addr).await;
        if let Ok(addr) = listener.local_addr() {
            tracing::info!(%addr, "Starting MCP Streamable HTTP server");
        }
        let _ = axum::serve(listener, routes).await;
    });
    Ok(())
}

/// The names that a caller's `Host` may have. It fails unless `addr` is on loopback alone.
fn loopback_names(addr: &str) -> Result<Vec<String>> {
    let host = addr.rsplit_once(':').map_or("", |(host, _)| host);
    let addresses: Vec<IpAddr> = match host {
        "" => Vec::new(),
        _ => {
            addr.to_socket_addrs().during(|| format!("resolve {addr}"))?.map(|it| it.ip()).collect()
        }
    };
    if addresses.is_empty() || !addresses.iter().all(IpAddr::is_loopback) {
        return Err(Error::usage(format!("other machines can reach {addr}, so it needs a token"))
            .with_hint("set mcp-token, or listen on 127.0.0.1"));
    }
    let names = ["localhost", "127.0.0.1", "::1", host.trim_matches(['[', ']'])].map(String::from);
    Ok(names.into())
}

/// The time that this takes does not tell how much of a guess is right.
fn has_token(request: &Request, token: &Secret) -> bool {
    let value = request.headers().get(header::AUTHORIZATION).map_or(&[][..], |it| it.as_bytes());
    let Some((scheme, given)) = value.split_at_checked("Bearer ".len()) else { return false };
    let (given, token) = (given.trim_ascii(), token.expose().as_bytes());
    let difference =
        given.iter().zip(token).fold(0, |all, (a, b)| std::hint::black_box(all | (a ^ b)));
    scheme.eq_ignore_ascii_case(b"Bearer ") && given.len() == token.len() && difference == 0
}
