//! HTTP's Basic authentication, and Digest (RFC 7616, with MD5) once a server asks for that.

use std::sync::Mutex;

use base::clock::{Clock, SystemClock};
use base::mutex::lock;
use base::{Error, Result, Secret};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderValue, Request, Response, StatusCode};
use md5::{Digest, Md5};

pub struct Login {
    user: String,
    password: Secret,
    /// The last challenge, and how often it has been answered.
    digest: Mutex<Option<(String, u32)>>,
}

fn md5(parts: &[&str]) -> String {
    format!("{:032x}", u128::from_be_bytes(Md5::digest(parts.join(":")).into()))
}

/// A quoted parameter of a challenge.
fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    challenge.split_once(&format!("{name}=\""))?.1.split('"').next()
}

impl Login {
    pub fn new(user: String, password: Secret) -> Self {
        Self { user, password, digest: Mutex::default() }
    }

    /// Whether the request is worth sending again.
    pub fn takes_challenge(&self, reply: &Response<Bytes>) -> bool {
        let challenges = reply.headers().get_all(WWW_AUTHENTICATE).iter();
        let is_md5 = |it: &&str| it.starts_with("Digest ") && !it.contains("algorithm=SHA");
        let digest = challenges.filter_map(|it| it.to_str().ok()).find(is_md5);
        let digest = digest.filter(|_| reply.status() == StatusCode::UNAUTHORIZED);
        digest.map(|it| *lock(&self.digest) = Some((it.into(), 0))).is_some()
    }

    pub fn add_to<T>(&self, request: &mut Request<T>) -> Result<()> {
        let value = match &mut *lock(&self.digest) {
            Some((challenge, count)) => {
                *count += 1;
                self.answer(challenge, *count, request.method().as_str(), request.uri().path())
            }
            None => {
                let pair = format!("{}:{}", self.user, self.password.expose());
                format!("Basic {}", BASE64_STANDARD.encode(pair))
            }
        };
        let value = HeaderValue::try_from(value).map_err(Error::usage)?;
        request.headers_mut().insert(AUTHORIZATION, value);
        Ok(())
    }

    fn answer(&self, challenge: &str, count: u32, method: &str, path: &str) -> String {
        let [realm, nonce] = ["realm", "nonce"].map(|it| parameter(challenge, it).unwrap_or(""));
        let (count, own_nonce) = (format!("{count:08x}"), SystemClock.uuid());
        let who = md5(&[&self.user, realm, self.password.expose()]);
        let proof = md5(&[&who, nonce, &count, &own_nonce, "auth", &md5(&[method, path])]);
        let opaque = parameter(challenge, "opaque").map(|it| format!(", opaque=\"{it}\""));
        let user = self.user.replace('\\', "\\\\").replace('"', "\\\"");
        format!(
            "Digest username=\"{user}\", realm=\"{realm}\", nonce=\"{nonce}\", uri=\"{path}\", \
             qop=auth, nc={count}, cnonce=\"{own_nonce}\", response=\"{proof}\"{}",
            opaque.unwrap_or_default()
        )
    }
}
