//! What a sidecar trusts, and what it keeps of its caller.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use walkdir::WalkDir;

use super::fixture::Checkout;
use crate::support::*;

#[test]
fn a_sidecar_holds_no_pipe_of_its_caller_and_stores_no_secret() {
    let sb = Sandbox::new();
    let a = Checkout::at(&sb, &sb.backend(Kind::S3), "a/app.db");
    // `cat` ends only when nobody holds the pipe, as descriptor 1, 2 or 7.
    let pipeline = r#""$0" write --db a/app.db --replica "$1" -- sqlite3 a/app.db "create table t(x)" 2>&1 7>&1 | cat"#;
    let shell = sb.command("sh").args(["-c", pipeline]).arg(Tool::Ours.path()).arg(a.store.url());
    let output = shell.env("SWAMP_SIDECAR_IDLE_MS", "600000").env("UNRELATED_TOKEN", "x").ok();
    assert_eq!((output.stdout.as_str(), a.published_rows()), ("", 0));

    let pid = a.pid().to_string();
    let ps = |args: &[&str]| sb.command("ps").args(args).args(["-p", &pid]).ok().stdout;
    assert_eq!(ps(&["-o", "pgid="]).trim(), pid);
    assert!(!ps(&["-ww", "-o", "command="]).contains(SECRET_KEY));
    let with_environment = ps(&["eww", "-o", "command="]);
    assert!(with_environment.contains("AWS_REGION=") && !with_environment.contains("UNRELATED"));

    let files = [sb.private_root(), sb.path("a")].into_iter().flat_map(WalkDir::new).flatten();
    for file in files.filter(|file| file.file_type().is_file()) {
        let text = String::from_utf8_lossy(&fs::read(file.path()).unwrap_or_default()).into_owned();
        assert!(!text.contains(SECRET_KEY), "{}", file.path().display());
    }
    let modes = ["..", "", "litestream.yml", "ls.sock", "sidecar.log"]
        .map(|name| a.private(name).metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(modes, [0o700, 0o700, 0o600, 0o600, 0o600]);
}

#[test]
fn a_directory_or_socket_that_others_could_have_made_is_not_trusted() {
    let sb = Sandbox::new();
    let a = Checkout::new(&sb, &sb.backend(Kind::Folder));
    let pid = a.pid();
    for (dir, mode) in [(sb.private_root(), 0o750), (a.private(""), 0o705), (a.shared(""), 0o770)] {
        fs::set_permissions(&dir, Permissions::from_mode(mode)).unwrap();
        a.insert().run().assert_code(1).assert_says(&format!("mode {mode:o}"));
        fs::set_permissions(&dir, Permissions::from_mode(0o700)).unwrap();
    }
    let link = sb.private_root().with_extension("link");
    symlink(sb.private_root(), &link).unwrap();
    let refused = a.insert().env("SWAMP_SIDECAR_PRIVATE_ROOT", link).run();
    refused.assert_code(1).assert_says("symlink");
    assert_eq!((a.pid(), a.published_rows()), (pid, 0));

    signal(pid, Signal::SIGSTOP);
    fs::rename(a.private("ls.sock"), a.private("moved")).unwrap();
    symlink("moved", a.private("ls.sock")).unwrap();
    signal(pid, Signal::SIGCONT);
    assert!(Control::new(a.private("ls.sock")).answers());
    a.local("status").run().assert_code(1).assert_says("does not answer");
}
