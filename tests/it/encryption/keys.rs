//! Where keys come from, and where they must not go.

use super::*;

#[test]
fn a_key_that_is_missing_or_misplaced_stops_the_writer_and_is_not_repeated() {
    let sandbox = sandbox();
    let (_app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(Kind::Folder));
    let once = |flags: &[&str]| {
        sandbox.sidecar(["replicate", "-once"]).args(flags).args(["app.db", &replica.url()])
    };
    let configured = |age: &str| {
        let url = replica.url();
        let config = format!("dbs:\n- path: app.db\n  replica:\n    url: {url}\n    age: {age}");
        let config = sandbox.write_file(sandbox.fresh_path(".yml"), config);
        sandbox.sidecar(["replicate", "-once", "-config"]).arg(config)
    };
    let secret = ONE.secret;
    for (command, said) in [
        (once(&["-age-identity", secret]), "every user of this machine can see"),
        (once(&["-age-identity", ""]), "it is empty"),
        (once(&["-age-identity", "absent.key"]), "absent.key"),
        (once(&["-age-recipient", "one.key"]), "line 3 is a secret key"),
        (once(&["-age-recipient", secret]), "is a secret key"),
        (once(&["-age-recipient", ONE.public]), "could not read what it wrote"),
        (once(&[]).env(IDENTITY_VAR, ""), "it is empty"),
        (once(&[]).env(IDENTITY_VAR, &secret[16..]), "cannot read the key file"),
        (sandbox.sidecar(["restore", "-config", secret, "app.db"]), "REDACTED"),
        (configured("{identities: [$UNSET]}"), "it has no key"),
        (configured("{identites: [x]}"), "it has no key"),
        (configured("{identities: [keys/one.key]}"), "identity-files"),
        (configured(&format!("{{recipients: [{secret}]}}")), "is a secret key"),
        (
            configured(&format!("{{identity-files: [{secret}]}}")),
            "where the path of a file belongs",
        ),
        (configured("\n    identity-files: [one.key]"), "it belongs under `age:`"),
        (configured("{identity-files: [one.key]}\n  age: {}"), "it belongs in the replica"),
        (configured(secret), "expected a map"),
    ] {
        let refused = command.run();
        refused.assert_code(1).assert_says(said);
        assert!(!(refused.stdout.clone() + &refused.stderr).contains(&secret[20..40]), "{refused}");
    }
    assert_eq!(replica.keys(), [""; 0]);
}

#[test]
fn a_registered_database_gets_the_top_level_keys_and_a_replica_its_own() {
    let sandbox = sandbox();
    let _apps = ["app.db", "new.db"].map(|name| App::open(sandbox.path(name)));
    let [own, registered] = [(); 2].map(|()| sandbox.backend(Kind::Folder));
    let settings = "      age: {identity-files: two.key}\nage: {identity-files: [one.key]}";
    let mut replicator = sandbox.replicate(Tool::Ours, "app.db", &own, settings);
    let register = sandbox.sidecar(["register", "-socket"]).arg(&replicator.control.path);
    register.args(["-replica", &registered.url(), "new.db"]).ok();
    replicator.stop().assert_ok();
    assert_all_for(&own, TWO);
    assert_all_for(&registered, ONE);
}

#[test]
fn a_key_from_a_pipe_reaches_the_sidecar_and_inner_commands_and_no_file() {
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(Kind::Folder);
    let inner = r#"cd / && head -c 100000 /dev/zero | "$0" data put zeros"#;
    let write = sandbox.on_copy("write --age-identity /dev/stdin", "a.db", &datastore);
    write.args(["--", "sh", "-c", inner]).arg(peers::product()).stdin(ONE.file()).ok();

    let pid = sandbox.sidecar_pid("a.db").unwrap().to_string();
    let arguments = sandbox.command("ps").args(["-ww", "-o", "command=", "-p", &pid]).ok().stdout;
    assert!(arguments.contains("--lineage") && !arguments.contains(&ONE.secret[20..40]));
    sandbox.sidecar(["shutdown", "--db", "a.db"]).ok();
    assert_all_for(&datastore, ONE);
    for root in [sandbox.dir().into(), sandbox.private_root(), datastore.folder()] {
        let files = walkdir::WalkDir::new(root).into_iter().flatten();
        for file in files.filter(|file| file.file_type().is_file()) {
            let text = String::from_utf8_lossy(&std::fs::read(file.path()).unwrap()).into_owned();
            assert!(!text.contains(&ONE.secret[20..40]), "{}", file.path().display());
        }
    }
}

#[test]
fn each_of_several_replicas_has_its_own_keys_and_a_locked_one_is_not_passed_over() {
    let sandbox = sandbox();
    let mut app = App::open(sandbox.path("app.db"));
    let [plain, one, two] = [(); 3].map(|()| sandbox.backend(Kind::Folder));
    let configure = |replicas: &[(&str, &Backend, &str)]| {
        let line = |(name, place, key): &(&str, &Backend, &str)| {
            let age = if key.is_empty() {
                String::new()
            } else {
                format!("age: {{identity-files: {key}}}")
            };
            format!("  - {{name: {name}, url: '{}', {age}}}\n", place.url())
        };
        let replicas: String = replicas.iter().map(line).collect();
        sandbox.write_file("c.yml", format!("dbs:\n- path: app.db\n  replicas:\n{replicas}"));
    };
    let all = [("plain", &plain, ""), ("one", &one, "one.key"), ("two", &two, "two.key")];
    for replicas in [&all[..], &all[1..]] {
        app.step();
        configure(replicas);
        sandbox.sidecar(["replicate", "-once", "-config", "c.yml"]).ok();
    }
    assert_all_for(&one, ONE);
    assert_all_for(&two, TWO);
    sandbox.restore(Tool::Litestream, &plain, &[]);

    let restore = || sandbox.sidecar(["restore", "-config", "c.yml", "-o", "out.db", "app.db"]);
    configure(&[all[0], ("one", &one, "two.key")]);
    assert_refused(restore(), WRONG);
    configure(&[all[0], ("one", &one, "")]);
    assert_refused(restore(), MISSING);
    configure(&all);
    restore().ok();
    assert_same_rows(&app.path, sandbox.path("out.db"));
    sandbox.sidecar(["encrypt", "--check", "--config", "c.yml"]).ok().assert_says("Replicas: 2");
}
