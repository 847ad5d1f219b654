//! What a failed request means, whichever provider refused it.

use std::fmt::{self, Display};

use base::{Code, Error, printable};

/// An error, with the reply's details for callers that expect some failures.
#[derive(Clone, Debug)]
pub(super) struct RequestError {
    /// Zero where there was no reply.
    pub status: u16,
    /// The provider's name for the failure, or empty.
    pub code: String,
    pub error: Error,
}

impl Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for RequestError {}

impl From<Error> for RequestError {
    fn from(error: Error) -> Self {
        Self { status: 0, code: String::new(), error }
    }
}

impl From<RequestError> for Error {
    fn from(failed: RequestError) -> Self {
        failed.error
    }
}

pub(super) fn unreachable(cause: impl Display) -> Error {
    Error::of(Code::BucketUnreachable, cause)
}

pub(super) fn credentials(cause: impl Display) -> Error {
    Error::of(Code::BucketCredentialsRejected, cause)
        .with_hint("supply valid credentials for this bucket, or sign in again if they expired")
}

pub(super) fn no_bucket(bucket: &str) -> Error {
    Error::of(Code::BucketNotFound, format!("the bucket {} does not exist", printable(bucket)))
        .with_hint("check the bucket's name and the endpoint, or create the bucket")
}

pub(super) fn no_source(key: &str) -> Error {
    Error::not_found(format!("cannot copy {}: it does not exist", printable(key)))
}

/// A reply that is not of the protocol, such as a web page.
pub(super) fn not_speaking(protocol: &str, sign: impl Display) -> Error {
    let sign: String = printable(&sign.to_string()).chars().take(200).collect();
    Error::failed(format!("the endpoint does not answer as {protocol} does ({sign})"))
}

/// Classifies a reply by its HTTP status. `said` is the provider's own text.
pub(super) fn of_status(status: u16, said: &str) -> Error {
    of_status_meaning(status, status, said)
}

/// The same for a reply whose error code tells that it means what the status `meant` does.
pub(super) fn of_status_meaning(meant: u16, status: u16, said: &str) -> Error {
    let said: String = format!("HTTP {status} {said}").chars().take(400).collect();
    let said = printable(said.trim_end());
    match meant {
        401 => credentials(format!("the credentials were rejected ({said})")),
        403 => Error::of(Code::BucketAccessDenied, format!("access denied ({said})"))
            .with_hint("check that these credentials may do this under the bucket's prefix"),
        429 => Error::of(
            Code::BucketWriteRateLimited,
            format!("the provider is limiting the request rate ({said})"),
        ),
        408 | 499 | 500 | 502.. => unreachable(format!("the provider is unavailable ({said})")),
        _ => Error::failed(format!("the provider refused the request ({said})")),
    }
}

/// A request that got no whole reply. That is an outage, unless TLS turned the server down.
pub(super) fn of_transport(error: &reqwest::Error) -> Error {
    let origin = error.url().map(|url| url.origin().ascii_serialization());
    let origin = origin.as_deref().unwrap_or("the endpoint");
    // The outer errors only repeat the URL, which for an upload in progress is a secret.
    let cause = causes(error).last().map(|cause| printable(&cause.to_string())).unwrap_or_default();
    match causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>()) {
        Some(rustls::Error::InvalidCertificate(_)) => Error::failed(format!(
            "cannot trust {origin}: {cause}"
        ))
        .with_hint(
            "name its certificate, or its authority's, in SSL_CERT_FILE; it must be for this host",
        ),
        Some(rustls::Error::InvalidMessage(_)) if error.is_connect() => {
            Error::failed(format!("{origin} does not speak TLS: {cause}")).with_hint(
                "write the endpoint with http:// if the server has no TLS; for WebDAV, webdav://",
            )
        }
        _ if error.is_builder() => Error::failed(format!("cannot make a request: {cause}")),
        _ if error.is_connect() => unreachable(format!("cannot connect to {origin}: {cause}")),
        _ => unreachable(format!("the exchange with {origin} broke off: {cause}")),
    }
}

type Cause = dyn std::error::Error + 'static;

/// An error and its sources, including those that an I/O error wraps and would skip.
pub(super) fn causes(error: &Cause) -> impl Iterator<Item = &Cause> {
    std::iter::successors(Some(error), |&error| {
        match error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
            Some(inner) => Some(inner as &Cause),
            None => error.source(),
        }
    })
}
