//! Serves a [`Disk`] to the kernel, which does the locking and checks most arguments itself.

use std::ffi::OsStr;
use std::fs;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, LockOwner,
    Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatx, ReplyWrite, Request, SecurityContext, SetAttr,
    StatxAttr, StatxMask, TimeOrNow, WriteFlags,
};

use super::disk::{Disk, Inode, Name};
use crate::peers;

/// Every change comes through the kernel, so what it has cached stays true.
const CACHE_TIME: Duration = Duration::from_secs(3600);

/// The disk at a moment when the power may go.
pub struct Moment {
    pub what: String,
    pub disk: Disk,
}

#[derive(Default)]
pub(super) struct State {
    pub disk: Disk,
    /// One from just before each sync.
    pub moments: Vec<Moment>,
    /// How many of the product's syncs are to succeed before one fails.
    pub syncs_until_failure: Option<usize>,
    pub failed_sync: Option<String>,
}

pub(super) struct Server(pub Arc<Mutex<State>>);

impl Server {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn sync(&self, request: &Request, INodeNo(inode): INodeNo, reply: ReplyEmpty) {
        let program = fs::read_link(format!("/proc/{}/exe", request.pid())).unwrap_or_default();
        let state = &mut *self.state();
        let path = state.disk.paths().into_iter().find(|it| it.1 == inode).unwrap_or_default().0;
        let by = program.file_name().unwrap_or_default().display();
        let what = format!("the sync of /{} by {by}", path.display());
        state.moments.push(Moment { what: what.clone(), disk: state.disk.clone() });
        if let Some(left) = state.syncs_until_failure
            && peers::product().canonicalize().is_ok_and(|product| product == program)
        {
            state.syncs_until_failure = left.checked_sub(1);
            if left == 0 {
                state.failed_sync = Some(what);
                state.disk.fail_to_sync(inode);
                return reply.error(Errno::EIO);
            }
        }
        state.disk.sync(inode);
        reply.ok();
    }

    fn remove(&self, name: Name, reply: ReplyEmpty) {
        let disk = &mut self.state().disk;
        if disk.find(&name).is_some_and(|inode| disk.entries(inode).next().is_some()) {
            return reply.error(Errno::ENOTEMPTY);
        }
        disk.rename(vec![(name, None)]);
        reply.ok();
    }
}

fn name_in(INodeNo(folder): INodeNo, name: &OsStr) -> Name {
    (folder, name.into())
}

fn attributes(disk: &Disk, inode: Inode) -> FileAttr {
    let node = disk.node(inode);
    FileAttr {
        ino: INodeNo(inode),
        size: node.content.len() as u64,
        blocks: node.content.len().div_ceil(512) as u64,
        atime: node.modified,
        mtime: node.modified,
        ctime: node.modified,
        crtime: node.born,
        kind: if node.is_folder { FileType::Directory } else { FileType::RegularFile },
        perm: node.mode,
        nlink: disk.links(inode) as u32,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

fn reply_with(disk: &Disk, inode: Inode, reply: ReplyEntry) {
    reply.entry(&CACHE_TIME, &attributes(disk, inode), Generation(0));
}

impl Filesystem for Server {
    fn lookup(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let disk = &self.state().disk;
        match disk.find(&name_in(folder, name)) {
            Some(inode) => reply_with(disk, inode, reply),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&CACHE_TIME, &attributes(&self.state().disk, inode.0));
    }

    fn statx(
        &self,
        _: &Request,
        inode: INodeNo,
        _: Option<FileHandle>,
        _: StatxMask,
        reply: ReplyStatx,
    ) {
        let found = attributes(&self.state().disk, inode.0);
        reply.statx(&CACHE_TIME, &StatxAttr { btime: Some(found.crtime), ..found.into() });
    }

    fn setattr(
        &self,
        _: &Request,
        inode: INodeNo,
        changes: SetAttr,
        _: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let disk = &mut self.state().disk;
        let node = disk.node_mut(inode.0);
        node.mode = changes.mode.map_or(node.mode, |mode| mode.bits());
        if let Some(length) = changes.size {
            node.set_length(length as usize);
        }
        node.modified = match changes.mtime {
            Some(TimeOrNow::SpecificTime(time)) => time,
            Some(TimeOrNow::Now) => SystemTime::now(),
            None => node.modified,
        };
        reply.attr(&CACHE_TIME, &attributes(disk, inode.0));
    }

    fn mkdir(
        &self,
        _: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let disk = &mut self.state().disk;
        let inode = disk.create(name_in(folder, name), true, mode.bits());
        reply_with(disk, inode, reply);
    }

    fn create(
        &self,
        _: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        _: OpenFlags,
        _: bool,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let disk = &mut self.state().disk;
        let inode = disk.create(name_in(folder, name), false, mode.bits());
        let (created, flags) = (attributes(disk, inode), FopenFlags::FOPEN_KEEP_CACHE);
        reply.created(&CACHE_TIME, &created, Generation(0), FileHandle(0), flags);
    }

    fn link(&self, _: &Request, inode: INodeNo, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let disk = &mut self.state().disk;
        disk.rename(vec![(name_in(folder, name), Some(inode.0))]);
        reply_with(disk, inode.0, reply);
    }

    fn unlink(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(name_in(folder, name), reply);
    }

    fn rmdir(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(name_in(folder, name), reply);
    }

    fn rename(
        &self,
        _: &Request,
        folder: INodeNo,
        name: &OsStr,
        new_folder: INodeNo,
        new_name: &OsStr,
        _: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (disk, from) = (&mut self.state().disk, name_in(folder, name));
        disk.rename(vec![(name_in(new_folder, new_name), disk.find(&from)), (from, None)]);
        reply.ok();
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let disk = &self.state().disk;
        let rest = disk.node(inode.0).content.get(offset as usize..).unwrap_or_default();
        reply.data(&rest[..rest.len().min(length as usize)]);
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        self.state().disk.node_mut(inode.0).write(offset as usize, bytes);
        reply.written(bytes.len() as u32);
    }

    fn readdir(
        &self,
        _: &Request,
        folder: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        // A position in the folder is an inode, so that deleting an entry moves no other.
        let disk = &self.state().disk;
        let mut entries = Vec::from_iter(disk.entries(folder.0).filter(|it| it.1 > after));
        entries.sort_by_key(|it| it.1);
        for (name, inode) in entries {
            if reply.add(INodeNo(inode), inode, attributes(disk, inode).kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn fsync(&self, request: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(request, inode, reply);
    }

    fn fsyncdir(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.sync(request, inode, reply);
    }
}
