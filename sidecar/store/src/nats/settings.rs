//! The settings of a NATS store, and the connection that they describe.

use std::path::PathBuf;
use std::time::Duration;

use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event};
use base::{Error, Result, Secret, printable};

use crate::failure;
use crate::names::host_and_port;
use crate::setting::{Scope, Setting, Slot};

/// Replies to other requests count as progress, so on a busy connection only this ends a lost one.
const REQUEST_TIME_MAX: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// With any port.
    pub(super) host: Option<String>,
    jwt: Option<Secret>,
    seed: Option<Secret>,
    creds: Option<PathBuf>,
    nkey: Option<Secret>,
    username: Option<Secret>,
    password: Option<Secret>,
    token: Option<Secret>,
    tls: Option<bool>,
    root_cas: Vec<PathBuf>,
    client_cert: Option<PathBuf>,
    client_key: Option<PathBuf>,
}

impl Settings {
    pub(super) fn all(&mut self) -> Vec<Setting<'_>> {
        let new = Setting::new;
        let in_config = |key, slot| Setting::new(key, slot).only_in(Scope::Config);
        vec![
            Setting { needs: Some("seed"), ..in_config("jwt", Slot::Secret(&mut self.jwt)) },
            in_config("seed", Slot::Secret(&mut self.seed)),
            new("creds", Slot::File(&mut self.creds)),
            in_config("nkey", Slot::Secret(&mut self.nkey)),
            in_config("username", Slot::Secret(&mut self.username)),
            in_config("password", Slot::Secret(&mut self.password)),
            in_config("token", Slot::Secret(&mut self.token)),
            new("tls", Slot::Flag(&mut self.tls)),
            new("root-cas", Slot::Files(&mut self.root_cas)),
            new("client-cert", Slot::File(&mut self.client_cert)),
            new("client-key", Slot::File(&mut self.client_key)),
            // Every store has the same deadlines and retries.
            new("max-reconnects", Slot::Unused),
            new("reconnect-wait", Slot::Unused),
            new("timeout", Slot::Unused),
        ]
    }

    pub(super) fn host(&self) -> &str {
        self.host.as_deref().unwrap_or("127.0.0.1:4222")
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.client_cert.is_some() != self.client_key.is_some() {
            return Err(Error::usage("client-cert and client-key must both be set"));
        }
        host_and_port(self.host(), 4222).map(drop)
    }

    async fn login(&self) -> std::io::Result<ConnectOptions> {
        let text = |secret: &Option<Secret>| secret.as_ref().map(|it| it.expose().clone());
        if let Some((jwt, seed)) = text(&self.jwt).zip(text(&self.seed)) {
            let block = |name, text: &str| {
                format!("-----BEGIN {name}-----\n{}\n------END {name}------\n", text.trim())
            };
            let both = block("NATS USER JWT", &jwt) + &block("USER NKEY SEED", &seed);
            return ConnectOptions::with_credentials(&both);
        }
        if let Some(path) = &self.creds {
            return ConnectOptions::with_credentials_file(path).await;
        }
        // A public key cannot sign, so `nkey` is the seed unless that is given beside it.
        if let Some(key) = text(&self.nkey) {
            return Ok(ConnectOptions::with_nkey(text(&self.seed).unwrap_or(key)));
        }
        Ok(match (text(&self.username), text(&self.password), text(&self.token)) {
            (Some(user), Some(password), _) => {
                ConnectOptions::with_user_and_password(user, password)
            }
            // As with every NATS client, a lone name in a URL is a token.
            (_, _, Some(token)) | (Some(token), ..) => ConnectOptions::with_token(token),
            _ => ConnectOptions::new(),
        })
    }

    /// `on_error` gets what the server says outside any reply.
    pub(super) async fn connect(
        &self,
        on_error: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<Client> {
        let unusable = |error| failure::credentials(format!("cannot use the credentials: {error}"));
        let mut options = self.login().await.map_err(unusable)?;
        for file in &self.root_cas {
            options = options.add_root_certificates(file.clone());
        }
        if let Some((certificate, key)) = self.client_cert.clone().zip(self.client_key.clone()) {
            options = options.add_client_certificate(certificate, key);
        }
        let has_certificates = !self.root_cas.is_empty() || self.client_cert.is_some();
        let (host, port) = host_and_port(self.host(), 4222)?;
        // A lost connection is replaced by the link, so that its requests fail at once.
        let options = options
            .require_tls(self.tls == Some(true) || has_certificates)
            .event_callback(move |event| {
                if let Event::ServerError(error) = event {
                    on_error(error.to_string());
                }
                async {}
            })
            .ignore_discovered_servers()
            .max_reconnects(1)
            .request_timeout(Some(REQUEST_TIME_MAX));
        options.connect(format!("nats://{host}:{port}")).await.map_err(|error| {
            let is_tls = failure::causes(&error).any(|cause| cause.is::<rustls::Error>());
            let said =
                format!("cannot connect to {host}:{port}: {}", printable(&error.to_string()));
            match error.kind() {
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                    failure::credentials(said)
                }
                kind if is_tls || kind == ConnectErrorKind::Tls => Error::failed(said)
                    .with_hint("check tls, root-cas and the client's certificate"),
                _ => failure::unreachable(said),
            }
        })
    }
}
