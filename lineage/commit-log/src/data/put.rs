//! Writing a new version, or appending to the latest.

use base::{Code, Error, Result};
use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::Data;
use super::chunks::{load_content, store_content};
use super::read::{Found, find, look};
use crate::Author;
use crate::format::{
    Action, Content, DataIntent, Expect, INLINE_BYTES_MAX, Intent, Metadata, Op, Sha256, Version,
    check_name,
};
use crate::log::unreadable;
use crate::lookup;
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

pub async fn put(
    data: &Data,
    author: &Author,
    name: &str,
    bytes: Bytes,
    options: &PutOptions,
) -> Result<Version> {
    options.check(name)?;
    let mut attempts = 1;
    loop {
        match put_once(data, author, name, bytes.clone(), options).await {
            Err(error) if error.has_code(Code::ExpectFailed) && attempts < APPEND_ATTEMPTS_MAX => {
                attempts += 1;
            }
            result => return result,
        }
    }
}

async fn put_once(
    data: &Data,
    author: &Author,
    name: &str,
    bytes: Bytes,
    options: &PutOptions,
) -> Result<Version> {
    // This also refuses a database that we cannot write before anything is uploaded for it.
    let latest = match options.append || bytes.len() > INLINE_BYTES_MAX {
        true => latest(data, name, options.append).await?,
        false => None,
    };
    let seen = options.append.then(|| latest.as_ref().map(|(found, _)| found.metadata.version));
    if let Some((found, digest)) = latest.filter(|(found, _)| !found.metadata.is_marker) {
        return extend(data, author, found, digest, bytes).await;
    }

    let (size, content_type) = (bytes.len(), options.content_type.clone());
    let content = store_content(data, bytes).await?;
    let draft = Draft { name: name.into(), content, size, content_type };
    data.append(author, move |data, appender| {
        let log = appender.cache.log;
        let mut allocated = Version::FIRST;
        log.write(|| {
            appender.append(|state| {
                if seen.is_some_and(|seen| seen != latest_in(state, &draft.name)) {
                    let key = data.model.latest_key(&draft.name);
                    return Err(Refusal::ExpectFailed { key }.into());
                }
                allocated = allocate(state, &draft.name)?;
                Ok(save_ops(data, draft, allocated))
            })
        })?;
        Ok(allocated)
    })
    .await
}

pub async fn put_many(
    data: &Data,
    author: &Author,
    versions: impl Iterator<Item = (String, Vec<u8>)> + Send + 'static,
) -> Result<()> {
    data.append(author, |data, appender| {
        let log = appender.cache.log;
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
                    let draft = Draft { name, content: Content::Inline(bytes), size, content_type };
                    appender.append(|state| {
                        let version = allocate(state, &draft.name)?;
                        Ok(save_ops(data, draft, version))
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
async fn latest(data: &Data, name: &str, wanted: bool) -> Result<Option<(Found, Option<Sha256>)>> {
    let name = name.to_owned();
    let latest = data.run(None, move |data, log| {
        log.read(|| {
            let latest = look(data, log, |state| latest_in(state, &name))?;
            let Some(version) = latest.filter(|_| wanted) else { return Ok(None) };
            let yaml =
                lookup::record(log, &data.partition, &data.model.metadata_key(&name, version))?;
            Ok(Some((find(data, log, &name, version)?, yaml.map(|yaml| yaml.sha256()))))
        })
    });
    Ok(latest.await?.flatten())
}

async fn extend(
    data: &Data,
    author: &Author,
    Found { metadata, content }: Found,
    yaml_digest: Option<Sha256>,
    more: Bytes,
) -> Result<Version> {
    let whole = [load_content(data, content).await?, more].concat();
    let mut fields: Map<String, Value> = serde_json::from_str(metadata.json())
        .map_err(|cause| unreadable(&data.partition, cause))?;
    fields.insert("size".into(), whole.len().into());
    fields.shift_remove("checksum");
    let metadata = to_metadata(&fields);

    let content = store_content(data, whole.into()).await?;
    let yaml = store_content(data, Bytes::copy_from_slice(metadata.json().as_bytes())).await?;
    let version = metadata.version;
    let expect = yaml_digest.map_or(Expect::Absent, Expect::Sha256);
    let ops = version_ops(data, Action::Append, metadata, content, yaml, Some(expect));
    data.append(author, |_, appender| {
        let log = appender.cache.log;
        log.write(|| appender.append(|_| Ok(ops)))
    })
    .await
    .map(|_| version)
}

fn save_ops(data: &Data, draft: Draft, version: Version) -> Vec<Op> {
    let Draft { name, content, size, content_type } = draft;
    // Every version of a name has one id. Deriving it spares a search for the previous version.
    let seed = Sha256::of(data.model.latest_key(&name).as_bytes()).0;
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
        "ownerDefinition": { "ownerType": "manual", "ownerRef": data.model.id() },
        "createdAt": stamp(data.clock.now()),
        "size": size,
    }));
    // JSON is YAML, and needs no rules for which strings to quote.
    let yaml = Content::Inline(metadata.json().into());
    let mut ops = version_ops(data, Action::Save, metadata, content, yaml, None);
    ops.push(set_latest(data, intent(data, Action::Save, &name, Some(version)), &name, version));
    ops
}

fn version_ops(
    data: &Data,
    action: Action,
    metadata: Metadata,
    content: Content,
    yaml: Content,
    expect: Option<Expect>,
) -> Vec<Op> {
    let (name, version) = (&metadata.name, metadata.version);
    let intent = intent(data, action, name, Some(version));
    let put = |key, content, expect| Op::Put {
        intent: intent.clone(),
        key,
        content,
        expect,
        access: None,
    };
    let key = data.model.metadata_key(name, version);
    vec![
        put(data.model.content_key(name, version), content, None),
        put(key.clone(), yaml, expect),
        Op::DataVersion { key, metadata },
    ]
}

pub(super) fn set_latest(data: &Data, intent: Intent, name: &str, version: Version) -> Op {
    let content = Content::Inline(version.to_string().into());
    Op::Put { intent, key: data.model.latest_key(name), content, expect: None, access: None }
}

pub(super) fn intent(data: &Data, kind: Action, name: &str, version: Option<Version>) -> Intent {
    Intent::Data(DataIntent {
        kind,
        model: data.model.clone(),
        name: name.into(),
        version,
        to: None,
    })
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
