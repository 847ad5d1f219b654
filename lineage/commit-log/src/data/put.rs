//! Writing a new version, or appending to the latest.

use base::{Code, Error, Result};
use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::Data;
use super::read::Found;
use crate::Author;
use crate::format::{
    Action, Content, DataIntent, Expect, INLINE_BYTES_MAX, Intent, Metadata, Op, Sha256, Version,
    check_name,
};
use crate::log::unreadable;
use crate::rules::{Refusal, State};
use datastore::record::stamp;

/// swamp keeps this many versions of a name. Ours go only by `data delete` and `data gc`.
const VERSIONS_KEPT_BY_SWAMP: u32 = i32::MAX as u32;

/// An append starts again each time that another, in the same turn, gets in first.
const APPEND_ATTEMPTS_MAX: usize = 200;

const COMMITS_PER_TRANSACTION: usize = 250;

#[derive(Clone, Debug)]
pub struct PutOptions {
    /// Extend the latest version, if there is one, in place of making another.
    pub append: bool,
    pub content_type: String,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self { append: false, content_type: "application/octet-stream".into() }
    }
}

impl PutOptions {
    /// Checks a put's arguments, so that a caller can refuse them before it takes a turn.
    pub fn check(&self, name: &str) -> Result<()> {
        let is_plain = self.content_type.bytes().all(|byte| matches!(byte, b' '..=b'~'));
        if !is_plain || !(1..=255).contains(&self.content_type.len()) {
            return Err(Error::usage("a content type is 1 to 255 printable ASCII characters"));
        }
        check_name(name)
    }
}

/// A version that is waiting for its number.
struct Draft {
    name: String,
    content: Content,
    size: usize,
    content_type: String,
}

impl Data {
    /// Commits content, and returns its version. That is acknowledged once the turn is confirmed.
    pub async fn put(
        &self,
        author: &Author,
        name: &str,
        bytes: Bytes,
        options: &PutOptions,
    ) -> Result<Version> {
        options.check(name)?;
        let mut attempts = 1;
        loop {
            match self.put_once(author, name, bytes.clone(), options).await {
                Err(error)
                    if error.has_code(Code::ExpectFailed) && attempts < APPEND_ATTEMPTS_MAX =>
                {
                    attempts += 1;
                }
                result => return result,
            }
        }
    }

    async fn put_once(
        &self,
        author: &Author,
        name: &str,
        bytes: Bytes,
        options: &PutOptions,
    ) -> Result<Version> {
        // This also refuses a database that we cannot write before anything is uploaded for it.
        let latest = match options.append || bytes.len() > INLINE_BYTES_MAX {
            true => self.latest(name, options.append).await?,
            false => None,
        };
        let seen = options.append.then(|| latest.as_ref().map(|(found, _)| found.metadata.version));
        if let Some((found, digest)) = latest.filter(|(found, _)| !found.metadata.is_marker) {
            return self.extend(author, found, digest, bytes).await;
        }

        let (size, content_type) = (bytes.len(), options.content_type.clone());
        let content = self.store_content(bytes).await?;
        let draft = Draft { name: name.into(), content, size, content_type };
        self.append(author, move |data, appender| {
            let log = appender.tracker.log;
            let mut allocated = Version::FIRST;
            log.write(|| {
                appender.append(|state| {
                    if seen.is_some_and(|seen| seen != latest_in(state, &draft.name)) {
                        let key = data.model.latest_key(&draft.name);
                        return Err(Refusal::ExpectFailed { key }.into());
                    }
                    allocated = allocate(state, &draft.name)?;
                    Ok(data.save_ops(draft, allocated))
                })
            })?;
            Ok(allocated)
        })
        .await
    }

    /// Commits many small versions, a commit each, at a fraction of the cost of as many puts.
    pub async fn put_many(
        &self,
        author: &Author,
        versions: impl Iterator<Item = (String, Vec<u8>)> + Send + 'static,
    ) -> Result<()> {
        self.append(author, |data, appender| {
            let log = appender.tracker.log;
            let mut versions = versions.peekable();
            while versions.peek().is_some() {
                log.write(|| {
                    for (name, bytes) in versions.by_ref().take(COMMITS_PER_TRANSACTION) {
                        check_name(&name)?;
                        let size = bytes.len();
                        if size > INLINE_BYTES_MAX {
                            return Err(Error::usage("content over the inline limit needs a put"));
                        }
                        let content_type = PutOptions::default().content_type;
                        let draft =
                            Draft { name, content: Content::Inline(bytes), size, content_type };
                        appender.append(|state| {
                            let version = allocate(state, &draft.name)?;
                            Ok(data.save_ops(draft, version))
                        })?;
                    }
                    Ok(())
                })?;
            }
            Ok(())
        })
        .await
    }

    /// If `wanted`, a name's latest version and the digest of its `metadata.yaml`.
    async fn latest(&self, name: &str, wanted: bool) -> Result<Option<(Found, Option<Sha256>)>> {
        let name = name.to_owned();
        let latest = self.run(None, move |data, log| {
            log.read(|| {
                let latest = data.look(log, |state| latest_in(state, &name))?;
                let Some(version) = latest.filter(|_| wanted) else { return Ok(None) };
                let yaml = log.record(&data.partition, &data.model.metadata_key(&name, version))?;
                Ok(Some((data.find(log, &name, version)?, yaml.map(|yaml| yaml.sha256()))))
            })
        });
        Ok(latest.await?.flatten())
    }

    async fn extend(
        &self,
        author: &Author,
        Found { metadata, content }: Found,
        yaml_digest: Option<Sha256>,
        more: Bytes,
    ) -> Result<Version> {
        let whole = [self.load_content(content).await?, more].concat();
        let mut fields: Map<String, Value> = serde_json::from_str(metadata.json())
            .map_err(|cause| unreadable(&self.partition, cause))?;
        fields.insert("size".into(), whole.len().into());
        fields.shift_remove("checksum");
        let metadata = to_metadata(&fields);

        let content = self.store_content(whole.into()).await?;
        let yaml = self.store_content(Bytes::copy_from_slice(metadata.json().as_bytes())).await?;
        let version = metadata.version;
        let expect = yaml_digest.map_or(Expect::Absent, Expect::Sha256);
        let ops = self.version_ops(Action::Append, metadata, content, yaml, Some(expect));
        self.append(author, |_, appender| {
            let log = appender.tracker.log;
            log.write(|| appender.append(|_| Ok(ops)))
        })
        .await
        .map(|_| version)
    }

    fn save_ops(&self, draft: Draft, version: Version) -> Vec<Op> {
        let Draft { name, content, size, content_type } = draft;
        // Every version of a name has one id. Deriving it spares a search for the previous version.
        let seed = Sha256::of(self.model.latest_key(&name).as_bytes()).0;
        let id = uuid::Builder::from_random_bytes(std::array::from_fn(|at| seed[at])).into_uuid();
        let metadata = to_metadata(&json!({
            "name": name,
            "id": id.to_string(),
            "version": version,
            "contentType": content_type,
            "lifetime": "infinite",
            "garbageCollection": VERSIONS_KEPT_BY_SWAMP,
            "streaming": false,
            "tags": { "type": "resource" },
            "ownerDefinition": { "ownerType": "manual", "ownerRef": self.model.id() },
            "createdAt": stamp(self.clock.now()),
            "size": size,
        }));
        // JSON is YAML, and needs no rules for which strings to quote.
        let yaml = Content::Inline(metadata.json().into());
        let mut ops = self.version_ops(Action::Save, metadata, content, yaml, None);
        ops.push(self.set_latest(self.intent(Action::Save, &name, Some(version)), &name, version));
        ops
    }

    fn version_ops(
        &self,
        action: Action,
        metadata: Metadata,
        content: Content,
        yaml: Content,
        expect: Option<Expect>,
    ) -> Vec<Op> {
        let (name, version) = (&metadata.name, metadata.version);
        let intent = self.intent(action, name, Some(version));
        let put = |key, content, expect| Op::Put {
            intent: intent.clone(),
            key,
            content,
            expect,
            access: None,
        };
        let key = self.model.metadata_key(name, version);
        vec![
            put(self.model.content_key(name, version), content, None),
            put(key.clone(), yaml, expect),
            Op::DataVersion { key, metadata },
        ]
    }

    pub(super) fn set_latest(&self, intent: Intent, name: &str, version: Version) -> Op {
        let content = Content::Inline(version.to_string().into());
        Op::Put { intent, key: self.model.latest_key(name), content, expect: None, access: None }
    }

    pub(super) fn intent(&self, kind: Action, name: &str, version: Option<Version>) -> Intent {
        Intent::Data(DataIntent {
            kind,
            model: self.model.clone(),
            name: name.into(),
            version,
            to: None,
        })
    }
}

fn latest_in(state: &State, name: &str) -> Option<Version> {
    state.names.get(name)?.live.last()
}

fn allocate(state: &State, name: &str) -> Result<Version> {
    state.allocate(name).ok_or_else(|| {
        Error::of(
            Code::DataVersionsExhausted,
            format!("\"{name}\" has used every version number; nothing was written"),
        )
        .with_hint("put the content under another name")
    })
}

fn to_metadata(fields: &impl serde::Serialize) -> Metadata {
    serde_json::value::to_raw_value(fields)
        .and_then(Metadata::try_from)
        .expect("the fields have a name and a version")
}
