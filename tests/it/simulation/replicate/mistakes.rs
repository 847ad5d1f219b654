//! What people do to a database that is being replicated.

use std::fs;
use std::path::Path;

use base::paths::companion;
use engine::state_dir::StateDir;

use super::server::Server;
use crate::simulation::world::{Breach, World};

/// Renames an earlier state over the database, whether or not its sidecar runs.
pub fn put_back(world: &World, server: &mut Server, backup: &[u8]) -> Result<(), Breach> {
    note(world, "an older file is put back");
    let staged = companion(&server.db, ".older");
    fs::write(&staged, backup).expect("the backup is written");
    remove_database(server);
    fs::rename(staged, &server.db).expect("the backup is put back");
    server.take_file_as_it_is()?;
    server.is_swapped = server.running().is_none();
    Ok(())
}

/// The state folder stays, and the application will create a new database.
pub fn delete_database(world: &World, server: &mut Server) -> Result<(), Breach> {
    note(world, "the database is deleted");
    remove_database(server);
    server.take_file_as_it_is()
}

/// As `cp -a` of the folder does.
pub fn copy_folder(world: &World, from: &Server, to: &mut Server) -> Result<(), Breach> {
    note(world, "the folder is copied");
    let copy = |from: &Path, to: &Path| drop(fs::copy(from, to));
    copy(&from.db, &to.db);
    copy(&companion(&from.db, "-wal"), &companion(&to.db, "-wal"));
    let (state, copied) = (StateDir::beside(&from.db), StateDir::beside(&to.db));
    fs::create_dir_all(copied.path()).expect("the state folder is created");
    for file in fs::read_dir(state.path()).into_iter().flatten().flatten() {
        copy(&file.path(), &copied.path().join(file.file_name()));
    }
    to.take_file_as_it_is()
}

fn remove_database(server: &mut Server) {
    server.close_app();
    for suffix in ["", "-wal", "-shm"] {
        drop(fs::remove_file(companion(&server.db, suffix)));
    }
}

fn note(world: &World, what: &str) {
    world.note(format_args!("{what}"));
    world.count(what);
}
