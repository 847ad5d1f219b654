//! A folder seen as a bucket.

use std::fs;
use std::path::PathBuf;

use walkdir::WalkDir;

pub(super) struct Folder(PathBuf);

impl Folder {
    pub(super) fn create(path: PathBuf) -> Self {
        fs::create_dir_all(&path).expect("a folder for the replica");
        Self(path)
    }
}

impl super::Store for Folder {
    fn sizes(&self, prefix: &str) -> Vec<(String, u64)> {
        // A file can vanish during the walk.
        let describe = |entry: walkdir::DirEntry| {
            let size = entry.metadata().ok().filter(fs::Metadata::is_file)?.len();
            Some((entry.path().strip_prefix(&self.0).ok()?.display().to_string(), size))
        };
        WalkDir::new(self.0.join(prefix)).into_iter().flatten().filter_map(describe).collect()
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        fs::read(self.0.join(key)).ok()
    }

    fn put(&self, key: &str, content: &[u8]) {
        let path = self.0.join(key);
        let parent = path.parent().expect("a key has a folder");
        fs::create_dir_all(parent).expect("the key's folder");
        // Like an object, it appears whole.
        let staged = tempfile::NamedTempFile::new_in(&self.0).expect("a temporary file");
        fs::write(&staged, content).expect("the content is written");
        staged.persist(path).expect("the file is renamed");
    }

    fn delete(&self, key: &str) {
        if let Err(error) = fs::remove_file(self.0.join(key)) {
            assert_eq!(error.kind(), std::io::ErrorKind::NotFound, "cannot delete {key}");
        }
    }
}
