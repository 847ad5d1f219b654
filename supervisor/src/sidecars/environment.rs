//! The environment variables that a sidecar keeps.

use std::collections::BTreeMap;
use std::ffi::OsString;

use base::Result;
use sha2::{Digest, Sha256};
use store::encryption::{IDENTITY_VAR, RECIPIENT_VAR};
use store::{Backend, Location, NETWORK_VARIABLES};

use crate::identity::HOSTNAME_FILE_VAR;

/// A name that ends in `*` stands for all that begin so.
const ALWAYS: &[&str] = &["HOME", "PATH", HOSTNAME_FILE_VAR];
/// Those that name a file, which the sidecar would look for in its own working directory.
const PATHS: &[&str] = &[HOSTNAME_FILE_VAR, "SSL_CERT_FILE"];

/// Carries a key or a password from a datastore's URL, which may reach neither a file nor argv.
fn secret_var(key: &str) -> String {
    format!("SWAMP_SIDECAR_{}", key.to_ascii_uppercase().replace('-', "_"))
}

/// In a sidecar, gives its datastore the secrets that the config leaves out.
pub fn add_secrets(location: &mut Location) -> Result<()> {
    location.secrets().into_iter().try_for_each(|(key, _)| {
        std::env::var(secret_var(key)).map_or(Ok(()), |value| location.set(key, &value))
    })
}

fn is_among(patterns: &[&str], name: &str) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == *pattern,
    })
}

pub struct Environment(pub BTreeMap<String, OsString>);

impl Environment {
    /// What a sidecar of `location` needs of this process's environment.
    pub fn for_sidecar(location: &Location) -> Self {
        let mut kept = Self::keep(location.backend(), std::env::vars_os());
        for (key, value) in location.secrets() {
            kept.0.extend(value.map(|value| (secret_var(key), value.expose().into())));
        }
        // The keys themselves, since their file may have been a pipe, or may change.
        let keys = location.keys();
        if !keys.is_empty() {
            kept.0.insert(IDENTITY_VAR.into(), keys.identity_lines().expose().into());
            kept.0.insert(RECIPIENT_VAR.into(), keys.recipient_lines().into());
        }
        kept
    }

    fn keep(backend: Backend, all: impl Iterator<Item = (OsString, OsString)>) -> Self {
        let own = &backend.description().variables;
        let network = if backend.capabilities().remote { NETWORK_VARIABLES } else { &[] };
        let (wanted, paths) = ([ALWAYS, network, own.read].concat(), [PATHS, own.paths].concat());
        let keep = |(name, value): (OsString, OsString)| {
            let name = name.into_string().ok().filter(|name| is_among(&wanted, name))?;
            let is_path = is_among(&paths, &name) && !value.as_encoded_bytes().starts_with(b"~");
            let absolute = std::path::absolute(&value).ok().filter(|_| is_path);
            Some((name, absolute.map_or(value, Into::into)))
        };
        Self(all.filter_map(keep).collect())
    }

    /// Equal for two environments that lead to the same service, and encrypt for the same recipients.
    pub fn route(&self) -> String {
        let routing = Backend::ALL.iter().map(|backend| backend.description().variables.routing);
        let routing = routing.chain([&[RECIPIENT_VAR][..]]).collect::<Vec<_>>().concat();
        let route: Vec<_> = self.0.iter().filter(|(name, _)| is_among(&routing, name)).collect();
        hex::encode(Sha256::digest(format!("{route:?}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keep(backend: Backend, pairs: &[(&str, &str)]) -> Environment {
        Environment::keep(backend, pairs.iter().map(|&(name, value)| (name.into(), value.into())))
    }

    #[test]
    fn each_back_end_keeps_its_own_variables() {
        let all = ["AWS_REGION", "CLOUDSDK_CORE", "GITHUB_TOKEN", "HOME", "HOMEBREW", "no_proxy"];
        let kept =
            |backend| keep(backend, &all.map(|name| (name, "x"))).0.into_keys().collect::<Vec<_>>();
        assert_eq!(kept(Backend::File), ["HOME"]);
        assert_eq!(kept(Backend::S3), ["AWS_REGION", "HOME", "no_proxy"]);
        assert_eq!(kept(Backend::Gcs), ["CLOUDSDK_CORE", "HOME", "no_proxy"]);
    }

    #[test]
    fn the_route_follows_endpoints_and_files_but_not_keys() {
        let route = |pairs: &[(&str, &str)]| keep(Backend::S3, pairs).route();
        assert_eq!(route(&[("AWS_SECRET_ACCESS_KEY", "a")]), route(&[]));
        assert_ne!(route(&[("AWS_ENDPOINT_URL_S3", "http://localhost:1")]), route(&[]));
        let absolute = std::env::current_dir().unwrap().join("aws.ini");
        assert_eq!(
            route(&[("AWS_CONFIG_FILE", "aws.ini")]),
            route(&[("AWS_CONFIG_FILE", absolute.to_str().unwrap())])
        );
    }
}
