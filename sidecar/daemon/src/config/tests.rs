use base::Code;
use proptest::prelude::*;

use super::*;

const FULL: &str = "\
addr: :9090
socket: {enabled: yes, path: /run/é.sock, permissions: 0660}
levels:
  - interval: 10s
  - interval: 1h30m
l0-retention: 0
retention: {enabled: off}
region: eu-west-1
access-key-id: 007
secret-access-key: no
x-fast: &fast
  monitor-interval: .5s
  busy-timeout: 5s
dbs:
  - path: sqlite:///data/x/../données.db
    <<: *fast
    busy-timeout: 2s
    snapshot: {interval: 1h}
    replicas:
      - url: s3://bucket/app?region=us-east-2&endpoint=http://127.0.0.1:1
        part-size: 6 MiB
        sync-interval: 9s
        sync-interval: 10s
  - dir: /tenants
    pattern: '*.db'
    recursive: true
    meta-dir: /state
    allow-bury: true
    replica: {type: gs, bucket: b, path: /all/}
";

fn parse(text: impl AsRef<[u8]>) -> Result<Config> {
    Config::parse(text.as_ref(), Variables::Keep)
}

#[test]
fn the_keys_of_litestream_0_3_on_an_only_replica_count_where_they_keep_more() {
    let hours = |keys: &str| {
        let yaml = format!("dbs: [{{path: /a.db, replicas: [{{url: 'gcs://b/p', {keys}}}]}}]");
        let only = parse(&yaml).unwrap().databases()[0].replications().remove(0);
        assert_eq!(only.location.to_string(), "gs://b/p");
        let policy = only.settings.maintenance.unwrap();
        [policy.snapshot_interval, policy.snapshot_retention].map(|it| it.as_secs() / 3600)
    };
    assert_eq!(hours("snapshot-interval: 6h, retention: 72h"), [6, 72]);
    assert_eq!(hours("snapshot-interval: 48h, retention: 1h"), [24, 24]);
    assert_eq!(hours("retention: 72h, snapshot: {retention: 30h}"), [24, 30]);
    assert_eq!(hours("retention: 7d"), [24, 24]);
}

#[test]
fn every_part_of_a_config_arrives() {
    let config = parse(FULL).unwrap();
    assert_eq!(config.warnings, [""; 0]);
    assert_eq!(config.socket, Some(Socket { path: "/run/é.sock".into(), mode: 0o660 }));
    let database = config.database("/data/données.db".as_ref()).unwrap();
    let Replication { settings, location, .. } = database.replication(None).unwrap();
    let times = [settings.monitor_interval, settings.busy_timeout, settings.sync_interval];
    assert_eq!(times.map(format_duration), ["500ms", "2s", "10s"]);
    let policy = settings.maintenance.unwrap();
    assert_eq!(policy.levels, [10, 5400].map(Duration::from_secs));
    assert_eq!((policy.l0_retention, policy.delete), (Duration::ZERO, false));
    assert_eq!(policy.snapshot_interval, Duration::from_hours(1));
    let url = "s3://bucket/app?endpoint=http://127.0.0.1:1&partSize=6291456&region=eu-west-1";
    assert_eq!(location.url(), url);
    assert_eq!(location.secrets().remove(0).1.unwrap().expose(), "no");
    assert!(format!("{location:?}").contains(r#"access_key_id: Some("007")"#));

    let tenant = config.database("/tenants/eu/a.db".as_ref()).unwrap();
    assert_eq!(tenant.replicas[0].location.to_string(), "gs://b/all/eu/a.db");
    assert_eq!(tenant.settings.state_dir.path(), Path::new("/state/eu/a.db-litestream"));
    assert!(tenant.settings.allow_bury && !settings.allow_bury);
    for stranger in [
        "/tenants/a.txt",
        "/tenants",
        "/tenants-2/a.db",
        "/tenants/.swamp-sidecar-restore-x/b.db",
        "/tenants/../a.db",
    ] {
        assert!(config.database(stranger.as_ref()).is_err(), "{stranger}");
    }
}

#[test]
fn the_way_a_file_was_saved_makes_no_difference() {
    let utf16 = format!("\u{feff}{FULL}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        FULL.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{FULL}").into_bytes(),
        format!("---\n{}\n...\n", FULL.replace('\n', "  \n\n")).into_bytes(),
        FULL.trim_end().into(),
        utf16,
    ] {
        assert_eq!(format!("{:?}", parse(bytes)), format!("{:?}", parse(FULL)));
    }
}

#[test]
fn likely_mistakes_are_warned_of_with_their_lines() {
    let config = parse(
        "\
snapshot:
  interval: 48h
loging: {level: debug}
dbs:
  - path: /a.db
    monitor-interval: 5
    replica:
      path: /r
      sync_interval: 1s
      retention: 72h
      region: eu
      <<: {path: /s}
",
    );
    assert_eq!(
        config.unwrap().warnings,
        [
            "line 1: snapshot: snapshot.retention (24h0m0s) is below snapshot.interval (48h0m0s); \
             history expires only when a new snapshot is written, so more is kept",
            r#"line 3: unknown key "loging" is ignored; the nearest known key is "logging""#,
            "line 6: monitor-interval: read as 5ns; a number with no unit counts nanoseconds",
            "line 8: path: the `<<` on line 12 overrides it",
            r#"line 9: unknown key "sync_interval" is ignored; the nearest known key is "sync-interval""#,
            "line 11: region: has no effect on a file replica",
        ]
    );
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let replica = |keys| format!("dbs: [{{path: /a, replica: {{{keys}}}}}]");
    for (text, words) in [
        (replica("type: sftp, host: h"), "user required for sftp"),
        (replica("url: 'abs://b/c'"), "name of its account"),
        (
            replica("path: /r, age: {recipients: [age1]}"),
            "dbs[0].replica.age.recipients: it is not",
        ),
        (replica("url: 'gs://b/p', sse-kms-key-id: k"), "sse-kms-key-id: only an s3"),
        (replica("bucket: b, path: p"), "add `type: s3`"),
        (replica("url: 's3://b/p', part-size: lots"), "part-size: expected a size"),
        ("age: {identities: [x]}".into(), "age.identities"),
        ("retention: 24h".into(), "retention: expected a map"),
        ("snapshot: {retention: 7d}".into(), "snapshot.retention: invalid duration \"7d\""),
        ("socket: {permissions: 660}".into(), "socket.permissions"),
        ("logging: {type: xml}".into(), "logging.type"),
        ("addr: localhost".into(), "must specify port"),
        ("dbs: {path: /a}".into(), "dbs: expected a list"),
        ("dbs:\n\t- path: /a".into(), "yaml: line 2"),
        ("addr: ':1'\n---\ndbs: []".into(), "line 3: a second document"),
        ("a: &a [*a]".into(), "yaml: line 1"),
        ("just words".into(), "must be a map"),
    ] {
        let error = parse(&text).unwrap_err();
        assert!(error.message.contains(words), "{text}: {error}");
    }
    let pasted = parse("dbs:\n- path:\u{a0}/a\n  replica: {path: /r}").unwrap_err();
    assert_eq!(pasted.hint.unwrap(), "line 2 has a no-break space");
    assert!(parse(b"dbs:\n- path: /caf\xe9").unwrap_err().message.contains("line 2"));
}

#[test]
fn a_huge_file_is_refused_and_so_is_a_small_one_that_expands() {
    let message = |text: String| parse(text).unwrap_err().message;
    assert!(message("#".repeat(FILE_BYTES_MAX as usize + 1)).contains("larger than 8 MiB"));
    let level = |n: u32| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n},").repeat(10));
    let bomb = format!("a0: &a0 x\n{}", (0..30).map(level).collect::<String>());
    assert!(message(bomb).contains("too many values"));
    assert!(message("- ".repeat(100_000)).contains("nested too deeply"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_mangled_config_is_read_or_refused(
        edits in prop::collection::vec((0..FULL.len(), "[-:&*{}$<'\"\n #0-9.é]{0,4}"), 1..4),
    ) {
        let mut bytes = FULL.as_bytes().to_vec();
        for (at, text) in edits {
            let at = at % bytes.len();
            bytes.splice(at..=at, text.bytes());
        }
        if let Err(error) = Config::parse(&bytes, Variables::Expand) {
            prop_assert!(error.has_code(Code::ConfigInvalid) && !error.message.is_empty());
        }
    }
}
