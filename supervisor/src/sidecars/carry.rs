//! A command's requests to the bucket, on their way through the sidecar's open connections.

use std::time::Duration;

use async_trait::async_trait;
use base::{Code, Error, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use daemon::control::wire::Failure;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use serde::{Deserialize, Serialize};
use store::{Carrier, Connections};

use super::PrivateDir;

/// Takes a [`Sent`], and answers what [`relay`] returns.
pub const CARRY_ROUTE: &str = "/supervisor/carry";
/// The store gives up on a request long before.
const ANSWER_WAIT: Duration = Duration::from_hours(1);

/// It has no `Debug`, since its headers hold credentials.
#[derive(Serialize, Deserialize)]
struct Content {
    headers: Vec<(String, String)>,
    base64: String,
}

impl Content {
    fn new(headers: &HeaderMap, body: &Bytes) -> Self {
        let pair = |(name, value): (&HeaderName, &HeaderValue)| {
            (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into())
        };
        Self { headers: headers.iter().map(pair).collect(), base64: BASE64_STANDARD.encode(body) }
    }

    fn into_parts(self) -> Option<(HeaderMap, Bytes)> {
        let pair =
            |(name, value): (String, String)| Some((name.parse().ok()?, value.parse().ok()?));
        let headers: Vec<(HeaderName, _)> =
            self.headers.into_iter().map(pair).collect::<Option<_>>()?;
        Some((HeaderMap::from_iter(headers), BASE64_STANDARD.decode(self.base64).ok()?.into()))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Sent {
    method: String,
    url: String,
    content: Content,
}

impl Sent {
    fn into_request(self) -> Option<Request<Bytes>> {
        let (headers, body) = self.content.into_parts()?;
        let mut request = Request::builder().method(&*self.method).uri(self.url).body(body).ok()?;
        *request.headers_mut() = headers;
        Some(request)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Answered {
    status: u16,
    content: Content,
}

impl Answered {
    fn into_response(self) -> Option<Response<Bytes>> {
        let (headers, body) = self.content.into_parts()?;
        let mut response = Response::builder().status(self.status).body(body).ok()?;
        *response.headers_mut() = headers;
        Some(response)
    }
}

/// `None` if the request was not sent.
type Relayed = Result<Option<Answered>, Box<Failure>>;

/// The sidecar's side. It adds no credentials of its own.
pub async fn relay(connections: Option<Connections>, sent: Sent) -> Relayed {
    let Some((connections, request)) = connections.zip(sent.into_request()) else {
        return Ok(None);
    };
    let reply = connections.carry(request).await.map_err(|error| Box::new(error.into()))?;
    Ok(reply.map(|reply| Answered {
        status: reply.status().as_u16(),
        content: Content::new(reply.headers(), reply.body()),
    }))
}

/// The command's side.
pub struct Through(pub PrivateDir);

#[async_trait]
impl Carrier for Through {
    async fn carry(&self, request: &Request<Bytes>) -> Result<Option<Response<Bytes>>> {
        let Ok(client) = self.0.client(ANSWER_WAIT) else { return Ok(None) };
        let sent = Sent {
            method: request.method().to_string(),
            url: request.uri().to_string(),
            content: Content::new(request.headers(), request.body()),
        };
        // Whatever went wrong, the command's own attempt comes next, and has the last word.
        let lost = |cause: &str| {
            Error::of(
                Code::BucketUnreachable,
                format!("the sidecar did not carry a request: {cause}"),
            )
        };
        match client.post::<Relayed>(CARRY_ROUTE, &sent).await {
            Ok(Ok(None)) => Ok(None),
            Ok(Ok(Some(reply))) => {
                reply.into_response().map(Some).ok_or_else(|| lost("a bad reply"))
            }
            Ok(Err(failure)) => Err(lost(&failure.error)),
            Err(error) if error.has_code(Code::SidecarNotListening) => Ok(None),
            Err(error) => Err(lost(&error.message)),
        }
    }
}
