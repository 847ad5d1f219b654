//! The instruments are checked too: a comparison that cannot fail, or a fault that does nothing,
//! would make every other test pass.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;

#[test]
fn every_backend_stores_lists_and_deletes() {
    let sandbox = Sandbox::new();
    for kind in [Kind::Folder, Kind::S3, Kind::Ministack, Kind::Gcs] {
        let backend = sandbox.backend(kind);
        backend.with_prefix("data2").put("neighbour", "x");
        backend.put("a/b c&d", "one");
        backend.put("empty", "");
        assert_eq!(
            backend.sizes(),
            [("a/b c&d".into(), 3), ("empty".into(), 0)].into(),
            "{kind:?}"
        );
        let before = backend.listing();
        backend.at("a").put("b c&d", "two");
        assert_ne!(backend.listing(), before);
        backend.clear();
        assert_eq!(
            (backend.get("empty"), backend.with_prefix("").keys()),
            (None, vec!["data2/neighbour".into()])
        );
    }
}

#[test]
fn read_only_credentials_on_minio_restore_but_do_not_replicate() {
    let sandbox = Sandbox::new();
    let replica = sandbox.backend(Kind::Minio);
    let mut app = App::open(sandbox.path("app.db"));
    let once = |replica: &Backend| {
        sandbox.litestream(["replicate", "-once", "app.db", &replica.url()]).on(replica).run();
    };
    once(&replica);
    assert_same_rows(&app.path, sandbox.restore(Tool::Litestream, &replica.read_only(), &[]));
    let before = replica.listing();
    app.step();
    let reader = sandbox.replicate(Tool::Litestream, &app.path, &replica.read_only(), "");
    assert!(reader.try_ack(30).is_err());
    assert_eq!(replica.listing(), before);
}

#[test]
fn the_proxy_carries_litestream_and_the_comparisons_notice_a_lost_commit() {
    for kind in [Kind::S3, Kind::Gcs] {
        let sandbox = Sandbox::new();
        let (proxy, replica) = sandbox.backend(kind).proxied();
        let mut app = App::open(sandbox.path("app.db"));
        app.grow_to(1 << 20);
        let mut litestream = sandbox.replicate(Tool::Litestream, &app.path, &replica, "");
        litestream.ack();
        litestream.kill();
        let restored = sandbox.restore(Tool::Litestream, &replica, &[]);
        assert_same_bytes(&app.path, &restored);
        assert_same_rows(&app.path, &restored);
        let traffic = proxy.traffic();
        assert!(traffic.bytes_up > 400_000 && traffic.bytes_down > 400_000, "{traffic:?}");
        assert!(
            [Request::is_list, Request::is_upload, Request::is_download]
                .iter()
                .all(|is| traffic.count(is) > 0)
        );

        app.update(1);
        assert!(catch_unwind(AssertUnwindSafe(|| assert_same_rows(&app.path, &restored))).is_err());
        assert!(
            catch_unwind(AssertUnwindSafe(|| assert_same_bytes(&app.path, &restored))).is_err()
        );
    }
}

#[test]
fn faults_fall_on_the_right_side_of_the_effect() {
    let sandbox = Sandbox::new();
    let (proxy, bucket) = sandbox.backend(Kind::Gcs).proxied();
    let upload = |key: &str| {
        let target =
            format!("/upload/storage/v1/b/{}/o?uploadType=media&name=data/{key}", bucket.bucket);
        http::request(proxy.address(), "POST", &target, &[], b"content")
            .map(|reply| reply.status)
            .ok()
    };
    for (fault, reply, stored) in [
        (Fault::Refuse, None, false),
        (Fault::Status(503), Some(503), false),
        (Fault::CutRequest, None, false),
        (Fault::CutReply, None, true),
        (Fault::DropReply, None, true),
    ] {
        let _rule = proxy.rule(When::upload().path("key").once(), fault);
        assert_eq!((upload("key"), bucket.get("key").is_some()), (reply, stored), "{fault:?}");
        assert_eq!(upload("key"), Some(200));
        bucket.clear();
    }
    for (fault, stored) in [(Fault::HoldBefore, false), (Fault::HoldAfter, true)] {
        std::thread::scope(|scope| {
            let rule = proxy.rule(When::upload(), fault);
            let held = scope.spawn(|| upload("key"));
            rule.wait_hit();
            assert_eq!(
                (held.is_finished(), bucket.get("key").is_some()),
                (false, stored),
                "{fault:?}"
            );
            rule.release();
            assert_eq!(held.join().unwrap(), Some(200));
        });
        bucket.clear();
    }
    proxy.down();
    assert_eq!(upload("key"), None);
    proxy.up();
    assert_eq!(upload("key"), Some(200));
}

#[test]
fn a_sandbox_takes_its_processes_and_its_folder_with_it() {
    let sandbox = Sandbox::new();
    let orphan = sandbox
        .command("sh")
        .args(["-c", "sleep 600 & echo $!"])
        .ok()
        .stdout
        .trim()
        .parse()
        .unwrap();
    let dir = sandbox.dir().to_owned();
    assert!(is_running(orphan));
    drop(sandbox);
    wait_until("the orphan to end", || !is_running(orphan));
    assert!(!dir.exists());
}
