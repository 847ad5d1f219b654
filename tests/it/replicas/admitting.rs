//! No replica undoes another's newer state, and changes to the list of replicas cost little.

use super::*;

#[test]
fn replicas_are_added_renamed_reordered_and_removed_at_the_cost_of_what_changed() {
    let story = Story::new();
    let (near, far) = (&story.near, &story.far);
    App::open(story.sandbox.path(DB)).grow_to(1_000_000);
    let stored = |replica: &Backend| replica.sizes().values().sum::<u64>();
    for replicas in [
        &[("one", near, "")][..],
        &[("one", far, ""), ("two", near, "")],
        &[("one", near, ""), ("two", far, "")],
        &[("two", far, "")],
        &[("one", near, "")],
        &[("x", near, ""), ("y", far, "")],
    ] {
        let before = [near, far].map(stored);
        story.configure_as(replicas);
        story.commit(DB);
        assert_no_replica_was_read(story.once(DB).assert_ok());
        // A small replica is read at a restart until the state folder knows of two uploads to it.
        story.commit(DB);
        story.once(DB).assert_ok();
        replicas.iter().for_each(|it| story.sandbox.assert_restores(DB, it.1));
        story.assert_newest_is(DB);
        for (replica, before) in [near, far].into_iter().zip(before).filter(|it| it.1 > 0) {
            assert!(stored(replica) - before < before / 3, "{} got too much", replica.url());
        }
    }
    let before = (near.listing(), far.listing());
    story.assert_admitted(DB);
    assert!((near.listing(), far.listing()) == before, "an idle restart uploaded something");
}

#[test]
fn a_database_restored_from_the_replica_that_is_behind_is_caught_up() {
    let story = Story::new();
    story.leave_far_behind(|_| story.commit(DB));
    story.restore(OTHER, "-replica far").assert_ok();
    story.once(OTHER).assert_ok().assert_says("has been caught up");
    assert!(story.rows(OTHER) == story.rows(DB));
    story.assert_both_have(OTHER);
}

#[test]
fn the_same_with_commits_of_its_own_is_refused_by_all_until_consent_is_given() {
    let story = Story::new();
    story.leave_far_behind(|_| {
        story.sql(DB, "UPDATE records SET rowid = rowid; PRAGMA user_version = 7")
    });
    story.restore(OTHER, "-replica far").assert_ok();
    story.commit(OTHER);
    story.assert_refused(OTHER, "replica near");
    story.command(OTHER, "replicate -once -allow-bury").ok().assert_says("before-bury");
    story.assert_both_have(OTHER);
    story.assert_newest_is(OTHER);
}

#[test]
fn a_new_replica_gets_nothing_of_a_database_that_another_refuses() {
    let story = Story::new();
    story.configure_as(&[("near", &story.near, "")]);
    story.commit(DB);
    story.once(DB).assert_ok();
    story.configure_as(&[("far", &story.far, ""), ("near", &story.near, "wait: false")]);
    story.commit(OTHER);
    story.assert_refused(OTHER, "replica near");
    story.command(OTHER, "replicate -exec").arg("touch started").run().assert_code(1);
    assert!(!story.sandbox.path("started").exists());
}

/// The newest state is then, byte for byte, an earlier state of the replica that is behind.
#[test]
fn a_replica_that_is_behind_does_not_undo_a_value_that_was_set_back() {
    let story = Story::new();
    story.leave_far_behind(|running| {
        story.sql(DB, "PRAGMA user_version = 1");
        running.ack();
        running.ack_of("far");
        story.sql(DB, "PRAGMA user_version = 0");
    });
    story.restore(OTHER, "").assert_ok();
    let output = story.assert_admitted(OTHER);
    assert!(!output.stdout.contains("caught up"), "{output}");
    let restored = story.sandbox.restore(Tool::Ours, &story.far, &[]);
    assert_eq!(App::open(restored).number("PRAGMA user_version"), 0);
}

#[test]
fn a_replica_that_is_behind_takes_what_the_newer_one_has_admitted() {
    let story = Story::new();
    story.leave_far_behind(|_| story.sql(DB, "DELETE FROM records WHERE rowid > 8"));
    story.restore(OTHER, "").assert_ok();
    assert_no_replica_was_read(&story.assert_admitted(OTHER));
}

#[test]
fn an_earlier_state_that_was_restored_on_purpose_needs_consent_whichever_replica_gave_it() {
    let story = Story::new();
    story.configure("");
    for _ in 0..3 {
        story.commit(DB);
        story.once(DB).assert_ok();
    }
    story.restore(DB, "-force -replica far -txid 0000000000000002").assert_ok();
    story.assert_refused(DB, "was restored to the earlier TXID");
    story.command(DB, "replicate -once -allow-bury").ok();
    story.assert_both_have(DB);
    story.commit(DB);
    story.assert_admitted(DB);
}

#[test]
fn a_rollback_reaches_every_replica_with_or_without_a_running_sidecar() {
    let story = Story::new();
    story.configure(LAZY);
    story.commit(DB);
    story.once(DB).assert_ok();
    let first = story.rows(DB);
    let roll_back = || {
        story.command(DB, &format!("rollback --db {DB} --replica far --to 0000000000000001")).ok()
    };
    for is_running in [false, true] {
        story.commit(DB);
        story.once(DB).assert_ok();
        let running = is_running.then(|| story.start(DB));
        running.iter().for_each(|it| it.ack_of("far"));
        roll_back();
        if let Some(mut running) = running {
            running.daemon.stop().assert_ok();
        }
        assert!(story.rows(DB) == first);
        story.assert_newest_is(DB);
        story.assert_admitted(DB);
    }
}

#[test]
fn a_former_writer_leaves_every_replica_to_the_new_one() {
    let story = Story::new();
    story.configure(LAZY);
    story.commit(DB);
    let mut former = story.start(DB);
    former.ack();
    former.ack_of("far");
    story.restore(OTHER, "").assert_ok();
    let next = story.start(OTHER);
    next.ack_of("far");
    story.commit(OTHER);
    next.ack();
    story.commit(DB);
    former.daemon.wait_for_log("replication has stopped");
    former.daemon.stop().assert_code(1);
    next.ack_of("far");
    story.assert_both_have(OTHER);
}

/// As when a virtual machine goes back to a snapshot: the files keep their inodes.
#[test]
fn a_disk_that_went_back_while_the_newer_replica_was_down_does_not_bury_it() {
    let (story, proxy) = Story::with_a_bucket();
    let shell = |script| story.sandbox.command("sh").args(["-ec", script]).ok();
    story.configure("");
    for _ in 0..2 {
        story.commit(DB);
        story.once(DB).assert_ok();
    }
    shell("cp -Rp a saved");
    story.configure_as(&[("near", &story.near, LAZY), ("far", &story.far, "")]);
    std::fs::rename(story.near.folder(), story.sandbox.path("near")).unwrap();
    story.commit(DB);
    story.once(DB).assert_ok();
    std::fs::remove_dir_all(story.near.folder()).unwrap();
    std::fs::rename(story.sandbox.path("near"), story.near.folder()).unwrap();
    let acknowledged = story.rows(DB);
    shell("cp -Rp saved/. a");

    let denial = proxy.rule(When::any(), Fault::Status(403));
    story.commit(DB);
    story.once(DB).assert_code(1);
    story.sandbox.assert_restores(DB, &story.near);
    denial.release();
    story.restore(OTHER, "").assert_code(1).assert_says("-replica NAME");
    story.assert_refused(DB, "replica far");
    assert!(sqlite::rows(story.sandbox.restore(Tool::Ours, &story.far, &[])) == acknowledged);
}
