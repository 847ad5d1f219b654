//! The sidecar's log: one file and its predecessor, each of a bounded size.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use base::sys::fs::append_privately;

const FILE_BYTES_MAX: u64 = 1 << 20;

pub struct CappedLog {
    path: PathBuf,
    file: File,
}

impl CappedLog {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.into(), file: append_privately(path)? })
    }
}

impl Write for CappedLog {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.file.metadata()?.len() + line.len() as u64 > FILE_BYTES_MAX {
            // A rename would take standard error along, which is open on the same file.
            let _ = fs::copy(&self.path, self.path.with_added_extension("1"));
            self.file.set_len(0)?;
            *self = Self::open(&self.path)?;
        }
        self.file.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_lines_are_kept_in_two_bounded_files() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("sidecar.log");
        let mut log = CappedLog::open(&path).unwrap();
        let mut stderr = append_privately(&path).unwrap();
        for number in 0..3500 {
            let to: &mut dyn Write = if number < 3499 { &mut log } else { &mut stderr };
            to.write_all(format!("{number:01023}\n").as_bytes()).unwrap();
        }
        let older = fs::read_to_string(dir.path().join("sidecar.log.1")).unwrap();
        assert_eq!(older.len() as u64, FILE_BYTES_MAX);
        let kept = older + &fs::read_to_string(&path).unwrap();
        assert!(kept.lines().map(|line| line.parse::<u32>().unwrap()).eq(2048..3500));
    }
}
