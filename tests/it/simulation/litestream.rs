//! A replica as Litestream sees it: its files, its restore, and what it needs in order to go on.
//!
//! It shares no code with the product, so that a mistake there is not repeated here.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};

use super::world::{Breach, Promise};

const SNAPSHOT: u8 = 9;
const HEADER_BYTES: usize = 100;

/// The pages of a database, in order.
pub type Image = Vec<Bytes>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub level: u8,
    pub min: u64,
    pub max: u64,
}

impl Name {
    /// The replica's prefix and the file's name, in either layout.
    pub fn of_key(key: &str) -> Option<(&str, Self)> {
        // What is kept there is judged by restoring it.
        let key = Some(key).filter(|key| !key.starts_with("_history/"))?;
        let (folder, range) = key.strip_suffix(".ltx")?.rsplit_once('/')?;
        let (prefix, level) = folder.split_at(folder.rfind('/')? + 1);
        let (min, max) = range.split_once('-')?;
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let name = Self { level: level.parse().ok()?, min: hex(min)?, max: hex(max)? };
        Some((prefix.strip_suffix("ltx/").unwrap_or(prefix), name))
    }

    /// Where a replica in a folder keeps the file.
    pub fn in_folder(self) -> String {
        format!("ltx/{}/{:016x}-{:016x}.ltx", self.level, self.min, self.max)
    }
}

#[derive(Clone)]
pub struct File {
    pub key: String,
    pub bytes: Bytes,
    page_size: u32,
    commit: u32,
    pages: Vec<(u32, Bytes)>,
}

fn ensure(holds: bool, rule: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("it breaks the rule that {rule}")) }
}

impl File {
    pub fn has_pages_of(&self, other: &Self) -> bool {
        (self.commit, &self.pages) == (other.commit, &other.pages)
    }

    pub fn read(name: Name, key: &str, bytes: Bytes) -> Result<Self, String> {
        let (mut header, mut rest) = bytes.split_at(HEADER_BYTES);
        ensure(header.get_u32() == u32::from_be_bytes(*b"LTX1"), "a file starts with LTX1")?;
        ensure(header.get_u32() == 2, "no file has database checksums")?;
        let (page_size, commit) = (header.get_u32(), header.get_u32());
        ensure((header.get_u64(), header.get_u64()) == (name.min, name.max), "a name is true")?;
        header.advance(16);
        let wal = (header.get_u64(), header.get_u64(), header.get_u64());
        ensure(name.level > 0 || wal == (32, 0, 0), "level 0 names no position in a WAL")?;
        ensure(name.level > 0 || name.min == name.max, "level 0 has one TXID a file")?;
        ensure(name.level < SNAPSHOT || name.min == 1, "a snapshot starts at TXID 1")?;

        let mut pages: Vec<(u32, Bytes)> = Vec::new();
        while let number @ 1.. = rest.get_u32() {
            ensure(rest.get_u16() == 1, "a page is an LZ4 block")?;
            let length = rest.get_u32() as usize;
            let page = lz4_flex::block::decompress(&rest[..length], page_size as usize);
            let page = page.map_err(|error| error.to_string())?;
            rest.advance(length);
            ensure(page.len() == page_size as usize, "a block is one page")?;
            ensure(pages.last().is_none_or(|last| last.0 < number), "pages ascend")?;
            ensure(number <= commit, "no page lies beyond the database")?;
            pages.push((number, page.into()));
        }
        ensure(name.min > 1 || pages.len() == commit as usize, "an image has every page")?;
        Ok(Self { key: key.to_owned(), bytes, page_size, commit, pages })
    }
}

#[derive(Clone, Default)]
pub struct Files(pub BTreeMap<Name, File>);

impl Files {
    fn level(&self, level: u8) -> impl Iterator<Item = Name> {
        self.0.keys().copied().filter(move |name| name.level == level)
    }

    /// The highest TXID at any level, or 0.
    pub fn newest(&self) -> u64 {
        self.0.keys().map(|name| name.max).max().unwrap_or(0)
    }

    /// The newest snapshot that is not past `txid`, then each time the file that reaches furthest.
    fn plan(&self, txid: u64) -> Result<Vec<&File>, String> {
        let usable = || self.0.iter().filter(|(name, _)| name.max <= txid);
        let mut next = usable().rfind(|(name, _)| name.level == SNAPSHOT);
        let (mut plan, mut reached) = (Vec::new(), 0);
        while reached < txid {
            let onward = usable().filter(|(name, _)| name.min <= reached + 1 && name.max > reached);
            let (name, file) = (next.take())
                .or_else(|| onward.max_by_key(|(name, _)| (name.max, name.level)))
                .ok_or_else(|| format!("no file leads from TXID {reached} towards {txid}"))?;
            plan.push(file);
            reached = name.max;
        }
        Ok(plan)
    }

    pub fn restore(&self, txid: u64) -> Result<Image, String> {
        let plan = self.plan(txid)?;
        let mut pages: Vec<Option<&Bytes>> = Vec::new();
        for file in &plan {
            ensure(file.page_size == plan[0].page_size, "a chain has one page size")?;
            pages.resize(file.commit as usize, None);
            for (number, page) in &file.pages {
                pages[*number as usize - 1] = Some(page);
            }
        }
        let image: Option<Image> = pages.into_iter().map(|page| page.cloned()).collect();
        image.ok_or_else(|| format!("no file supplies some page of TXID {txid}"))
    }

    /// What `replicate` needs of a replica that it takes over. Files up to `excused` may be lost.
    pub fn check_continuable(&self, excused: u64) -> Result<(), Breach> {
        let breach = |what| Err(Breach(Promise::GoBack, what));
        let newest = self.newest();
        let last_raw = self.level(0).last().map(|name| name.max);
        let base = self.level(SNAPSHOT).last().map_or(0, |name| name.max);
        // A replica's first base is two files, and the one of level 0 comes second.
        let awaits_raw = (base, newest) == (1, 1);
        if last_raw != Some(newest) && !awaits_raw && newest > excused {
            return breach(format!("level 0 ends at {last_raw:?}, below TXID {newest}"));
        }
        // What a snapshot replaces expires in any order.
        for level in 1..SNAPSHOT {
            let mut reached = None;
            for Name { min, max, .. } in self.level(level) {
                if reached.is_some_and(|end: u64| min > end.max(base).max(excused) + 1) {
                    return breach(format!("level {level} has a gap before TXID {min}"));
                }
                reached = reached.max(Some(max));
            }
        }
        Ok(())
    }
}
