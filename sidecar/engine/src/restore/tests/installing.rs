use std::os::unix::fs::MetadataExt;

use super::super::draft::Draft;
use super::super::scratch::Scratch;
use super::*;
use base::Code;
use replica::assemble::Assembler;

/// The latest state, and all of its pages.
async fn draft_of(world: &World) -> (Scratch, Draft, Vec<base::Pgno>) {
    let scratch = Scratch::create(world.dir.path()).unwrap();
    let mut assembler =
        Assembler::start(&world.history.replica, &world.clock, Target::Latest).await.unwrap();
    let assembly =
        assembler.assemble(&scratch.path("db").unwrap(), Target::Latest, None).await.unwrap();
    let pages = assembly.header.commit.pages(assembly.header.page_size).collect();
    (scratch, Draft::new(&assembly, None).unwrap(), pages)
}

#[tokio::test]
async fn an_open_connection_sees_the_old_state_and_then_the_new() {
    let mut world = World::new(100).await;
    world.restore().await;
    let inode = world.copy().metadata().unwrap().ino();
    let (reading, unused) =
        (Connection::open(world.copy()).unwrap(), Connection::open(world.copy()).unwrap());
    reading.execute_batch("BEGIN").unwrap();
    assert_eq!(rows(&reading), 100);

    world.commit("DELETE FROM t WHERE id > 10; VACUUM; CREATE TABLE u AS SELECT 7").await;
    world.restore().await;
    assert_eq!(number(&reading, "SELECT sum(length(v)) FROM t"), 99_000);
    reading.execute_batch("COMMIT").unwrap();
    assert_eq!((rows(&reading), number(&reading, "SELECT * FROM u")), (10, 7));
    world.assert_current();
    assert_eq!(number(&reading, "PRAGMA schema_version"), 3);
    drop(reading);

    // A connection that has not read yet holds no lock, and cannot be seen.
    world.commit("DELETE FROM t WHERE id > 5").await;
    world.restore().await;
    assert_eq!((rows(&unused), world.copy().metadata().unwrap().ino()), (5, inode));
}

#[tokio::test]
async fn a_connection_that_is_idle_since_rollback_mode_sees_the_new_schema() {
    let mut world = World::new(100).await;
    let idle = Connection::open(world.copy()).unwrap();
    idle.execute_batch("CREATE TABLE t(v, id)").unwrap();
    assert_eq!(rows(&idle), 0);
    for id in [100, 99] {
        world.commit(&format!("DELETE FROM t WHERE id > {id}")).await;
        world.restore().await;
    }
    assert_eq!(number(&idle, "SELECT max(id) FROM t"), 99);
}

#[tokio::test]
async fn an_open_database_grows_shrinks_and_changes_its_vacuum_mode() {
    let mut world = World::new(100).await;
    world.restore().await;
    let open = Connection::open(world.copy()).unwrap();
    for sql in [
        "CREATE TABLE u AS SELECT * FROM t",
        "PRAGMA auto_vacuum = full; VACUUM",
        "DROP TABLE u",
        "PRAGMA auto_vacuum = incremental; DELETE FROM t WHERE id > 50",
        "PRAGMA auto_vacuum = none; VACUUM",
        "CREATE INDEX i ON t (v)",
    ] {
        rows(&open);
        world.commit(sql).await;
        world.restore().await;
        world.assert_current();
        let schema = "SELECT count(*) FROM sqlite_schema";
        assert_eq!(
            (rows(&open), number(&open, schema)),
            (rows(&world.app), number(&world.app, schema))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_never_finishes_fails_the_install_and_loses_nothing() {
    let mut world = World::new(100).await;
    world.restore().await;
    world.steps(1).await;
    let writer = Connection::open(world.copy()).unwrap();
    writer.execute_batch("BEGIN; DELETE FROM t").unwrap();
    let error = world.install(world.prepare(Target::Latest).await.unwrap()).await.unwrap_err();
    assert!(error.has_code(Code::CopyBusy), "{error}");
    writer.execute_batch("COMMIT").unwrap();
    assert_eq!((rows(&writer), world.leftovers()), (0, 0));
}

#[tokio::test]
async fn a_crash_while_pages_are_written_ends_in_the_new_state() {
    // The database shrinks, grows, and changes its page size.
    for (old_rows, old_page_size) in [(300, 4096), (20, 4096), (100, 512), (100, 65536)] {
        let (world, old) =
            (World::new(100).await, World::with_page_size(old_rows, old_page_size).await);
        let mut torn = old.latest().to_vec();
        torn[5000..9000].fill(0xee);
        std::fs::write(world.copy(), torn).unwrap();

        let (scratch, draft, pages) = draft_of(&world).await;
        journal::commit(&scratch, &draft, &pages, &world.copy()).unwrap();

        assert_eq!(rows(&Connection::open(world.copy()).unwrap()), 100);
        assert!(std::fs::read(world.copy()).unwrap() == world.latest());
    }
}

#[tokio::test]
async fn whatever_is_at_the_path_gives_way() {
    let world = World::new(50).await;
    let other = "CREATE TABLE t (x); INSERT INTO t VALUES (1)";
    let copy = world.copy();
    let cases: [(&dyn Fn(), Existing); 6] = [
        (&|| std::fs::write(&copy, "").unwrap(), Existing::Missing),
        (&|| execute(&copy, "PRAGMA journal_mode = wal"), Existing::Missing),
        (&|| std::fs::write(&copy, "some notes").unwrap(), Existing::Unreadable),
        (&|| execute(&copy, other), Existing::Altered),
        (
            &|| {
                execute(
                    &copy,
                    &format!("PRAGMA page_size = 512; PRAGMA journal_mode = wal; {other}"),
                )
            },
            Existing::Altered,
        ),
        (&|| std::os::unix::fs::symlink("elsewhere.db", &copy).unwrap(), Existing::Missing),
    ];
    for (make, expected) in cases {
        make();
        let before = std::fs::read(&copy).ok();
        assert_eq!(world.restore().await.0, expected);
        world.assert_current();
        let kept = world.kept().map(|path| std::fs::read(path).unwrap());
        assert_eq!(kept, before.filter(|_| expected != Existing::Missing));
        assert_eq!(existing(&copy, &StateDir::beside(&copy)), Ok(Existing::Restored(txid(1))));
        std::fs::remove_file(&copy).unwrap();
        world.kept().inspect(|path| std::fs::remove_file(path).unwrap());
    }
    assert!(world.path("elsewhere.db").is_file());
}

#[tokio::test]
async fn an_idle_connection_in_rollback_mode_forgets_its_pages_and_schema() {
    let world = World::new(50).await;
    let idle = Connection::open(world.copy()).unwrap();
    idle.execute_batch("CREATE TABLE old (x)").unwrap();
    world.restore().await;
    assert_eq!(rows(&idle), 50);
    assert!(idle.prepare("SELECT * FROM old").is_err());
}

#[tokio::test]
async fn a_wal_that_a_deleted_database_left_is_not_applied() {
    let mut world = World::new(50).await;
    world.commit("DELETE FROM t WHERE id > 5").await;
    std::fs::copy(world.path("source.db-wal"), world.path("copy.db-wal")).unwrap();
    world.install(world.prepare(Target::Txid(txid(1))).await.unwrap()).await.unwrap();
    assert_eq!(rows(&Connection::open(world.copy()).unwrap()), 50);
}

#[tokio::test]
async fn the_folder_of_a_killed_restore_is_swept_and_that_of_a_running_one_is_not() {
    let world = World::new(10).await;
    let abandoned = world.path(".swamp-sidecar-restore-killed");
    std::fs::create_dir(&abandoned).unwrap();
    std::fs::write(abandoned.join("in-use"), "").unwrap();
    let running = world.prepare(Target::Latest).await.unwrap();
    assert_eq!((abandoned.exists(), world.leftovers()), (false, 1));
    // As a restore in another process would. One in this process shares the first one's sweep.
    crate::restore::scratch::remove_abandoned(abandoned.parent().unwrap());
    world.restore().await;
    assert_eq!(world.leftovers(), 1);
    world.install(running).await.unwrap();
    world.assert_current();
}

#[tokio::test]
async fn a_wal_beside_a_file_in_rollback_mode_is_not_laid_over_the_new_state() {
    for force in [false, true] {
        let mut world = World::new(50).await;
        world.app.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
        world.steps(1).await;
        // A backup in rollback mode was put back, and a WAL without page 1 was left beside it.
        let mut backup = world.history.states[0].clone();
        backup[18..20].fill(1);
        std::fs::write(world.copy(), backup).unwrap();
        std::fs::copy(world.path("source.db-wal"), world.path("copy.db-wal")).unwrap();
        world.commit("UPDATE t SET v = randomblob(990)").await;

        let prepared = world.prepare(Target::Latest).await.unwrap();
        if force {
            prepared.overwrite().await.unwrap();
        } else {
            assert!(world.install(prepared).await.unwrap());
        }
        assert!(bytes(&world.copy()) == world.latest(), "force: {force}");
    }
}

#[tokio::test]
async fn a_commit_after_the_copy_was_judged_is_kept_whatever_the_judgement() {
    for late_commit in [false, true] {
        let world = World::new(50).await;
        world.restore().await;
        execute(&world.copy(), "DELETE FROM t WHERE id > 40");
        let prepared = world.prepare(Target::Latest).await.unwrap();
        late_commit.then(|| execute(&world.copy(), "DELETE FROM t WHERE id > 30"));
        assert_eq!(prepared.install(Keep::IfChanged).await.unwrap().kept.is_some(), late_commit);
        world.assert_current();
        late_commit
            .then(|| assert_eq!(rows(&Connection::open(world.kept().unwrap()).unwrap()), 30));
    }
}

#[tokio::test]
async fn a_file_that_cannot_grow_keeps_its_old_state() {
    let (world, old) = (World::new(100).await, World::new(20).await);
    std::fs::write(world.copy(), old.latest()).unwrap();
    let (scratch, draft, pages) = draft_of(&world).await;
    let unwritable = std::fs::File::open(world.copy()).unwrap();
    journal::replace(&scratch, &draft, &pages, &world.copy(), &unwritable).unwrap_err();
    assert!(bytes(&world.copy()) == old.latest());

    // What a crash leaves after the file has grown.
    std::fs::write(world.copy(), [old.latest(), &world.latest()[old.latest().len()..]].concat())
        .unwrap();
    assert!(bytes(&world.copy()) == old.latest());
    world.restore().await;
    assert!(std::fs::read(world.copy()).unwrap() == world.latest());
}

#[tokio::test(start_paused = true)]
async fn overwriting_waits_for_a_writer_in_rollback_mode() {
    let world = World::new(50).await;
    let writer = Connection::open(world.copy()).unwrap();
    writer.execute_batch("CREATE TABLE t (x); BEGIN; INSERT INTO t VALUES (1)").unwrap();
    let overwrite = async || world.force(&world.copy()).await;
    assert!(overwrite().await.unwrap_err().has_code(Code::CopyBusy));
    writer.execute_batch("COMMIT").unwrap();
    assert_eq!(rows(&Connection::open(world.copy()).unwrap()), 1);
    overwrite().await.unwrap();
    assert!(bytes(&world.copy()) == world.latest());
}

#[tokio::test]
async fn a_follower_that_is_stopped_finishes_its_install() {
    let world = World::new(50).await;
    let stop = async {
        while !world.copy().exists() {
            tokio::task::yield_now().await;
        }
    };
    let (request, interval) = (Request::new(world.copy()), Duration::from_secs(1));
    follow(&world.history.replica, request, interval, None, false, &world.clock, stop)
        .await
        .unwrap();
    assert!(position_file(&world.copy()).exists());
    assert_eq!(world.leftovers(), 0);
}
