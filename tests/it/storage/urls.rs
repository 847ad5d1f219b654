//! The URLs and config keys of Azure, SFTP, WebDAV, NATS and OSS. Nothing here makes a request.

use daemon::config::{Config, Variables};
use store::Location;

#[test]
fn a_url_is_written_back_without_its_password() {
    for (typed, written) in [
        ("abs://acct@box/a/b/", "abs://box/a/b?accountName=acct"),
        ("SFTP://me:hunter2@nas:2222//srv/a%20b", "sftp://nas:2222/srv/a%20b?user=me"),
        ("sftp://me@corp:hunter2@@[::1]", "sftp://[::1]/~?user=me%40corp"),
        ("webdavs://me:hunter2@cloud.test:443/dav/db", "webdavs://cloud.test/dav/db"),
        ("nats://hunter2@queue.test/box", "nats://queue.test/box/"),
        ("nats:///box/a", "nats://127.0.0.1:4222/box/a"),
        ("oss://box.oss-eu-central-1-internal.aliyuncs.com/p", "oss://box/p?region=eu-central-1"),
    ] {
        let location = Location::parse(typed).unwrap();
        assert_eq!(location.url(), written);
        assert_eq!(Location::parse(written).unwrap().url(), written);
        assert!(!format!("{location} {location:?}").contains("hunter2"));
    }
}

#[test]
fn a_bad_url_is_refused_with_its_cause_and_without_its_password() {
    for (url, cause) in [
        ("abs://box/p", "name of its account"),
        ("abs://acct:hunter2@box/p", "credentials"),
        ("abs://acct@/p", "bucket required"),
        ("sftp://nas/p", "user required"),
        ("sftp://me:hunter2@/p", "host required"),
        ("sftp://me:hunter2@nas:backups/p", "invalid host"),
        ("sftp://me:hunter2/p", "invalid host"),
        ("sftp://me:12/hunter2@nas/p", "where the password"),
        ("sftp://me:a?hunter2@nas/p", "where the password"),
        ("sftp://me:a@hunter2/b@nas/p", "where the password"),
        ("sftp://me@nas/p?password=hunter2", "unknown parameter"),
        ("sftp://me@nas/p?hostKey=SHA256:abc", "host-key"),
        ("sftp:me@nas/p", "needs ://"),
        ("webdav://me:hunter2/p", "invalid WebDAV URL"),
        ("me:hunter2@nas:22/p", "no scheme"),
        ("me:a/hunter2@nas/p", "no scheme"),
        ("me@nas:backups", "no scheme"),
        ("nats://queue.test", "bucket required"),
        ("nats://queue.test/a.b", "invalid bucket name"),
        ("nats://queue.test/b?clientCert=/c", "client-key"),
        ("oss://box/p?region=a/b", "region"),
    ] {
        let message = Location::parse(url).unwrap_err().message;
        assert!(message.contains(cause) && !message.contains("hunter2"), "{url}: {message}");
    }
}

#[test]
fn litestreams_keys_name_the_same_places() {
    for (keys, url, warnings) in [
        (
            "type: abs, bucket: box, path: p, account-name: a, account-key: k",
            "abs://box/p?accountName=a",
            0,
        ),
        ("url: 'abs://a@box/p', account-name: b, sas-token: t", "abs://box/p?accountName=b", 0),
        (
            "type: sftp, host: nas, user: me, path: /p, key-path: /k",
            "sftp://nas/p?keyPath=/k&user=me",
            0,
        ),
        ("type: sftp, host: 'nas:2', user: me, path: p, bucket: b", "sftp://nas:2/~/p?user=me", 1),
        (
            "type: webdav, webdav-url: 'https://me:x@h.test/dav/', path: /p",
            "webdavs://h.test/dav/p",
            0,
        ),
        ("url: 'nats://h.test', bucket: box, max-reconnects: -1", "nats://h.test/box/", 0),
        ("url: 'nats://h.test/box', bucket: other, path: p", "nats://h.test/box/", 1),
        ("type: nats, bucket: box, path: p", "nats://127.0.0.1:4222/box/", 1),
        ("type: oss, bucket: box, path: p, part-size: 1MiB", "oss://box/p?partSize=1048576", 0),
    ] {
        let text = format!("dbs: [{{path: /a.db, replica: {{{keys}}}}}]");
        let config = Config::parse(text.as_bytes(), Variables::Keep).unwrap();
        let replica = config.entries[0].database().unwrap().replication(None).unwrap();
        assert_eq!((&*replica.location.url(), config.warnings.len()), (url, warnings), "{keys}");
    }
}
