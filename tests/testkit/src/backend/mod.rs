//! A place for a replica, with the same handles whether it is a folder or a bucket.
//!
//! Keys are relative to the place's prefix. Reads and writes go straight to the server with full
//! rights, behind the back of the product and of any proxy.

mod azure;
mod folder;
mod gcs;
mod nats;
mod oss;
mod s3;
mod webdav;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use sha2::{Digest, Sha256};

use crate::{ACCESS_KEY, Proxy, REGION, SECRET_KEY, peers, servers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Folder,
    /// MinIO; ministack on a machine that cannot install it.
    S3,
    /// For what only MinIO does, such as checking secrets. The test has `minio` in its name.
    Minio,
    Ministack,
    /// Accepts the conditions of a write and ignores them. The test has `garage` in its name.
    Garage,
    Gcs,
    /// The test has `azurite` in its name.
    Azure,
    /// OpenSSH's server. The test has `openssh` in its name.
    Sftp,
    /// It has no links, its renames overwrite, and it may not see what a test changes. The test has `rclone` in its name.
    RcloneSftp,
    /// rclone's server. The test has `rclone` in its name.
    WebDav,
    /// WebDAV with Digest authentication. The test has `apache` in its name.
    Apache,
    /// The test has `nats` in its name.
    Nats,
    /// A mock, written from the documentation.
    Oss,
}

impl Kind {
    /// The kinds of storage that every build speaks to.
    pub const ALL: [Self; 3] = [Self::Folder, Self::S3, Self::Gcs];

    /// One of each kind that is a cargo feature, without those that this machine has no server for.
    pub fn others() -> Vec<Self> {
        let from_conda = [Self::Azure, Self::Sftp, Self::WebDav];
        let from_conda = from_conda.into_iter().filter(|_| !peers::without_conda());
        let nats = (!peers::without_debian()).then_some(Self::Nats);
        from_conda.chain(nats).chain([Self::Oss]).collect()
    }

    /// Litestream ignores the endpoint in such a URL, so it must get a config and never the URL alone.
    pub fn needs_config(self) -> bool {
        matches!(self, Self::Azure | Self::Oss)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub size: u64,
    pub sha256: String,
}

trait Store: Send + Sync {
    fn sizes(&self, prefix: &str) -> Vec<(String, u64)>;
    fn get(&self, key: &str) -> Option<Vec<u8>>;
    fn put(&self, key: &str, content: &[u8]);
    fn delete(&self, key: &str);
}

#[derive(Clone)]
pub struct Backend {
    pub kind: Kind,
    /// Where there are only folders, the path of the one that stands for the bucket.
    pub bucket: String,
    pub prefix: String,
    store: Arc<dyn Store>,
    /// Where the product is told to connect: the server, or a proxy.
    address: Option<SocketAddr>,
    credentials: Vec<(String, String)>,
}

impl Backend {
    /// A fresh bucket, or a fresh folder in `dir`.
    pub(crate) fn new(kind: Kind, dir: &Path) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        Self::named(kind, dir, format!("bucket-{}", NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    /// The same under a name that no other test uses.
    pub fn named(kind: Kind, dir: &Path, name: String) -> Self {
        let place = |address, bucket: &str, store: Arc<dyn Store>, credentials| Self {
            kind,
            bucket: bucket.into(),
            prefix: "data".into(),
            store,
            address,
            credentials,
        };
        let s3 = |server, keys: [&'static str; 2]| {
            let names =
                variables([("AWS_ACCESS_KEY_ID", keys[0]), ("AWS_SECRET_ACCESS_KEY", keys[1])]);
            place(
                Some(server),
                &name,
                Arc::new(s3::Bucket::create(server, keys, name.clone())),
                names,
            )
        };
        let files = |address, root: &Path| {
            let path = root.join(&name);
            let store = Arc::new(folder::Folder::create(path.clone()));
            if kind == Kind::Apache {
                servers::open_to_all(&path);
            }
            let is_whole = matches!(kind, Kind::Folder | Kind::Sftp);
            let seen = if is_whole { path.display().to_string() } else { format!("/{name}") };
            place(address, &seen, store, Vec::new())
        };
        let served = |(server, root): (SocketAddr, PathBuf)| files(Some(server), &root);
        let keys = [ACCESS_KEY, SECRET_KEY];
        match kind {
            Kind::Folder => files(None, dir),
            Kind::Garage => s3(servers::garage(), servers::GARAGE_KEYS),
            Kind::Ministack => s3(servers::ministack(), keys),
            Kind::S3 if peers::without_conda() => s3(servers::ministack(), keys),
            Kind::S3 | Kind::Minio => s3(servers::minio(), keys),
            Kind::Sftp => served(servers::openssh()),
            Kind::RcloneSftp => served(servers::rclone_sftp()),
            Kind::WebDav => {
                let (server, root) = servers::rclone_webdav();
                let store = Arc::new(webdav::Collection::create(server, &root, name.clone()));
                place(Some(server), &format!("/{name}"), store, Vec::new())
            }
            Kind::Apache => served(servers::apache()),
            Kind::Gcs => {
                let store = Arc::new(gcs::Bucket::create(servers::gcs(), name.clone()));
                place(Some(servers::gcs()), &name, store, Vec::new())
            }
            Kind::Azure => {
                let store = Arc::new(azure::Container::create(servers::azurite(), name.clone()));
                let key = variables([("LITESTREAM_AZURE_ACCOUNT_KEY", servers::AZURE_KEY)]);
                place(Some(servers::azurite()), &name, store, key)
            }
            Kind::Oss => {
                let keys =
                    variables([("OSS_ACCESS_KEY_ID", keys[0]), ("OSS_ACCESS_KEY_SECRET", keys[1])]);
                place(Some(oss::server()), &name, oss::Bucket::create(&name), keys)
            }
            // Litestream has no path within a bucket.
            Kind::Nats => {
                let store = Arc::new(nats::Bucket::create(servers::nats(), name.clone()));
                place(Some(servers::nats()), &name, store, Vec::new()).with_prefix("")
            }
        }
    }

    /// The replica URL. For GCS the address is in `env`.
    pub fn url(&self) -> String {
        let Self { bucket, prefix, .. } = self;
        let login = || format!("{ACCESS_KEY}:{SECRET_KEY}@{}", self.address());
        match self.kind {
            Kind::Folder => format!("file://{bucket}/{prefix}"),
            Kind::Gcs => format!("gs://{bucket}/{prefix}"),
            Kind::Azure => {
                format!("abs://{ACCESS_KEY}@{bucket}/{prefix}?endpoint={}", self.endpoint())
            }
            Kind::Oss => format!("oss://{bucket}/{prefix}?endpoint={}", self.endpoint()),
            Kind::Nats => {
                format!("nats://{}/{bucket}/{prefix}", self.address()).trim_end_matches('/').into()
            }
            Kind::Sftp | Kind::RcloneSftp => format!("sftp://{}{bucket}/{prefix}", login()),
            Kind::WebDav | Kind::Apache => format!("webdav://{}{bucket}/{prefix}", login()),
            _ => format!("s3://{bucket}/{prefix}?endpoint={}&region={REGION}", self.endpoint()),
        }
    }

    /// The lines of a config's `replica` section, indented by six.
    pub fn config_keys(&self) -> String {
        let endpoint =
            self.kind.needs_config().then(|| format!("\n      endpoint: {}", self.endpoint()));
        format!("      url: {:?}{}", self.url(), endpoint.unwrap_or_default())
    }

    pub fn env(&self) -> Vec<(String, String)> {
        match self.kind {
            Kind::Folder => Vec::new(),
            Kind::Gcs => variables([("STORAGE_EMULATOR_HOST", &self.address().to_string())]),
            // A client that missed the endpoint then gets no further than this server.
            Kind::Azure | Kind::Oss => {
                let proxy = variables([("https_proxy", &format!("http://{}", self.address()))]);
                [self.credentials.clone(), proxy].concat()
            }
            _ => self.credentials.clone(),
        }
    }

    #[track_caller]
    pub fn address(&self) -> SocketAddr {
        self.address.expect("a folder has no server")
    }

    pub fn endpoint(&self) -> String {
        let account =
            if self.kind == Kind::Azure { format!("/{ACCESS_KEY}") } else { String::new() };
        format!("http://{}{account}", self.address())
    }

    /// The folder that `url` names.
    #[track_caller]
    pub fn folder(&self) -> PathBuf {
        assert!(matches!(self.kind, Kind::Folder | Kind::Sftp));
        Path::new(&self.bucket).join(&self.prefix)
    }

    /// The place at `path` beneath this one.
    pub fn at(&self, path: &str) -> Self {
        self.with_prefix(&self.key(path))
    }

    /// Another place in the same bucket. The empty prefix is the whole bucket.
    pub fn with_prefix(&self, prefix: &str) -> Self {
        Self { prefix: prefix.trim_matches('/').into(), ..self.clone() }
    }

    /// A new proxy in front of the server, and this place as reached through it.
    pub fn proxied(&self) -> (Proxy, Self) {
        let proxy = match self.kind {
            Kind::Sftp | Kind::RcloneSftp | Kind::Nats => Proxy::start_tcp(self.address()),
            _ => Proxy::start(self.address()),
        };
        let through = Self { address: Some(proxy.address()), ..self.clone() };
        (proxy, through)
    }

    /// This place with credentials that can only list and read. Pass it to `Cmd::on`.
    #[track_caller]
    pub fn read_only(&self) -> Self {
        assert_eq!(self.kind, Kind::Minio, "only MinIO checks rights");
        Self { credentials: s3::read_only_credentials(servers::minio()), ..self.clone() }
    }

    /// This Azure container with a SAS token in place of the account's key.
    pub fn with_sas_token(&self, permissions: &str) -> Self {
        let token = format!("?{}", azure::sas_token(permissions));
        Self { credentials: variables([("LITESTREAM_AZURE_SAS_TOKEN", &token)]), ..self.clone() }
    }

    /// How many messages the stream of a NATS bucket holds.
    pub fn nats_messages(&self) -> u64 {
        nats::messages(servers::nats(), self.bucket.clone())
    }

    pub fn sizes(&self) -> BTreeMap<String, u64> {
        let prefix = self.key("");
        self.store
            .sizes(&prefix)
            .into_iter()
            .map(|(key, size)| (key[prefix.len()..].to_owned(), size))
            .collect()
    }

    /// In order.
    pub fn keys(&self) -> Vec<String> {
        self.sizes().into_keys().collect()
    }

    /// Every key with its size and the hash of its content, to compare before and after.
    pub fn listing(&self) -> BTreeMap<String, Object> {
        let describe = |key: String| {
            let content = self.get(&key)?;
            Some((
                key,
                Object { size: content.len() as u64, sha256: hex::encode(Sha256::digest(content)) },
            ))
        };
        self.keys().into_iter().filter_map(describe).collect()
    }

    /// The keys of one level's LTX files, oldest first. S3 spells the level differently.
    pub fn ltx_keys(&self, level: u8) -> Vec<String> {
        let folders = [format!("ltx/{level}/"), format!("{level:04x}/")];
        let mut keys = self.keys();
        keys.retain(|key| {
            key.ends_with(".ltx") && folders.iter().any(|folder| key.starts_with(folder))
        });
        keys
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.store.get(&self.key(key))
    }

    #[track_caller]
    pub fn get_json(&self, key: &str) -> serde_json::Value {
        let Some(content) = self.get(key) else { panic!("no {key} among {:#?}", self.keys()) };
        serde_json::from_slice(&content).expect("the object is JSON")
    }

    pub fn put(&self, key: &str, content: impl AsRef<[u8]>) {
        self.store.put(&self.key(key), content.as_ref());
    }

    pub fn delete(&self, key: &str) {
        self.store.delete(&self.key(key));
    }

    /// Deletes every key.
    pub fn clear(&self) {
        self.keys().iter().for_each(|key| self.delete(key));
    }

    fn key(&self, relative: &str) -> String {
        if self.prefix.is_empty() { relative.into() } else { format!("{}/{relative}", self.prefix) }
    }
}

fn variables<const N: usize>(pairs: [(&str, &str); N]) -> Vec<(String, String)> {
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}

/// Escapes all but RFC 3986's unreserved characters.
fn escape(text: &str) -> String {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    percent_encoding::utf8_percent_encode(text, RESERVED).to_string()
}
