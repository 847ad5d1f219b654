//! Large content: how it is cut, streamed, shared and checked.

use std::fs::File;
use std::io::Read;
use std::io::{BufRead, BufReader, Write};
use std::time::{Duration, SystemTime};

use base::Code;
use commit_log::PutOptions;
use serde_json::json;
use sha2::{Digest, Sha256};
use store::Put;

use super::checkouts::Team;
use super::fixture::*;
use crate::support::*;
use crate::swamp_checker::check_backend;

const CHUNK: usize = 16 << 20;

fn key_of(content: &[u8]) -> String {
    let digest = hex::encode(Sha256::digest(content));
    format!("_blobs/_default/sha256/{}/{digest}", &digest[..2])
}

#[tokio::test]
async fn content_is_cut_where_swamp_cuts_it_and_no_unchecked_chunk_is_handed_over() {
    let log = Fixture::at(13);
    let (first, second) = (vec![1; CHUNK], vec![2; 5]);
    log.put("n", first.clone()).await;
    let blob =
        || log.query("SELECT body -> '$.ops[0].blob' FROM commits ORDER BY cursor").pop().unwrap();
    let part =
        |bytes: &[u8]| json!({ "sha256": hex::encode(Sha256::digest(bytes)), "size": bytes.len() });
    assert_eq!(blob(), part(&first).to_string());

    log.append("n", second.clone()).await;
    let mut whole = part(&[&first[..], &second].concat());
    whole["parts"] = json!([part(&first), part(&second)]);
    assert_eq!(blob(), whole.to_string());

    let handed_over = async |log: &Fixture| {
        let (sender, sizes) = std::sync::mpsc::channel();
        let count = move |bytes: &[u8]| sender.send(bytes.len()).map_err(base::Error::failed);
        assert_eq!(code(log.data.get_into("n", None, count).await), "data_blob_damaged");
        sizes.try_iter().sum::<usize>()
    };
    let misdescribed = log.copy();
    let (right, wrong) = (whole["sha256"].as_str().unwrap(), "0".repeat(64));
    misdescribed.sql(&format!("UPDATE commits SET body = replace(body, '{right}', '{wrong}')"));
    assert_eq!(handed_over(&misdescribed).await, CHUNK);
    misdescribed.assert_swamp_objects();
    let longer = [&first[..], &[1]].concat();
    let _ = log.store.put(&key_of(&first), longer.into(), Put::OVERWRITE).await.unwrap();
    assert_eq!(handed_over(&log).await, 0);
    log.assert_swamp_objects();
}

#[tokio::test]
async fn parts_of_any_size_are_read() {
    let log = Fixture::at(13);
    // Version 0.1.0 cut every 8 MiB.
    let parts = [vec![1; 8 << 20], vec![2; 3], vec![3; CHUNK + 1]];
    let describe =
        |bytes: &[u8]| json!({ "sha256": hex::encode(Sha256::digest(bytes)), "size": bytes.len() });
    let mut ops = save_ops("n", 1, "");
    ops[0].as_object_mut().unwrap().shift_remove("inline");
    ops[0]["blob"] = describe(&parts.concat());
    ops[0]["blob"]["parts"] = parts.iter().map(|part| describe(part)).collect();
    plant(&log.db, ops);
    for part in &parts {
        let _ = log.store.put(&key_of(part), part.clone().into(), Put::CREATE).await.unwrap();
    }
    assert!(log.get("n", 1).await == parts.concat());

    log.store.delete(&[key_of(&parts[1])]).await.unwrap();
    let append = PutOptions { append: true, ..PutOptions::default() };
    let error = log.data.put(&author(1), "n", "x".into(), &append).await.unwrap_err();
    assert!(error.has_code(Code::DataBlobDamaged));
    log.assert_swamp_objects();
}

#[test]
fn a_chunk_that_is_there_is_renewed_and_not_sent_again_unless_it_is_damaged() {
    let content = "0123456789".repeat(10_000);
    let key = key_of(content.as_bytes());
    for kind in [Kind::S3, Kind::Gcs] {
        let mut team = Team::on(kind);
        let (proxy, proxied) = team.datastore.proxied();
        team.datastore = proxied;
        // The bytes sent for the chunk, and how many writes of it succeeded.
        let put = |name| {
            proxy.take_traffic();
            team.put("a", name, &content);
            let mut writes = proxy.take_traffic().requests;
            writes.retain(|it| it.is_write() && it.target.contains(&key) && it.status == Some(200));
            (writes.iter().any(|it| it.body_bytes >= content.len() as u64), writes.len())
        };
        assert_eq!([put("first"), put("second")], [(true, 1), (false, 1)], "{kind:?}");
        team.datastore.put(&key, content.replace('7', "8"));
        assert_eq!(put("third"), (true, 1));
        assert_eq!(team.data("a", "get first"), content);
    }

    let team = Team::on(Kind::Folder);
    team.put("a", "first", &content);
    let file = File::open(team.datastore.folder().join(&key)).unwrap();
    let first_written = file.metadata().unwrap().modified().unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    team.put("a", "second", &content);
    assert!(
        file.metadata().unwrap().modified().unwrap() >= first_written,
        "the same file, renewed"
    );
}

#[test]
fn a_get_shows_its_progress_on_a_terminal() {
    let team = Team::on(Kind::Folder);
    team.put("a", "n", &"x".repeat(CHUNK + (1 << 20)));
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut get = team.command("a", "data get n").env("TERM", "xterm").into_std();
    let mut get = get.stdout(std::process::Stdio::piped()).stderr(terminal.slave).spawn().unwrap();
    let mut content = get.stdout.take().unwrap();
    content.read_exact(&mut [0]).unwrap();
    // Work that ends sooner than this shows none.
    std::thread::sleep(Duration::from_millis(300));
    content.read_exact(&mut vec![0; CHUNK]).unwrap();
    let (mut screen, mut shown) = (std::fs::File::from(terminal.master), Vec::new());
    while !String::from_utf8_lossy(&shown).contains("16.00 MiB of 17.00 MiB") {
        let mut piece = [0; 256];
        let length = screen.read(&mut piece).expect("a line of progress");
        shown.extend(&piece[..length]);
    }
    assert!(String::from_utf8_lossy(&shown).contains("Downloading ["));
    content.read_to_end(&mut Vec::new()).unwrap();
    assert!(get.wait().unwrap().success());
}

#[test]
fn verify_and_audit_find_a_bad_chunk() {
    let team = Team::on(Kind::Folder);
    let [folded, stored] = ["a", "b"].map(|letter| letter.repeat(9000));
    team.put("a", "n", &folded);
    team.data("a", "compact --keep 0");
    team.put("a", "n", &stored);
    let verify = |flags: &[&str]| {
        team.sandbox.sidecar(["verify", "--replica", &team.datastore.url()]).args(flags).run()
    };
    let audit = || team.command("b", "data audit --json").run();
    verify(&[]).assert_ok().assert_says("chunks:     2 right");
    assert_eq!(audit().assert_ok().json()["chunks"], 2);
    assert!(team.data("b", "audit").contains("2 chunks, not the content; `verify"));

    for content in [folded, stored] {
        let key = key_of(content.as_bytes());
        team.datastore.put(&key, "x".repeat(9000));
        verify(&["--quick"]).assert_ok();
        verify(&[]).assert_code(1).assert_says(&format!("{key} does not match its digest"));
        team.datastore.put(&key, &content[1..]);
        for found in [verify(&["--quick"]), audit()] {
            found.assert_code(1).assert_says(&format!("{key} has 8999 bytes, not 9000"));
        }
        team.datastore.delete(&key);
        audit().assert_code(1).assert_says(&format!("{key} is missing"));
        let report = verify(&["--quick", "--json"]).assert_code(1).json();
        assert_eq!(
            (&report[0]["verdict"], &report[0]["error"]["code"]),
            (&json!("broken"), &json!("data_blob_damaged"))
        );
        team.put("a", "mends", &content);
        verify(&[]).assert_ok();
    }
}

/// A debug build is some 45 MB of code, so the measure is what large content adds to small.
#[cfg(target_os = "linux")]
#[test]
fn put_append_and_get_hold_only_a_few_chunks_in_memory() {
    let team = Team::on(Kind::Folder);
    let mut content = vec![0; 120 << 20];
    content
        .chunks_mut(4096)
        .enumerate()
        .for_each(|(at, page)| page[..8].copy_from_slice(&at.to_le_bytes()));
    team.sandbox.write_file("in", &content);
    team.sandbox.write_file("more", "the end");
    team.sandbox.command("mkfifo").arg("pipe").ok();
    let [small, large @ ..] = [
        r#"exec "$0" data put small < more"#,
        r#"exec "$0" data put file < in"#,
        r#"cat in > pipe & exec "$0" data put piped < pipe"#,
        r#"exec "$0" data put piped --append < more"#,
        r#"exec "$0" data get piped > out"#,
    ]
    .map(|script| {
        let shell = team.sandbox.command("sh").args(["-c", script]).arg(Tool::Ours.path());
        let shell = shell.env("SWAMP_SIDECAR_DB", team.db("a"));
        let mut command = shell.env("SWAMP_SIDECAR_REPLICA", team.datastore.url()).spawn();
        let peak = testkit::Usage::until_exit(command.pid()).peak_bytes;
        command.wait().assert_ok();
        peak
    });
    assert!(
        large.iter().all(|&peak| (small..small + 70_000_000).contains(&peak)),
        "{small} {large:?}"
    );
    content.extend(b"the end");
    assert!(std::fs::read(team.sandbox.path("out")).unwrap() == content);
}

#[test]
fn a_kept_lineage_is_not_chosen_while_a_chunk_of_its_is_swept() {
    let team = Team::on(Kind::Folder);
    let content = "x".repeat(9000);
    team.put("a", "n", &content);
    team.datastore.put("_control/lineage/000000000001/kept.json", "{}");
    team.data("b", "delete n");
    team.data("b", "compact --keep 0");
    assert_eq!(check_backend(&team.sandbox, &team.datastore).unwrap().chunks_swept, 1);
    let key = key_of(content.as_bytes());
    team.shutdown("b");
    team.datastore.delete(&key);
    team.datastore.at("_history/chunks").clear();

    let choose =
        || team.sandbox.sidecar(["lineage", "choose", "1", "--replica", &team.datastore.url()]);
    choose().run().assert_code(1).assert_says("data_blob_damaged").assert_says(&key);
    assert_eq!(team.put("c", "n", &content), 2);
    choose().ok();
    assert_eq!(team.data("c", "get n"), content);
    assert_eq!(team.put("c", "n", "three"), 3);
}

#[test]
fn a_kept_lineages_chunks_outlast_the_sweep_and_the_history_until_it_is_dropped() {
    ["choose", "drop"].into_iter().for_each(keep_a_lineage_and);
}

fn keep_a_lineage_and(verb: &str) {
    let team = Team::on(Kind::Folder);
    let [content, later] = ["x", "y"].map(|letter| letter.repeat(9000));
    let lineage = |words: &str| {
        let url = team.datastore.url();
        team.sandbox.sidecar(["lineage"]).args(words.split(' ')).args(["--replica", &url]).ok();
    };
    let has_copy = |content: &str| {
        let name = key_of(content.as_bytes()).replace("_blobs", "_history/chunks");
        team.datastore.keys().iter().any(|key| key.starts_with(&name))
    };
    team.put("a", "n", &content);
    team.shutdown("a");
    team.datastore.put("_control/lineage/000000000001/kept.json", "{}");
    team.data("b", "delete n");
    team.put("b", "later", &later);
    team.data("b", "delete later");
    team.data("b", "compact --keep 0");
    team.shutdown("b");
    assert!(has_copy(&content) && has_copy(&later));
    [&content, &later].iter().for_each(|it| team.datastore.delete(&key_of(it.as_bytes())));

    lineage("retention --all 0 --hourly 0");
    assert!(has_copy(&content) && !has_copy(&later));
    lineage(&format!("{verb} 1"));
    if verb == "choose" {
        return assert_eq!(team.data("c", "get n"), content);
    }
    lineage("retention --all 0 --hourly 0");
    assert!(!has_copy(&content));
}

#[test]
fn slow_chunks_show_their_progress_on_a_terminal() {
    let mut team = Team::on(Kind::S3);
    let (proxy, proxied) = team.datastore.proxied();
    team.datastore = proxied;
    let _slow = proxy.rule(When::any().path("_blobs/"), Fault::Delay(Duration::from_millis(400)));
    let input = team.sandbox.write_file("in", "x".repeat(9000));
    for (words, label) in [("data put n", "Uploading"), ("data get n", "Downloading")] {
        let terminal = nix::pty::openpty(None, None).unwrap();
        // Our end of the terminal stays open, so that nothing written to it is discarded.
        let mut own_end = File::from(terminal.slave);
        let mut command = team.command("a", words).env("TERM", "xterm").into_std();
        command.stdin(File::open(&input).unwrap()).stderr(own_end.try_clone().unwrap());
        assert!(command.output().unwrap().status.success());
        own_end.write_all(b"\0").unwrap();

        let mut shown = Vec::new();
        BufReader::new(File::from(terminal.master)).read_until(0, &mut shown).unwrap();
        let shown = String::from_utf8_lossy(&shown);
        assert!(shown.contains(label) && shown.contains("of 8.79 KiB"), "{shown:?}");
    }
}
