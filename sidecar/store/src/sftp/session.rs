//! An SFTP session: reading files and folders with many requests under way, and what errors mean.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use base::{Code, Error, Kind, Result, printable};
use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use russh::ChannelMsg;
use russh_sftp::client::RawSftpSession;
use russh_sftp::client::error::Error as SftpError;
use russh_sftp::extensions::FSYNC;
use russh_sftp::protocol::{FileAttributes, Handle, OpenFlags, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::login::{Ssh, SshError, log_in};
use super::settings::Settings;
use crate::failure;
use crate::link::{Session, in_background};

/// The most that every server must take in one request.
pub const PACKET_BYTES: usize = 32 << 10;
pub const PACKETS_AT_ONCE: usize = 64;
/// The library keeps a handle as UTF-8, which those of OpenSSH are only up to number 127.
const HANDLES_MAX: usize = 96;
/// Replies to other requests count as progress, so on a busy connection only this ends a lost one.
const REQUEST_SECONDS_MAX: u64 = 600;

pub struct Sftp {
    pub raw: RawSftpSession,
    pub writes_at_once: usize,
    ssh: Ssh,
    extensions: HashMap<String, String>,
    handles: Arc<Semaphore>,
    replies: AtomicU64,
}

/// An open file or folder. Dropping it closes it.
pub struct Opened {
    sftp: Arc<Sftp>,
    pub handle: String,
    permit: Option<OwnedSemaphorePermit>,
}

#[async_trait]
impl Session for Sftp {
    type Settings = Settings;

    async fn connect(settings: &Settings, steps: &AtomicU64) -> Result<Self> {
        let step = || _ = steps.fetch_add(1, Relaxed);
        let connect = async {
            let ssh = log_in(settings, step).await?;
            let mut channel = ssh.channel_open_session().await?;
            step();
            channel.request_subsystem(true, "sftp").await?;
            loop {
                match channel.wait().await {
                    Some(ChannelMsg::Success) => break,
                    Some(ChannelMsg::Failure) => Err(Error::failed("the server offers no SFTP"))?,
                    Some(_) => {}
                    None => Err(failure::unreachable("the connection was lost"))?,
                }
            }
            step();
            let raw = RawSftpSession::new(channel.into_stream());
            raw.set_timeout(REQUEST_SECONDS_MAX);
            let extensions = raw.init().await.map_err(meaning)?.extensions;
            let is_serial = settings.concurrent_writes == Some(false);
            let writes_at_once = if is_serial { 1 } else { PACKETS_AT_ONCE };
            let handles = Arc::new(Semaphore::new(HANDLES_MAX));
            Ok(Self { raw, writes_at_once, ssh, extensions, handles, replies: 0.into() })
        };
        let host = printable(settings.host.as_deref().unwrap_or_default());
        connect.await.map_err(|SshError(error)| error.during(format!("cannot connect to {host}")))
    }

    fn received(&self) -> Option<u64> {
        (!self.ssh.is_closed() && !self.handles.is_closed()).then(|| self.replies.load(Relaxed))
    }
}

pub fn status<T>(reply: &Result<T, SftpError>) -> Option<StatusCode> {
    match reply {
        Err(SftpError::Status(status)) => Some(status.status_code),
        _ => None,
    }
}

pub fn meaning(error: SftpError) -> Error {
    let SftpError::Status(status) = error else {
        return failure::unreachable(format!("the SFTP session broke off: {error}"));
    };
    let said = format!("the server says {:?}", printable(&status.error_message));
    match status.status_code {
        StatusCode::PermissionDenied => Error::of(Code::BucketAccessDenied, said)
            .with_hint("check this user's rights to the folder; a URL's path starts at the root"),
        // The protocol has no better word for a full disk, nor for a folder that was just removed.
        StatusCode::Failure | StatusCode::NoSuchFile => {
            Error::unavailable(said).with_hint("check the path, and that the server has free space")
        }
        StatusCode::NoConnection | StatusCode::ConnectionLost => failure::unreachable(said),
        _ => Error::new(Kind::Failed, said),
    }
}

/// `None` where there is no such file.
pub fn found<T>(reply: Result<T, SftpError>) -> Result<Option<T>> {
    match status(&reply) {
        Some(StatusCode::NoSuchFile) => Ok(None),
        _ => reply.map(Some).map_err(meaning),
    }
}

/// Some servers give no type for a plain file.
pub fn is_file(about: &FileAttributes) -> bool {
    about.file_type().is_file() || about.permissions.unwrap_or(0) & 0o170_000 == 0
}

pub fn mtime(about: &FileAttributes) -> Timestamp {
    Timestamp::from_second(about.mtime.unwrap_or(0).into()).unwrap_or_default()
}

impl Sftp {
    pub fn offers(&self, extension: &str) -> bool {
        self.extensions.contains_key(extension)
    }

    /// Every request goes through here, so that replies are counted and a broken session is noticed.
    pub async fn ask<T>(
        &self,
        request: impl Future<Output = Result<T, SftpError>>,
    ) -> Result<T, SftpError> {
        let reply = request.await;
        match &reply {
            Ok(_) | Err(SftpError::Status(_)) => _ = self.replies.fetch_add(1, Relaxed),
            Err(_) => self.handles.close(),
        }
        reply
    }

    pub async fn open(
        self: &Arc<Self>,
        path: &str,
        flags: OpenFlags,
        mode: Option<u32>,
    ) -> Result<Opened, SftpError> {
        let (sftp, path) = (self.clone(), path.to_owned());
        let about = FileAttributes { permissions: mode, ..FileAttributes::empty() };
        self.hold(async move { sftp.raw.open(path, flags, about).await }).await
    }

    /// On a task of its own, the handle is closed even if the caller has stopped waiting for it.
    async fn hold(
        self: &Arc<Self>,
        open: impl Future<Output = Result<Handle, SftpError>> + Send + 'static,
    ) -> Result<Opened, SftpError> {
        let lost = || SftpError::IO("the connection was lost".into());
        let permit = Some(self.handles.clone().acquire_owned().await.map_err(|_| lost())?);
        let sftp = self.clone();
        let opening = tokio::spawn(async move {
            let handle = sftp.ask(open).await?.handle;
            Ok(Opened { sftp, handle, permit })
        });
        opening.await.map_err(|_| lost())?
    }

    pub async fn stat(&self, path: &str) -> Result<Option<FileAttributes>> {
        Ok(found(self.ask(self.raw.stat(path)).await)?.map(|reply| reply.attrs))
    }

    pub async fn remove(&self, path: &str) -> Result<()> {
        found(self.ask(self.raw.remove(path)).await).map(drop)
    }

    /// Only on a real file system, which is sure to refuse it if a file has arrived meanwhile.
    pub async fn remove_empty_folder(&self, path: &str) -> bool {
        self.offers(FSYNC) && self.ask(self.raw.rmdir(path)).await.is_ok()
    }

    /// Two round trips for a small file, and three for a large one.
    pub async fn read(self: &Arc<Self>, path: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let file = match found(self.open(path, OpenFlags::READ, None).await) {
            Ok(Some(file)) => file,
            Ok(None) => return Ok(None),
            Err(error) => {
                let is_folder = self.stat(path).await?.is_some_and(|about| !is_file(&about));
                return if is_folder { Ok(None) } else { Err(error) };
            }
        };
        let first = range.start..range.end.min(range.start.saturating_add(PACKET_BYTES as u64));
        let (about, first) =
            tokio::join!(self.ask(self.raw.fstat(&file.handle)), file.read_once(first));
        let about = about.map_err(meaning)?.attrs;
        let size = about.size.ok_or_else(|| failure::not_speaking("SFTP", "a file has no size"))?;
        if !is_file(&about) || range.start >= size {
            return Ok(is_file(&about).then(Bytes::new));
        }
        let (mut content, end) = (first?, range.end.min(size));
        let rest = (range.start + content.len() as u64..end).step_by(PACKET_BYTES);
        content.reserve_exact(
            (end.saturating_sub(range.start) as usize).min(32 << 20).saturating_sub(content.len()),
        );
        let reads =
            stream::iter(rest).map(|at| file.read_all(at..end.min(at + PACKET_BYTES as u64)));
        let mut reads = reads.buffered(2 * PACKETS_AT_ONCE);
        while let Some(piece) = reads.try_next().await? {
            content.extend(piece);
        }
        Ok(Some(content.into()))
    }

    /// The names in a folder, with what each is once links are followed.
    pub async fn read_folder(
        self: &Arc<Self>,
        path: &str,
    ) -> Result<Vec<(String, FileAttributes)>> {
        let (sftp, owned) = (self.clone(), path.to_owned());
        let folder = found(self.hold(async move { sftp.raw.opendir(owned).await }).await)?;
        let Some(folder) = folder else { return Ok(Vec::new()) };
        // A reply has about a hundred names, and only a further request shows that it was the last.
        let (mut files, mut requests) = (Vec::new(), 4);
        loop {
            let asked = (0..requests).map(|_| self.ask(self.raw.readdir(&folder.handle)));
            let mut is_whole = false;
            for reply in join_all(asked).await {
                is_whole |=
                    matches!(status(&reply), Some(StatusCode::Eof | StatusCode::NoSuchFile));
                match reply {
                    Ok(names) => files.extend(names.files),
                    Err(SftpError::Status(_)) if is_whole => {}
                    Err(error) => return Err(meaning(error)),
                }
            }
            if is_whole {
                break;
            }
            requests = 32;
        }
        files.retain(|file| !matches!(&*file.filename, "." | "..") && !file.filename.contains('/'));
        let followed = files.into_iter().map(|file| async move {
            let about = match file.attrs.file_type().is_symlink() {
                true => self.stat(&format!("{path}{}", file.filename)).await?,
                false => Some(file.attrs),
            };
            Ok::<_, Error>(about.map(|about| (file.filename, about)))
        });
        Ok(try_join_all(followed).await?.into_iter().flatten().collect())
    }
}

impl Opened {
    /// A server may give fewer bytes than there are.
    async fn read_once(&self, range: Range<u64>) -> Result<Vec<u8>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let length = (range.end - range.start) as usize;
        let reply =
            self.sftp.ask(self.sftp.raw.read(&self.handle, range.start, length as u32)).await;
        if status(&reply) == Some(StatusCode::Eof) {
            return Ok(Vec::new());
        }
        let mut piece = reply.map_err(meaning)?.data;
        piece.truncate(length);
        Ok(piece)
    }

    async fn read_all(&self, mut range: Range<u64>) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        while !range.is_empty() {
            let piece = self.read_once(range.clone()).await?;
            if piece.is_empty() {
                return Err(Error::unavailable("the file got shorter while it was read"));
            }
            range.start += piece.len() as u64;
            content.extend(piece);
        }
        Ok(content)
    }

    /// A server may report only now that it could not write.
    pub async fn close(mut self) -> Result<()> {
        let _permit = self.permit.take();
        self.sftp.ask(self.sftp.raw.close(&self.handle)).await.map(drop).map_err(meaning)
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let Some(permit) = self.permit.take() else { return };
        let (sftp, handle) = (self.sftp.clone(), std::mem::take(&mut self.handle));
        in_background(async move {
            sftp.ask(sftp.raw.close(handle)).await.ok();
            drop(permit);
        });
    }
}
