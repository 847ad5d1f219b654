//! The content of a put, in a form that can be read without waiting, and more than once.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use base::{Context, Result};
use bytes::Bytes;

use crate::chunks::CHUNK_BYTES;

pub enum Input {
    Memory(Bytes),
    /// From this offset to the end.
    File(File, u64),
}

impl<T: Into<Bytes>> From<T> for Input {
    fn from(bytes: T) -> Self {
        Self::Memory(bytes.into())
    }
}

impl Input {
    /// Takes the rest of a file or a pipe. A large file is left where it is; what a pipe has beyond
    /// one chunk goes to a temporary file beside the database `db`.
    pub fn read(mut source: File, db: &Path) -> Result<Self> {
        let metadata = source.metadata()?;
        if metadata.is_file()
            && metadata.len().saturating_sub(source.stream_position()?) > CHUNK_BYTES
        {
            let start = source.stream_position()?;
            return Ok(Self::File(source, start));
        }
        let mut first = Vec::new();
        if (&source).take(CHUNK_BYTES).read_to_end(&mut first)? < CHUNK_BYTES as usize {
            return Ok(first.into());
        }
        let mut file = temporary_file(db)?;
        file.write_all(&first)?;
        io::copy(&mut source, &mut file)?;
        Ok(Self::File(file, 0))
    }

    /// A reader at the start, and the size.
    pub(super) fn open(&self) -> Result<(Box<dyn Read + Send>, u64)> {
        Ok(match self {
            Self::Memory(bytes) => (Box::new(io::Cursor::new(bytes.clone())), bytes.len() as u64),
            Self::File(file, start) => {
                let mut file = file.try_clone()?;
                file.seek(SeekFrom::Start(*start))?;
                let size = file.metadata()?.len().saturating_sub(*start);
                (Box::new(file), size)
            }
        })
    }
}

/// It is on the database's disk, because the system's temporary folder may be in memory.
pub(super) fn temporary_file(db: &Path) -> Result<File> {
    let folder = db.ancestors().skip(1).find(|folder| folder.is_dir()).unwrap_or(Path::new("."));
    tempfile::tempfile_in(folder)
        .during(|| format!("create a temporary file in {}", folder.display()))
}
