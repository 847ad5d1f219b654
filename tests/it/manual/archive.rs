//! `scripts/package`, on the binary under test.

use std::fs;
use std::path::Path;

use super::{confine, repository, shell};
use crate::support::*;

const CHECK: &str =
    if cfg!(target_os = "macos") { "shasum --algorithm 256 --check" } else { "sha256sum --check" };

#[test]
fn the_unpacked_archive_is_whole_and_does_the_main_job() {
    let sandbox = Sandbox::new();
    let package = sandbox.command(repository().join("scripts/package")).arg("out");
    let package = package.env("SWAMP_SIDECAR_EXTENSION", peers::extension());
    // Debug builds are large.
    let package = package.env("GZIP", "-1").deadline(10 * PATIENCE);
    let archive = package.env("SWAMP_SIDECAR_BIN", peers::product()).ok().stdout;
    let name = Path::new(archive.trim_end()).file_name().unwrap().to_str().unwrap();
    assert!(name.starts_with(concat!("swamp-sidecar-", env!("CARGO_PKG_VERSION"), "-")), "{name}");
    shell(&sandbox, &format!("(cd out; {CHECK} {name}.sha256); tar -xzf out/{name}")).ok();

    let prefix = sandbox.path(name.strip_suffix(".tar.gz").unwrap());
    let checked = shell(&sandbox, &format!("{CHECK} SHA256SUMS")).current_dir(&prefix).ok();
    let sample = "share/doc/swamp-sidecar/packaging/litestream.yml";
    let unit = "lib/systemd/system/swamp-sidecar@.service";
    let extension = format!("lib/litestream-vfs.{}", std::env::consts::DLL_EXTENSION);
    assert!(fs::read(prefix.join(&extension)).unwrap() == fs::read(peers::extension()).unwrap());
    for file in [
        "bin/swamp-sidecar",
        &extension,
        "share/man/man1/swamp-sidecar-write.1",
        "share/bash-completion/completions/swamp-sidecar",
        "share/zsh/site-functions/_swamp-sidecar",
        "share/fish/vendor_completions.d/swamp-sidecar.fish",
        sample,
        unit,
    ] {
        checked.assert_says(&format!("{file}: OK"));
    }

    let binary = prefix.join("bin/swamp-sidecar");
    let turn = |verb, db, sql| {
        let arguments = [verb, "--db", db, "--replica", "datastore", "--", "sqlite3", db, sql];
        sandbox.command(&binary).args(arguments).ok().stdout
    };
    turn("write", "a/app.db", "create table t(x); insert into t values (1)");
    turn("write", "b/app.db", "insert into t values (2)");
    assert_eq!(turn("read", "a/app.db", "select * from t"), "1\n2\n");

    // The unit's own command line, on the sample config.
    let packed = |file| confine(&fs::read_to_string(prefix.join(file)).unwrap(), &sandbox);
    sandbox.write_file("etc/litestream.yml", packed(sample));
    let control = Control::new(sandbox.path("run/swamp-sidecar/control.sock"));
    let mut app = App::open(sandbox.path("var/lib/app/app.db"));
    let unit = packed(unit);
    let start = |line| str::strip_prefix(line, "ExecStart=/usr/local/bin/swamp-sidecar ");
    let arguments = unit.lines().find_map(start).expect("ExecStart").split(' ');
    let mut service = sandbox.command(&binary).args(arguments).spawn();
    wait_until("the control socket", || control.answers());
    app.commit();
    service.stop().assert_ok();
    let restore = ["restore", "-config", "etc/litestream.yml", "-o", "restored.db"];
    sandbox.command(&binary).args(restore).arg(&app.path).ok();
    assert_same_rows(&app.path, sandbox.path("restored.db"));
}
