//! Enough of Markdown to tell a page's code from its prose.

use std::fs;
use std::path::{Path, PathBuf};

use super::{read, repository};

pub struct Page {
    /// From the root of the repository.
    pub path: PathBuf,
    /// The lines outside the code blocks.
    pub prose: Vec<String>,
    pub blocks: Vec<Block>,
}

pub struct Block {
    pub language: String,
    pub text: String,
}

impl Page {
    pub fn all() -> Vec<Self> {
        let docs = fs::read_dir(repository().join("docs")).unwrap();
        let mut paths: Vec<_> =
            docs.map(|entry| Path::new("docs").join(entry.unwrap().file_name())).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
        paths.extend(["README.md", "CHANGELOG.md"].map(PathBuf::from));
        paths.sort();
        paths.into_iter().map(Self::at).collect()
    }

    pub fn at(path: impl Into<PathBuf>) -> Self {
        let mut page = Self { path: path.into(), prose: Vec::new(), blocks: Vec::new() };
        let mut open = None;
        for line in read(&page.path).lines() {
            match (line.trim_start().strip_prefix("```"), &mut open) {
                (Some(language), None) => {
                    open = Some(Block { language: language.into(), text: String::new() });
                }
                (Some(_), Some(_)) => page.blocks.extend(open.take()),
                (None, Some(block)) => block.text.extend([line, "\n"]),
                (None, None) => page.prose.push(line.into()),
            }
        }
        assert!(open.is_none(), "{} ends inside a code block", page.path.display());
        page
    }
}
