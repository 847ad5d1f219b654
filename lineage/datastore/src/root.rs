//! Which datastore a record belongs to. The endpoint is only how it is reached.

use std::fmt::{self, Display};

use base::paths::real_path;
use base::{Error, Result};
use store::Location;

/// A kind of store, a bucket and a path. It displays as the root string that swamp writes.
#[derive(Clone, Debug)]
pub enum Root {
    /// A real path.
    Folder(String),
    S3 {
        /// As configured, or empty. It plays no part in [`Root::matches`].
        endpoint: String,
        bucket: String,
        prefix: String,
    },
    /// Any other kind of bucket, whose root string has no endpoint.
    Bucket { kind: &'static str, bucket: String, prefix: String },
}

impl Root {
    pub fn of(location: &Location) -> Result<Self> {
        if let Some(folder) = location.local_path() {
            let path = real_path(folder)?.into_os_string().into_string();
            let unusable =
                |path| Error::usage(format!("the datastore's path {path:?} is not UTF-8"));
            return path.map(Self::Folder).map_err(unusable);
        }
        let (bucket, prefix) = (location.bucket().into(), location.path().display().to_string());
        Ok(match location.backend().description().swamp_name {
            "s3" => {
                Self::S3 { endpoint: location.text("endpoint").unwrap_or_default(), bucket, prefix }
            }
            kind => Self::Bucket { kind, bucket, prefix },
        })
    }

    /// Whether a recorded root string names this datastore, under any endpoint.
    ///
    /// Endpoints and prefixes both hold colons, so the string cannot be split. It must end in our
    /// bucket and prefix, and what is left must be an endpoint and nothing more.
    pub fn matches(&self, recorded: &str) -> bool {
        if recorded == self.to_string() {
            return true;
        }
        let Self::S3 { bucket, prefix, .. } = self else { return false };
        recorded
            .strip_prefix("s3:")
            .and_then(|rest| rest.strip_suffix(&format!(":{bucket}:{prefix}")))
            .is_some_and(|endpoint| endpoint.is_empty() || is_endpoint(endpoint))
    }
}

/// `[scheme://]host[:port][/path]`, with no other colon that could begin a bucket's name.
fn is_endpoint(text: &str) -> bool {
    let is_scheme = |text: &str| !text.is_empty() && text.bytes().all(|c| c.is_ascii_alphabetic());
    let rest = match text.split_once("://") {
        Some((scheme, rest)) if is_scheme(scheme) => rest,
        _ => text,
    };
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let host_end = match authority.starts_with('[') {
        true => authority.find(']').map_or(0, |bracket| bracket + 1),
        false => authority.find(':').unwrap_or(authority.len()),
    };
    let (host, port) = authority.split_at(host_end);
    let is_port = |port: &str| port.strip_prefix(':').is_some_and(|n| n.parse::<u16>().is_ok());
    !host.is_empty() && (port.is_empty() || is_port(port)) && !path.contains(':')
}

impl Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => write!(f, "file:{path}"),
            Self::S3 { endpoint, bucket, prefix } => write!(f, "s3:{endpoint}:{bucket}:{prefix}"),
            Self::Bucket { kind, bucket, prefix } => write!(f, "{kind}:{bucket}:{prefix}"),
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;

    use super::*;

    pub(crate) fn s3(endpoint: &str, bucket: &str, prefix: &str) -> Root {
        Root::S3 { endpoint: endpoint.into(), bucket: bucket.into(), prefix: prefix.into() }
    }

    #[test]
    fn only_the_endpoint_may_differ() {
        let root = s3("http://proxy:8080", "acme", "ds");
        for same in [
            "s3::acme:ds",
            "s3:http://localhost:9000/:acme:ds",
            "s3:HTTPS://[::1]:9000:acme:ds",
            "s3:minio.internal:9000:acme:ds",
            "s3:https://gateway/storage/v1/s3:acme:ds",
        ] {
            assert!(root.matches(same), "{same}");
        }
        for other in [
            "s3::acme:ds/",
            "s3::other:ds",
            "s3::other:acme:ds",
            "s3:acme:ds",
            "gcs:acme:ds",
            "s3:http://h:other:acme:ds",
            "s3:http://h/:other:acme:ds",
            "s3:http://h:9000:other:acme:ds",
            "s3::other:http://h:acme:ds",
        ] {
            assert!(!root.matches(other), "{other}");
        }
    }

    #[test]
    fn other_kinds_match_only_their_own_string() {
        let gcs = Root::Bucket { kind: "gcs", bucket: "acme".into(), prefix: "ds".into() };
        assert!(gcs.matches("gcs:acme:ds") && !gcs.matches("s3::acme:ds"));
        let folder = Root::Folder("/srv/ds".into());
        assert!(folder.matches("file:/srv/ds") && !folder.matches("file:/mnt/srv/ds"));
    }

    const ENDPOINT: &str = r"|(http://|HTTPS://|)(h|a\.b|\[::1\])(:9000|)(/|/a|)";
    const BUCKET: &str = "a|b|h";
    const PREFIX: &str = "|[abh]([:/][abh]){0,3}";

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]

        #[test]
        fn roots_match_exactly_when_bucket_and_prefix_do(
            ours in (ENDPOINT, BUCKET, PREFIX),
            theirs in (ENDPOINT, BUCKET, PREFIX),
        ) {
            let root = s3(&ours.0, &ours.1, &ours.2);
            prop_assert!(root.matches(&s3(&theirs.0, &ours.1, &ours.2).to_string()));
            let nested = s3(&theirs.0, &theirs.1, &format!("{}:{}", ours.1, ours.2));
            prop_assert!(!root.matches(&nested.to_string()));
            prop_assert_eq!(
                root.matches(&s3(&theirs.0, &theirs.1, &theirs.2).to_string()),
                (&ours.1, &ours.2) == (&theirs.1, &theirs.2)
            );
        }

        #[test]
        fn no_text_panics(middle in r"[\[\]:/é0-9a]{0,12}") {
            let recorded = format!("s3:{middle}:a:b");
            prop_assert!(!s3("", "a", "b").matches(&recorded) || !middle.starts_with(':'));
        }
    }
}
