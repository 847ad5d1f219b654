//! Opening a database whose application runs as another user.
//!
//! SQLite opens a file that it may not write as read-only, and says nothing. A sidecar would then
//! hold its read lock and never checkpoint. And whoever opens a database first creates its `-wal`
//! and `-shm`, which the application cannot write if they are left to the sidecar's user and group.

use std::fs::{self, Metadata};
use std::path::Path;

use base::paths::{companion, parent};
use base::sys::access::{check_writable, create_like, describe, share_like};
use base::sys::fs::owner;
use base::sys::process::user_id;
use base::{Code, Error, Result};

const COMPANIONS: [&str; 2] = ["-wal", "-shm"];

/// Fails, with nothing changed, unless both this user and the database's owner can write all that
/// they need to. A missing database is left for the caller to find.
pub fn prepare(db: &Path, state_dir: &Path) -> Result<()> {
    let Ok((model, db)) = fs::canonicalize(db).and_then(|db| Ok((db.metadata()?, db))) else {
        return Ok(());
    };
    let companions = COMPANIONS.map(|suffix| companion(&db, suffix));
    for path in [&db, &companions[0], &companions[1], state_dir] {
        // What does not exist yet is created in the nearest folder that does.
        check(path.ancestors().find(|it| it.exists()).unwrap_or(parent(path)))?;
    }
    if !model.is_file() || owner(&model) == user_id() {
        return Ok(());
    }
    for path in companions.iter().filter(|path| !path.exists()) {
        create_like(path, &model)?;
        if !share(path, &model) {
            base::files::remove(path)?;
            let cause = format!(
                "the owner of {} ({}) could not write the -wal and -shm that uid {} would create",
                db.display(),
                describe(&model),
                user_id()
            );
            return Err(Error::of(Code::DatabaseNotWritable, cause)
                .with_hint("run as that owner, or give the database a group that both are in"));
        }
    }
    Ok(())
}

/// For the `-wal` and `-shm` that SQLite may have created on our behalf. `db` is a real path.
pub fn share_companions(db: &Path) {
    if let Some(model) = db.metadata().ok().filter(|model| owner(model) != user_id()) {
        for suffix in COMPANIONS {
            share(&companion(db, suffix), &model);
        }
    }
}

fn share(path: &Path, model: &Metadata) -> bool {
    let is_ours =
        path.symlink_metadata().is_ok_and(|file| file.is_file() && owner(&file) == user_id());
    !is_ours || share_like(path, model)
}

fn check(path: &Path) -> Result<()> {
    // The application deletes its `-wal` and `-shm` as it closes the database.
    let (Err(cause), Ok(file)) = (check_writable(path), path.metadata()) else { return Ok(()) };
    let action = format!("uid {} cannot write {} ({})", user_id(), path.display(), describe(&file));
    Err(Error::from(cause).during(action).with_code(Code::DatabaseNotWritable).with_hint(
        "run as the application's user, or share a group with it: make the database and its folder \
         writable by that group, and set the folder's setgid bit",
    ))
}
