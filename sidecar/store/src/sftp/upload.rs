//! A file on its way to the server: written under a temporary name, synced, and then given its own.
//!
//! That takes five round trips. Only a hard link is sure to fail on a name that is taken: a rename
//! may look first and then overwrite, as OpenSSH's does on a file system without links.

use std::sync::Arc;

use base::clock::{Clock, SystemClock};
use base::{Error, Result};
use bytes::{BufMut, Bytes};
use futures::future::join_all;
use futures::{TryStreamExt, stream};
use jiff::Timestamp;
use russh_sftp::client::error::Error as SftpError;
use russh_sftp::extensions::{FSYNC, HARDLINK};
use russh_sftp::protocol::{FileAttributes, OpenFlags, Packet, StatusCode};

use super::session::{Opened, PACKET_BYTES, Sftp, found, meaning, status};
use crate::create_only::{CreateOnly, Support};
use crate::link::in_background;
use crate::tree::{folder_of, folders_down_to, temp_beside};
use crate::{Put, Written};

const POSIX_RENAME: &str = "posix-rename@openssh.com";
/// How often to make the folder, which a deletion may remove again before the file is in it.
const RACES_MAX: usize = 8;
/// A server is silent while it syncs, so a large file is synced as it grows, within the deadlines.
const SYNC_BYTES: u64 = 16 << 20;

pub struct Upload {
    file: Opened,
    length: u64,
    temp: Temp,
}

/// A temporary name beside `target`. Dropping it removes it.
struct Temp {
    sftp: Arc<Sftp>,
    path: String,
    target: String,
    exists: bool,
}

impl Upload {
    pub async fn begin(sftp: Arc<Sftp>, target: String, mode: Option<u32>) -> Result<Self> {
        let temp = Temp::beside(&sftp, target);
        let flags = OpenFlags::WRITE | OpenFlags::CREATE | OpenFlags::TRUNCATE;
        for _ in 0..RACES_MAX {
            if let Some(file) = found(sftp.open(&temp.path, flags, mode).await)? {
                return Ok(Self { file, length: 0, temp });
            }
            make_folders(&sftp, folder_of(&temp.path)).await?;
        }
        Err(Error::failed("the server does not make its folder"))
    }

    pub async fn append(&mut self, content: Bytes) -> Result<()> {
        let (sftp, handle, start) = (&self.temp.sftp, &self.file.handle, self.length);
        let write = |at: usize| {
            let piece = content[at..content.len().min(at + PACKET_BYTES)].to_vec();
            let reply = sftp.ask(sftp.raw.write(handle, start + at as u64, piece));
            async { reply.await.map(drop).map_err(meaning) }
        };
        let offsets = stream::iter((0..content.len()).step_by(PACKET_BYTES).map(Ok));
        offsets.try_for_each_concurrent(sftp.writes_at_once, write).await?;
        self.length += content.len() as u64;
        if self.length / SYNC_BYTES > start / SYNC_BYTES {
            sync(sftp, handle).await?;
        }
        Ok(())
    }

    pub async fn publish(self, how: Put, known: &CreateOnly) -> Result<Written> {
        let Self { file, temp, .. } = self;
        let sftp = &temp.sftp;
        // A server takes the requests about one file in the order in which they are sent.
        let handle = &file.handle.clone();
        let dated = async {
            let Some(stamp) = how.stamp else { return };
            // Where the time cannot be set, that of the upload does.
            sftp.ask(sftp.raw.fsetstat(handle, times(stamp))).await.ok();
        };
        let probe = async {
            if how.create_only && !known.is_known() {
                known.set(temp.probe_links().await?);
            }
            Ok(())
        };
        let ((), synced, closed, probed) =
            tokio::join!(biased; dated, sync(sftp, handle), file.close(), probe);
        synced.and(closed).and(probed)?;
        if let Err(refusal) = known.condition(how) {
            temp.remove().await;
            return Err(refusal);
        }
        temp.publish(how.create_only, !known.is_lacking()).await
    }
}

/// Copies a file as a hard link, or renews its time. False where the server cannot do that.
pub async fn link(sftp: Arc<Sftp>, source: String, target: String) -> Result<bool> {
    if source == target {
        return Ok(sftp.ask(sftp.raw.setstat(source, times(Timestamp::now()))).await.is_ok());
    }
    if !sftp.offers(HARDLINK) {
        return Ok(false);
    }
    let temp = Temp::beside(&sftp, target);
    let mut linked = sftp.ask(sftp.raw.hardlink(&source, &temp.path)).await;
    if status(&linked) == Some(StatusCode::NoSuchFile) && sftp.stat(&source).await?.is_some() {
        make_folders(&sftp, folder_of(&temp.path)).await?;
        linked = sftp.ask(sftp.raw.hardlink(&source, &temp.path)).await;
    }
    match linked {
        Ok(_) => temp.publish(false, true).await.map(|_| true),
        Err(_) => Ok(false),
    }
}

impl Temp {
    fn beside(sftp: &Arc<Sftp>, target: String) -> Self {
        Self { sftp: sftp.clone(), path: temp_beside(&target), target, exists: true }
    }

    /// Servers offer links that they then refuse, so one is made, and then made again.
    async fn probe_links(&self) -> Result<Support> {
        if !self.sftp.offers(HARDLINK) {
            return Ok(Support::Ignored);
        }
        let twin = Self::beside(&self.sftp, self.target.clone());
        let mut outcomes = Vec::new();
        for _ in 0..2 {
            let reply = self.sftp.ask(self.sftp.raw.hardlink(&self.path, &twin.path)).await;
            outcomes.push(status(&reply).is_some() || reply.map(|_| false).map_err(meaning)?);
        }
        twin.remove().await;
        Ok(if outcomes == [false, true] { Support::Enforced } else { Support::Ignored })
    }

    async fn publish(mut self, create_only: bool, by_link: bool) -> Result<Written> {
        let sftp = &self.sftp.clone();
        let naming = async {
            match create_only {
                true => self.create(by_link).await,
                false => self.replace().await.map(|()| Written::Stored),
            }
        };
        let (written, folder) =
            tokio::join!(biased; naming, open_folder(sftp, folder_of(&self.path)));
        let written = written?;
        // A rename onto another link to the same file leaves both names.
        self.exists = by_link || written == Written::Exists;
        // A name that was taken is synced too: its writer may have died before this step.
        let ((), synced) = tokio::join!(biased; self.remove(), sync_folder(sftp, folder?));
        synced.map(|()| written)
    }

    async fn create(&self, by_link: bool) -> Result<Written> {
        let Self { sftp, path, target, .. } = self;
        let reply = match by_link {
            true => sftp.ask(sftp.raw.hardlink(path, target)).await,
            false if sftp.stat(target).await?.is_some() => return Ok(Written::Exists),
            false => sftp.ask(sftp.raw.rename(path, target)).await,
        };
        if status(&reply).is_some() && sftp.stat(target).await?.is_some() {
            return Ok(Written::Exists);
        }
        reply.map(|_| Written::Stored).map_err(meaning)
    }

    async fn replace(&self) -> Result<()> {
        let Self { sftp, path, target, .. } = self;
        if sftp.offers(POSIX_RENAME) {
            let mut paths = Vec::new();
            for path in [path, target] {
                paths.put_u32(path.len() as u32);
                paths.extend(path.bytes());
            }
            return match sftp.ask(sftp.raw.extended(POSIX_RENAME, paths)).await.map_err(meaning)? {
                Packet::Status(done) if done.status_code == StatusCode::Ok => Ok(()),
                Packet::Status(refusal) => Err(meaning(refusal.into())),
                _ => Err(meaning(SftpError::UnexpectedPacket)),
            };
        }
        // The plain protocol cannot replace a file in one step. The old one is kept until it has.
        let rename =
            |from: &str, to: &str| sftp.ask(sftp.raw.rename(from.to_owned(), to.to_owned()));
        let mut reply = rename(path, target).await;
        if status(&reply) == Some(StatusCode::Failure) {
            let aside = format!("{target}.{}.old", SystemClock.uuid());
            rename(target, &aside).await.map_err(meaning)?;
            reply = rename(path, target).await;
            match reply {
                Ok(_) => sftp.remove(&aside).await?,
                Err(_) => drop(rename(&aside, target).await),
            }
        }
        reply.map(drop).map_err(meaning)
    }

    /// One that stays harms nothing, and is swept later.
    async fn remove(mut self) {
        if std::mem::take(&mut self.exists) {
            self.sftp.remove(&self.path).await.ok();
        }
    }
}

impl Drop for Temp {
    fn drop(&mut self) {
        if self.exists {
            let (sftp, path) = (self.sftp.clone(), std::mem::take(&mut self.path));
            in_background(async move { drop(sftp.remove(&path).await) });
        }
    }
}

/// Rounded up, so that no file seems older than its content.
fn times(stamp: Timestamp) -> FileAttributes {
    let second = u32::try_from(stamp.as_second() + i64::from(stamp.subsec_nanosecond() > 0)).ok();
    FileAttributes { atime: second, mtime: second, ..FileAttributes::empty() }
}

/// Makes a folder and those above it, durably. Most of them exist, and say so with an error.
async fn make_folders(sftp: &Arc<Sftp>, folder: &str) -> Result<()> {
    let folders = folders_down_to(folder);
    let make = |path: &&str| {
        sftp.ask(sftp.raw.mkdir(path.trim_end_matches('/').to_owned(), FileAttributes::empty()))
    };
    let mut replies = join_all(folders[1..].iter().map(make)).await;
    let made = replies.iter().position(Result::is_ok);
    replies.retain(|reply| status(reply) == Some(StatusCode::PermissionDenied));
    if let Some(Err(denial)) = replies.pop().filter(|_| made.is_none())
        && sftp.stat(folder).await?.is_none()
    {
        return Err(meaning(denial));
    }
    // Another writer may have made one and not yet synced it, so all are.
    let sync = |path: &&str| {
        let path = path.to_string();
        async move { sync_folder(sftp, open_folder(sftp, &path).await?).await }
    };
    let synced = join_all(folders[..folders.len() - 1].iter().map(sync)).await;
    synced.into_iter().skip(made.unwrap_or(usize::MAX)).collect()
}

/// `None` where the server cannot sync it. OpenSSH opens a folder as a file, as `fsync` needs.
async fn open_folder(sftp: &Arc<Sftp>, path: &str) -> Result<Option<Opened>> {
    if !sftp.offers(FSYNC) {
        return Ok(None);
    }
    match sftp.open(path, OpenFlags::READ, None).await {
        Err(SftpError::Status(_)) => Ok(None),
        reply => reply.map(Some).map_err(meaning),
    }
}

async fn sync_folder(sftp: &Sftp, folder: Option<Opened>) -> Result<()> {
    let Some(folder) = folder else { return Ok(()) };
    sync(sftp, &folder.handle).await
}

async fn sync(sftp: &Sftp, handle: &str) -> Result<()> {
    if !sftp.offers(FSYNC) {
        return Ok(());
    }
    let reply = sftp.ask(sftp.raw.fsync(handle)).await;
    match status(&reply) {
        // `EINVAL`, from a file system that has no such thing, arrives as a bad message.
        Some(StatusCode::OpUnsupported | StatusCode::BadMessage) => Ok(()),
        _ => reply.map(drop).map_err(meaning),
    }
}
