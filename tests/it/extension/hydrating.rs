//! The local copy.

use std::fs;
use std::os::unix::fs::FileExt;

use super::*;

const KEPT: &str = "poll_interval=20ms&cache_size=0&hydration_enabled=true&hydration_path=copy.db";

fn hydrated(scene: &Scene, parameters: &str) -> Python {
    let mut python = scene.python();
    python.open("a", parameters);
    python.wait_for("a", "pragma litestream_hydration_progress", "100.0");
    python
}

fn wait_for_copy(scene: &Scene, txid: u64) {
    let meta = scene.sandbox.path("copy.db.meta");
    wait_until("the copy's TXID", || fs::read_to_string(&meta).unwrap() == format!("{txid}\n"));
    let restored =
        scene.sandbox.restore(Tool::Ours, &scene.replica, &["-txid", &format!("{txid:016x}")]);
    assert!(fs::read(scene.sandbox.path("copy.db")).unwrap() == fs::read(restored).unwrap());
}

#[test]
fn the_copy_follows_serves_reads_and_is_reused() {
    for tool in [Tool::Ours, Tool::Litestream] {
        let mut scene = Scene::new(Kind::S3);
        scene.app.insert(1000);
        let mut replicator = scene.replicate(tool);
        replicator.ack();
        let (proxy, proxied) = scene.replica.proxied();
        let parameters = format!("{KEPT}&replica_url={}", encoded(&proxied.url()));
        let (mut python, before) = (hydrated(&scene, &parameters), scene.sum());
        python.open("long", &parameters);
        python.run("long", "begin");
        python.run("long", "select count(*) from notes");

        scene.app.update(5);
        let txid = replicator.ack();
        wait_for_copy(&scene, txid);
        python.wait_for("a", SUM, &scene.sum());
        assert_eq!(python.run("long", SUM), before);
        proxy.down();
        assert_eq!(python.run("a", "pragma integrity_check"), "ok");
        python.0.kill();
        proxy.up();

        scene.app.commit();
        let txid = replicator.ack();
        replicator.stop();
        proxy.take_traffic();
        let mut python = hydrated(&scene, &parameters.replace("20ms", "1h"));
        assert_eq!(python.run("a", SUM), scene.sum());
        wait_for_copy(&scene, txid);
        assert!(proxy.traffic().bytes() < scene.app.size() / 5, "{}", proxy.traffic().bytes());
    }
}

#[test]
fn a_damaged_or_foreign_copy_is_never_believed() {
    for tool in [Tool::Ours, Tool::Litestream] {
        let mut scene = Scene::new(Kind::Folder);
        let upload = |scene: &Scene| scene.replicate(tool).ack();
        let txid = upload(&scene);
        let mut python = hydrated(&scene, KEPT);
        let copy = fs::File::options().write(true).open(scene.sandbox.path("copy.db")).unwrap();
        copy.write_all_at(&[7; 9000], 100_000).unwrap();
        assert_eq!(python.run("a", SUM), scene.sum());
        python.0.kill();

        // It may as well be a database that somebody has put there.
        let altered = fs::read(scene.sandbox.path("copy.db")).unwrap();
        assert_eq!(hydrated(&scene, KEPT).run("a", SUM), scene.sum());
        wait_for_copy(&scene, txid);

        scene.start_afresh("other.db", "");
        scene.app.insert(200);
        let txid = upload(&scene);
        assert_eq!(hydrated(&scene, KEPT).run("a", SUM), scene.sum());
        wait_for_copy(&scene, txid);
        let kept = engine::restore::kept_copies(&scene.sandbox.path("copy.db"));
        assert!(Vec::from_iter(kept.iter().map(|it| fs::read(it).unwrap())) == [altered]);
    }
}

#[test]
fn a_path_in_use_gives_a_temporary_copy_and_a_database_is_not_overwritten() {
    let scene = Scene::new(Kind::Folder);
    scene.upload();
    let mut first = hydrated(&scene, KEPT);
    let file = |python: &mut Python| python.run("a", "pragma litestream_hydration_file");
    assert_eq!(Path::new(&file(&mut first)), scene.sandbox.path("copy.db"));
    for parameters in [KEPT, "hydration_enabled=1"] {
        let mut second = hydrated(&scene, parameters);
        let temporary = file(&mut second);
        assert_ne!(temporary, file(&mut first));
        assert_eq!(fs::metadata(&temporary).unwrap().len(), scene.app.size());
        second.eval("close('a')");
        assert!(!Path::new(&temporary).parent().unwrap().exists());
    }

    let precious = scene.sandbox.write_file("precious.db", "not a copy");
    assert!(first.try_open("b", &KEPT.replace("copy.db", "precious.db")).is_err());
    scene.sandbox.write_file("precious.db.meta", "{}");
    assert!(first.try_open("b", &KEPT.replace("copy.db", "precious.db")).is_err());
    first.0.wait_for_log("is not a hydrated copy");
    assert_eq!(fs::read_to_string(precious).unwrap(), "not a copy");
}
