//! A store in a folder. A key is a path, and a stamp is an mtime.

mod temp_file;
pub mod url;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use base::clock::blocking;
use base::paths::parent;
use base::sys::disk;
use base::{Code, Error, Result, printable};
use bytes::Bytes;
use futures::TryStreamExt;
use jiff::Timestamp;
use walkdir::WalkDir;

use self::temp_file::TempFile;
use crate::backend::{Capabilities, Description, Driver, Place, Variables};
use crate::create_only::CreateOnly;
use crate::{Backend, Chunks, Entry, Put, RetryPolicy, SharedStore, Store, Written, failure};

pub const DESCRIPTION: Description = Description {
    name: "file",
    swamp_name: "file",
    capabilities: Capabilities {
        remote: false,
        lists_atomically: false,
        leaves_temp_files: true,
        ..Capabilities::BUCKET
    },
    variables: Variables { read: &[], routing: &[], paths: &[] },
};

const COPY_CHUNK_BYTES: u64 = 4 << 20;
/// A stream that ends within this is written in one go.
const WHOLE_BYTES_MAX: usize = 256 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings;

impl Driver for Settings {
    fn spellings(&self, typed: Option<&str>, below: &str) -> Vec<OsString> {
        url::spellings(typed.unwrap_or_default(), below)
    }

    fn validate(&self, _bucket: &str) -> Result<()> {
        Ok(())
    }

    fn open(&self, Place { root, like, .. }: Place, _: RetryPolicy) -> SharedStore {
        Arc::new(Folder { like: like.map(Into::into), ..Folder::new(root) })
    }
}

/// The folder is created by the first write. Until then the store is empty.
#[derive(Clone)]
pub struct Folder {
    root: Arc<Path>,
    /// New files get the mode and owner of this one, in place of those that the umask allows.
    like: Option<Arc<Path>>,
    /// The directories in which this store has already removed the temporary files of dead writers.
    swept: Arc<Mutex<BTreeSet<PathBuf>>>,
    create_only: Arc<CreateOnly>,
}

impl Folder {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root.into().into(),
            like: None,
            swept: Arc::default(),
            create_only: Arc::default(),
        }
    }

    fn path(&self, key: &str) -> Result<PathBuf> {
        crate::names::check_file_key(key).map(|()| self.root.join(key))
    }

    /// Runs file work on the path of `key`, off the runtime.
    async fn at<T: Send + 'static>(
        &self,
        verb: &str,
        key: &str,
        work: impl FnOnce(&Self, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (folder, path) = (self.clone(), self.path(key)?);
        blocking(move || work(&folder, &path)).await.map_err(|error| {
            let path = printable(&self.root.join(key).to_string_lossy());
            classify(error).during(format!("cannot {verb} {path}"))
        })
    }

    fn start_file(&self, path: &Path) -> io::Result<TempFile> {
        if self.swept.lock().unwrap().insert(parent(path).into()) {
            temp_file::sweep(parent(path));
        }
        TempFile::new(parent(path), self.like.as_deref())
    }

    /// Makes a hard link where it can. Another user's file, or a file system without links, is copied.
    fn duplicate(&self, source: &Path, target: &Path) -> io::Result<Option<()>> {
        let Some(file) = open(source)? else { return Ok(None) };
        if source == target {
            return file.set_modified(std::time::SystemTime::now()).map(Some);
        }
        temp_file::create_directory(parent(target), self.like.as_deref())?;
        if temp_file::name_durably(target, || Ok(fs::hard_link(source, target).is_ok()))? {
            return Ok(Some(()));
        }
        let metadata = file.metadata()?;
        let mut temp = TempFile::new(parent(target), Some(source))?;
        for start in (0..metadata.len()).step_by(COPY_CHUNK_BYTES as usize) {
            temp.append(&read(&file, start..start + COPY_CHUNK_BYTES)?)?;
        }
        let how = Put { stamp: Some(mtime(&metadata)?), ..Put::OVERWRITE };
        temp.publish(target, how, &self.create_only).map(|_| Some(()))
    }

    fn remove(&self, root: &Path, paths: &[PathBuf]) -> io::Result<()> {
        let Some(real_root) = found(root.canonicalize())? else { return Ok(()) };
        let directories: BTreeSet<&Path> = paths.iter().map(|path| parent(path)).collect();
        for directory in &directories {
            if found(directory.canonicalize())?.is_some_and(|real| !real.starts_with(&real_root)) {
                let shown = printable(&directory.to_string_lossy());
                return Err(io::Error::other(format!("a link leads {shown} out of the folder")));
            }
        }
        for path in paths {
            found(fs::remove_file(path))?;
        }
        for directory in directories.into_iter().rev() {
            temp_file::sweep(directory);
            for empty in directory.ancestors().take_while(|&above| above != &*self.root) {
                if fs::remove_dir(empty).is_err() {
                    break;
                }
                self.swept.lock().unwrap().remove(empty);
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Store for Folder {
    fn backend(&self) -> Backend {
        Backend::File
    }

    fn has_create_only(&self) -> bool {
        !self.create_only.is_lacking()
    }

    async fn create_only(&self) -> Result<Option<Arc<CreateOnly>>> {
        Ok(Some(self.create_only.clone()))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.at("list", prefix, |folder, directory| {
            let mut entries = Vec::new();
            for path in files_under(directory) {
                let path = path?;
                let key = path.strip_prefix(&folder.root).ok().and_then(Path::to_str);
                if let (Some(key), Some(metadata)) = (key, found(fs::metadata(&path))?) {
                    let (size, time) = (metadata.len(), mtime(&metadata)?);
                    entries.push(Entry { key: key.into(), size, time });
                }
            }
            entries.sort_by(|a, b| a.key.cmp(&b.key));
            Ok(entries)
        })
        .await
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        self.at("list", prefix, |_, directory| {
            let mut names = Vec::new();
            for entry in found(fs::read_dir(directory))?.into_iter().flatten() {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                match files_under(&entry.path()).next() {
                    None => {}
                    Some(Ok(first)) if first == entry.path() => names.push(name),
                    // A directory that cannot be read, such as lost+found, may well hold something.
                    Some(_) => names.push(name + "/"),
                }
            }
            names.sort();
            Ok(names)
        })
        .await
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.at("read", key, |_, path| open(path)?.map(|file| read(&file, range)).transpose()).await
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        self.at("read", key, |_, path| {
            found(fs::metadata(path))?.filter(fs::Metadata::is_file).as_ref().map(mtime).transpose()
        })
        .await
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        self.at("write", key, move |folder, path| {
            let mut temp = folder.start_file(path)?;
            temp.append(&content)?;
            temp.publish(path, how, &folder.create_only)
        })
        .await
    }

    async fn put_chunks(&self, key: &str, mut content: Chunks, how: Put) -> Result<Written> {
        let mut start = Vec::new();
        while start.len() < WHOLE_BYTES_MAX {
            let Some(chunk) = content.try_next().await? else {
                return self.put(key, start.into(), how).await;
            };
            start.extend_from_slice(&chunk);
        }
        let mut temp = self.at("write", key, Self::start_file).await?;
        let mut next = Some(Bytes::from(start));
        while let Some(chunk) = next {
            // The next chunk is made while this one is written.
            let write = self
                .at("write", key, move |_, _| temp.append_and_write_back(&chunk).map(|()| temp));
            (temp, next) = futures::try_join!(write, content.try_next())?;
        }
        self.at("write", key, move |folder, path| temp.publish(path, how, &folder.create_only))
            .await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        let source = self.path(&from.key)?;
        let copied = self.at("write", to, move |folder, path| folder.duplicate(&source, path));
        copied.await?.ok_or_else(|| failure::no_source(&from.key))
    }

    async fn delete(&self, keys: &[String]) -> Result<()> {
        let paths = keys.iter().map(|key| self.path(key)).collect::<Result<Vec<_>>>()?;
        self.at("delete files in", "", move |folder, root| folder.remove(root, &paths)).await
    }
}

/// The files at or beneath a path, without temporary files and whatever is deleted during the walk.
fn files_under(path: &Path) -> impl Iterator<Item = io::Result<PathBuf>> + use<> {
    WalkDir::new(path).follow_links(true).into_iter().filter_map(|entry| match entry {
        Ok(entry) if temp_file::is_temp_file(entry.file_name()) => {
            found(temp_file::settle(entry.path())).err().map(Err)
        }
        Ok(entry) => entry.file_type().is_file().then(|| Ok(entry.into_path())),
        Err(error) => found(Err(error.into())).transpose(),
    })
}

/// Opens a regular file. A pipe in its place does not block.
fn open(path: &Path) -> io::Result<Option<File>> {
    match found(disk::open_without_blocking(path))? {
        Some(file) if file.metadata()?.is_file() => Ok(Some(file)),
        _ => Ok(None),
    }
}

fn read(mut file: &File, range: Range<u64>) -> io::Result<Bytes> {
    let length = range.end.min(file.metadata()?.len()).saturating_sub(range.start);
    let mut content = Vec::new();
    if length > 0 {
        content.try_reserve_exact(length as usize)?;
        file.seek(SeekFrom::Start(range.start))?;
        file.take(length).read_to_end(&mut content)?;
    }
    Ok(content.into())
}

fn mtime(metadata: &fs::Metadata) -> io::Result<Timestamp> {
    metadata.modified()?.try_into().map_err(io::Error::other)
}

fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn classify(error: io::Error) -> Error {
    let error = match error.downcast::<Error>() {
        Ok(ours) => return ours,
        Err(error) => error,
    };
    let cause = printable(&error.to_string());
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            Error::unavailable(cause).with_hint("free some space where the replica is stored")
        }
        ErrorKind::TimedOut | ErrorKind::StaleNetworkFileHandle | ErrorKind::NotConnected => {
            failure::unreachable(cause)
        }
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            Error::of(Code::BucketAccessDenied, cause)
        }
        _ => Error::failed(cause),
    }
    .with_source(error)
}
