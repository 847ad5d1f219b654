//! A place for a replica, with the same handles whether it is a folder or a bucket.
//!
//! Keys are relative to the place's prefix. Reads and writes go straight to the server with full
//! rights, behind the back of the product and of any proxy.

mod folder;
mod gcs;
mod s3;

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
}

impl Kind {
    /// One of each kind of storage that the product speaks to.
    pub const ALL: [Self; 3] = [Self::Folder, Self::S3, Self::Gcs];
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
    /// For a folder, the path of the folder that stands for the bucket.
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
        let address = match kind {
            Kind::Folder => None,
            Kind::Gcs => Some(servers::gcs()),
            Kind::Garage => Some(servers::garage()),
            Kind::Ministack => Some(servers::ministack()),
            Kind::S3 if peers::without_conda() => Some(servers::ministack()),
            Kind::S3 | Kind::Minio => Some(servers::minio()),
        };
        let keys =
            if kind == Kind::Garage { servers::GARAGE_KEYS } else { [ACCESS_KEY, SECRET_KEY] };
        let (bucket, store): (_, Arc<dyn Store>) = match address {
            None => (
                dir.join(&name).display().to_string(),
                Arc::new(folder::Folder::create(dir.join(&name))),
            ),
            Some(server) if kind == Kind::Gcs => {
                (name.clone(), Arc::new(gcs::Bucket::create(server, name)))
            }
            Some(server) => (name.clone(), Arc::new(s3::Bucket::create(server, keys, name))),
        };
        let credentials =
            variables([("AWS_ACCESS_KEY_ID", keys[0]), ("AWS_SECRET_ACCESS_KEY", keys[1])]);
        Self { kind, bucket, prefix: "data".into(), store, address, credentials }
    }

    /// The replica URL. For GCS the address is in `env`.
    pub fn url(&self) -> String {
        let Self { bucket, prefix, .. } = self;
        match self.kind {
            Kind::Folder => format!("file://{bucket}/{prefix}"),
            Kind::Gcs => format!("gs://{bucket}/{prefix}"),
            _ => format!("s3://{bucket}/{prefix}?endpoint={}&region={REGION}", self.endpoint()),
        }
    }

    pub fn env(&self) -> Vec<(String, String)> {
        match self.kind {
            Kind::Folder => Vec::new(),
            Kind::Gcs => variables([("STORAGE_EMULATOR_HOST", &self.address().to_string())]),
            _ => self.credentials.clone(),
        }
    }

    #[track_caller]
    pub fn address(&self) -> SocketAddr {
        self.address.expect("a folder has no server")
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address())
    }

    /// The folder that `url` names.
    #[track_caller]
    pub fn folder(&self) -> PathBuf {
        assert_eq!(self.kind, Kind::Folder);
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
        let proxy = Proxy::start(self.address());
        let through = Self { address: Some(proxy.address()), ..self.clone() };
        (proxy, through)
    }

    /// This place with credentials that can only list and read. Pass it to `Cmd::on`.
    #[track_caller]
    pub fn read_only(&self) -> Self {
        assert_eq!(self.kind, Kind::Minio, "only MinIO checks rights");
        Self { credentials: s3::read_only_credentials(servers::minio()), ..self.clone() }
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
