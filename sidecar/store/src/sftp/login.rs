//! Connecting to an SSH server, and logging in.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base::{Error, Result, printable};
use russh::client::{self, Config, Handle};
use russh::keys::{HashAlg, PrivateKey, PrivateKeyWithHashAlg, PublicKeyOrCertificate};

use super::host_key::Expected;
use super::settings::Settings;
use crate::failure;

/// Keeps a router from forgetting an idle connection, which the next upload would wait on.
const KEEPALIVE: Duration = Duration::from_mins(1);
/// Enough for a restore's reads to fill a long link.
const WINDOW_BYTES: u32 = 16 << 20;

pub type Ssh = Handle<Verifier>;

pub struct Verifier(Expected);

/// The library needs an error type that its own converts to.
#[derive(Debug)]
pub struct SshError(pub Error);

impl From<russh::Error> for SshError {
    fn from(error: russh::Error) -> Self {
        let cause = printable(&error.to_string());
        Self(match error {
            russh::Error::NoCommonAlgo { .. } | russh::Error::Version => {
                failure::not_speaking("an SSH server that we can use", cause)
            }
            _ => failure::unreachable(cause),
        })
    }
}

impl From<Error> for SshError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl client::Handler for Verifier {
    type Error = SshError;

    async fn check_server_key(&mut self, shown: &PublicKeyOrCertificate) -> Result<bool, SshError> {
        let PublicKeyOrCertificate::PublicKey { key, .. } = shown else { return Ok(false) };
        Ok(self.0.check(key).map(|()| true)?)
    }
}

/// `step` is called whenever the server has answered.
pub async fn log_in(settings: &Settings, step: impl Fn()) -> Result<Ssh, SshError> {
    let (host, port) = settings.address()?;
    let expected = Expected::of(&host, port, settings.host_key.as_deref())?;
    let mut config = Config::default();
    (config.nodelay, config.window_size) = (true, WINDOW_BYTES);
    config.keepalive_interval = Some(KEEPALIVE);
    config.preferred.key.to_mut().sort_by_key(|algorithm| !expected.has_type(algorithm));
    let mut ssh = client::connect(Arc::new(config), (host, port), Verifier(expected)).await?;
    step();
    let user = settings.user.as_deref().unwrap_or_default();
    let mut is_in = match (&settings.password, &settings.key_path) {
        (Some(password), _) => ssh.authenticate_password(user, password.expose()).await?.success(),
        (None, None) => ssh.authenticate_none(user).await?.success(),
        (None, Some(_)) => false,
    };
    if let Some(path) = settings.key_path.as_ref().filter(|_| !is_in) {
        let key = private_key(path)?;
        let hash = match key.algorithm().is_rsa() {
            true => ssh.best_supported_rsa_hash().await?.unwrap_or(Some(HashAlg::Sha256)),
            false => None,
        };
        let key = PrivateKeyWithHashAlg::new(Arc::new(key), hash);
        is_in = ssh.authenticate_publickey(user, key).await?.success();
    }
    step();
    if is_in {
        return Ok(ssh);
    }
    // The library reports a connection that ends during a login as a refusal.
    if ssh.is_closed() {
        return Err(failure::unreachable("the connection was lost during the login").into());
    }
    let refusal = failure::credentials(format!("the server does not let {user:?} log in"));
    Err(refusal.with_hint("check the user, and the password or key-path").into())
}

fn private_key(path: &Path) -> Result<PrivateKey> {
    russh::keys::load_secret_key(path, None).map_err(|error| {
        failure::credentials(format!("cannot use the key {}: {error}", path.display()))
            .with_hint("key-path must name a private key that has no passphrase")
    })
}
