//! Writing a new version, or appending to the latest.
//!
//! A put reads the name's state, uploads, and then commits if the name is still in that state.
//! Otherwise another command of the same turn got in first, and the put starts again.

use std::collections::BTreeSet;
use std::io::{Read, Write};

use base::{Code, Error, Result};

use super::Data;
use super::input::{Input, temporary_file};
use super::ops::{Target, describing};
use crate::format::{Content, Expect, Metadata, Version, check_name};
use crate::log::Log;
use crate::lookup;
use crate::rules::{Name, State};
use crate::writer::Author;

const COMMITS_PER_TRANSACTION: usize = 250;
/// Renames can form a circle.
const RENAMES_FOLLOWED_MAX: usize = 16;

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

/// What a put has read of a name.
#[derive(Default)]
struct Before {
    versions: Option<Name>,
    /// The version whose owner, tags and retention a new one takes.
    inherited: Option<Metadata>,
    /// For an append: the latest version, its content, and what its `metadata.yaml` must still be.
    extended: Option<(Metadata, Content, Expect)>,
}

pub async fn put(
    data: &Data,
    author: &Author,
    name: &str,
    input: Input,
    options: &PutOptions,
) -> Result<Version> {
    options.check(name)?;
    data.check_scope()?;
    let mut uploaded = None;
    loop {
        let (owned, append) = (name.to_owned(), options.append);
        let before =
            data.run(None, move |data, log| log.read(|| read_before(data, log, &owned, append)));
        let Before { versions, inherited, extended } = before.await?.unwrap_or_default();
        let target = Target { model: &data.model, name };
        let (metadata, content, expect) = match extended {
            Some((metadata, old, expect)) => {
                let content = upload_appended(data, &old, &input).await?;
                (describing(metadata.fields(), &content), content, Some(expect))
            }
            None => {
                let next =
                    versions.as_ref().map_or(Some(Version::FIRST), |of| of.high_water.next());
                let version = next.ok_or_else(|| exhausted(name))?;
                let content = match uploaded.take() {
                    Some(content) => content,
                    None => data.upload(input.open()?, &BTreeSet::new()).await?,
                };
                uploaded = Some(content.clone());
                let described = (&content, options.content_type.as_str());
                (
                    target.metadata(version, described, inherited.as_ref(), &*data.clock),
                    content,
                    None,
                )
            }
        };
        let (version, yaml) = (metadata.version, data.yaml_of(&metadata).await?);
        let (ops, name) = (target.write(metadata, content, yaml, expect), name.to_owned());
        let committed = data.append(author, move |_, appender| {
            let log = appender.cache.log;
            log.write(|| {
                let is_unchanged =
                    appender.cache.with(|state| state.names.get(&name) == versions.as_ref())?;
                is_unchanged.then(|| appender.append(|_| Ok(ops))).transpose()
            })
        });
        match committed.await {
            Ok(Some(_)) => return Ok(version),
            Err(error) if !error.has_code(Code::ExpectFailed) => return Err(error),
            _ => {}
        }
    }
}

fn read_before(data: &Data, log: &Log, name: &str, append: bool) -> Result<Before> {
    if let Some(flaw) = data.partition.flaw() {
        return Err(Error::of(Code::CommitLogNeedsRepair, format!("{}: {flaw}", data.partition))
            .with_hint(
                "`swamp-sidecar data repair` moves its versions to where swamp can read them",
            ));
    }
    data.look(log, |state| {
        let versions = state.names.get(name).cloned();
        let Some(latest) = versions.as_ref().and_then(|versions| versions.live.last()) else {
            return Ok(Before { versions, ..Before::default() });
        };
        let metadata = data.metadata(log, name, latest)?;
        if !append || metadata.is_marker {
            return Ok(Before {
                versions,
                inherited: inherited(data, log, state, metadata)?,
                extended: None,
            });
        }
        let yaml = lookup::record(log, &data.partition, &data.model.metadata_key(name, latest))?;
        let expect = yaml.map_or(Expect::Absent, |yaml| Expect::Sha256(yaml.sha256()));
        let extended = Some((metadata, data.content(log, name, latest)?, expect));
        Ok(Before { versions, inherited: None, extended })
    })?
}

/// The version by which swamp decides who owns a name, given the name's `latest`.
pub(super) fn inherited(
    data: &Data,
    log: &Log,
    state: &State,
    mut latest: Metadata,
) -> Result<Option<Metadata>> {
    for _ in 0..RENAMES_FOLLOWED_MAX {
        let renamed = latest.renamed_to.as_ref().and_then(|to| state.names.get_key_value(to));
        let Some((name, Some(version))) = renamed.map(|(name, of)| (name, of.live.last())) else {
            break;
        };
        latest = data.metadata(log, name, version)?;
    }
    let name = latest.name.clone();
    if !latest.is_taken_over(&data.model) {
        return Ok(Some(latest));
    }
    // The name goes back to its owner, who has been locked out since, so its versions come first.
    let live: Vec<_> = state.names.get(&name).into_iter().flat_map(|of| of.live.iter()).collect();
    let is_owners = |&version: &Version| {
        data.metadata(log, &name, version).is_ok_and(|it| !it.is_taken_over(&data.model))
    };
    let owners = &live[..live.partition_point(is_owners)];
    owners.last().map(|&version| data.metadata(log, &name, version)).transpose()
}

/// The digest of the whole needs the old content too. It passes through a file, to bound memory.
async fn upload_appended(data: &Data, old: &Content, more: &Input) -> Result<Content> {
    let start = match old {
        Content::Inline(bytes) => Input::from(bytes.clone()),
        Content::Blob(_) => {
            let file = temporary_file(&data.db)?;
            let mut writer = file.try_clone()?;
            let write = move |bytes: &[u8]| Ok(writer.write_all(bytes)?);
            data.chunks.download(&data.partition.namespace, old, write).await?;
            // The upload's buffers are too large for the gaps that the replies have left.
            base::sys::platform::release_free_memory();
            Input::File(file, 0)
        }
    };
    let ((start, start_size), (more, more_size)) = (start.open()?, more.open()?);
    data.upload((start.chain(more), start_size + more_size), &old.chunks()).await
}

pub async fn put_many(
    data: &Data,
    author: &Author,
    versions: impl Iterator<Item = (String, Vec<u8>)> + Send + 'static,
) -> Result<()> {
    data.append(author, |data, appender| {
        let (log, content_type) = (appender.cache.log, PutOptions::default().content_type);
        let mut versions = versions.peekable();
        while versions.peek().is_some() {
            log.write(|| {
                for (name, bytes) in versions.by_ref().take(COMMITS_PER_TRANSACTION) {
                    let (target, content) =
                        (Target { model: &data.model, name: &name }, Content::Inline(bytes));
                    appender.append(|state| {
                        let version = state.allocate(&name).ok_or_else(|| exhausted(&name))?;
                        let metadata =
                            target.metadata(version, (&content, &content_type), None, &*data.clock);
                        let yaml = Content::Inline(metadata.json().into());
                        Ok(target.write(metadata, content, yaml, None))
                    })?;
                }
                Ok(())
            })?;
        }
        Ok(())
    })
    .await
}

pub(super) fn exhausted(name: &str) -> Error {
    Error::of(Code::DataVersionsExhausted, format!("\"{name}\" has used every version number"))
        .with_hint("put the content under another name")
}
