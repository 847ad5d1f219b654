//! `-allow-bury` covers one replacement.

use super::*;

fn replace_database(story: &Story, with_state_folder: bool) {
    story.shell(if with_state_folder { "rm -r a" } else { "rm a/app.db*" });
    story.commit(DB);
}

#[test]
fn a_setting_that_is_left_behind_does_not_cover_the_next_accident() {
    for with_state_folder in [false, true] {
        let story = Story::new(Size::Tiny);
        let start =
            || story.sandbox.spawn_replicate(Tool::Ours, DB, &story.replica, "allow-bury: true");
        replace_database(&story, with_state_folder);
        let mut replicator = start();
        wait_for("an acknowledgement", || replicator.try_ack(30).ok());
        replicator.stop().assert_ok();
        let latest = story.latest();
        assert!(latest == sqlite::rows(story.path(DB)));

        replace_database(&story, with_state_folder);
        start().wait_for_log("-allow-bury has been used up");
        assert!(story.latest() == latest);

        story.once(DB, &[]).assert_code(1);
        story.once(DB, &["-allow-bury"]).assert_ok();
        assert!(story.latest() == sqlite::rows(story.path(DB)));
    }
}

#[test]
fn it_does_not_cover_a_replacement_later_in_the_same_run() {
    let story = Story::new(Size::Tiny);
    let (latest, replicator) = (
        story.latest(),
        story.sandbox.replicate(Tool::Ours, DB, &story.replica, "allow-bury: true"),
    );
    replicator.ack();
    replace_database(&story, false);
    assert!(replicator.try_ack(30).is_err());
    assert!(story.latest() == latest);
}

#[test]
fn what_was_buried_still_restores_by_its_txid_with_either_program() {
    let story = Story::new(Size::Large);
    let (buried, txid) = (story.latest(), story.start(DB).ack());
    replace_database(&story, true);
    story.once(DB, &["-allow-bury"]).assert_ok();
    for tool in [Tool::Ours, Tool::Litestream] {
        sqlite::assert_rows(
            &buried,
            story.sandbox.restore(tool, &story.replica, &["-txid", &format!("{txid:016x}")]),
        );
        assert_same_rows(story.path(DB), story.sandbox.restore(tool, &story.replica, &[]));
    }
}

#[test]
fn the_machine_whose_commits_were_buried_keeps_a_copy_when_it_catches_up() {
    let story = Story::new(Size::Tiny);
    let buried = story.latest();
    story.commit(OTHER);
    story.once(OTHER, &["-allow-bury"]).assert_ok();
    story.assert_caught_up(DB);
    assert!(story.kept_copies(DB) == [buried]);
}
