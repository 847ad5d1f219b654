//! What is particular to NATS.

use store::{Put, RetryPolicy, Written};

use super::network::self_signed;
use super::{WHOLE, chunks, locate, noise};
use crate::support::*;

#[tokio::test]
async fn another_clients_object_is_read_by_ranges_and_its_deletion_frees_the_name() {
    let sandbox = Sandbox::new();
    let (proxy, place) = sandbox.backend(Kind::Nats).proxied();
    let (store, content) = (locate(&place).open(RetryPolicy::Long), noise(3_000_000));
    place.put("big", &content);
    for range in [0..100, 49_999..100_001, 2_999_000..3_000_000] {
        let found = store.get("big", range.start as u64..range.end as u64).await;
        assert_eq!(found, Ok(Some(content.slice(range))));
    }
    assert!(proxy.traffic().bytes_down < 1_000_000);

    place.delete("big");
    assert_eq!((store.list("").await, store.get("big", WHOLE).await), (Ok(vec![]), Ok(None)));
    assert_eq!(store.put("big", "ours".into(), Put::CREATE).await, Ok(Written::Stored));
    assert_eq!(place.get("big").unwrap(), b"ours");
}

#[tokio::test]
async fn what_is_refused_replaced_or_deleted_leaves_no_message() {
    let sandbox = Sandbox::new();
    let place = sandbox.backend(Kind::Nats);
    let store = locate(&place).open(RetryPolicy::Long);
    for how in [Put::CREATE, Put::CREATE, Put::OVERWRITE] {
        let _ = store.put("small", "x".into(), how).await.unwrap();
        let _ = store.put_chunks("large", chunks(&noise(300_000)), how).await.unwrap();
    }
    assert_eq!(place.nats_messages(), 2 + 4);
    store.delete(&["small".into(), "large".into()]).await.unwrap();
    assert_eq!(place.nats_messages(), 0);
}

#[tokio::test]
async fn an_object_whose_chunk_is_refused_does_not_appear() {
    let sandbox = Sandbox::new();
    let place = Backend::named(Kind::Nats, sandbox.dir(), "small-messages".into());
    let store = locate(&place).open(RetryPolicy::Long);
    assert_eq!(store.put("fits", noise(100), Put::CREATE).await, Ok(Written::Stored));
    for length in [5000, 200_000] {
        let refusal = store.put("large", noise(length), Put::CREATE).await.unwrap_err();
        assert!(refusal.message.contains("exceeds"), "{refusal}");
    }
    assert_eq!(place.keys(), ["fits"]);
    // This bucket allows no direct gets either.
    assert_eq!(store.get("fits", WHOLE).await, Ok(Some(noise(100))));
}

/// The public key of a seed of zeros, and that seed.
const NKEY: [&str; 2] = [
    "UA5WUJ54Z23KILLCUOUNAKTPBVZWKMQVO4O6EQ5GHLAERIMLLHNCTYM5",
    "SUAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAEQ",
];

#[test]
fn each_kind_of_login_and_tls_gets_as_far_as_the_bucket() {
    let sandbox = Sandbox::new();
    // Its verifier takes no authority for a server.
    let [ca, ca_key] =
        self_signed(&sandbox, "DNS:authority.test", "1").map(|it| it.display().to_string());
    sandbox.write_file("ext", "subjectAltName=IP:127.0.0.1\n");
    for line in [
        "req -newkey rsa:2048 -nodes -subj /CN=both -keyout key -out csr".into(),
        format!("x509 -req -in csr -CA {ca} -CAkey {ca_key} -set_serial 2 -extfile ext -out crt"),
    ] {
        sandbox.command("openssl").args(line.split(' ')).ok();
    }
    let [public, seed] = NKEY;
    let tls = format!("tls {{cert_file: crt, key_file: key, ca_file: {ca:?}, verify: true}}");
    let denied = "{user: denied, password: word, permissions: {publish: {deny: ['>']}}}";
    let users = format!(
        "authorization {{users: [{{user: me, password: 'a b'}}, {{nkey: {public}}}, {denied}]}}"
    );
    for (server, logins) in [
        ("authorization {token: word}", vec!["token: word".into()]),
        (
            &users,
            vec!["username: me, password: a b".into(), format!("nkey: {public}, seed: {seed}")],
        ),
        (&tls, vec![format!("root-cas: [{ca}], client-cert: crt, client-key: key, timeout: 5s")]),
    ] {
        sandbox.write_file(
            "nats.conf",
            format!("host: 127.0.0.1\nport: -1\njetstream {{store_dir: js}}\n{server}\n"),
        );
        let daemon = sandbox.command(servers::nats_server()).args(["-c", "nats.conf"]).spawn();
        daemon.wait_for_log("Server is ready");
        let log = daemon.log();
        let address = log.split("client connections on ").nth(1).unwrap().lines().next().unwrap();
        let list = |keys: &str| {
            let replica = format!("url: 'nats://{address}', bucket: none, {keys}");
            sandbox.write_file("c.yml", format!("dbs: [{{path: a.db, replica: {{{replica}}}}}]"));
            sandbox.sidecar("ltx -config c.yml a.db".split(' ')).run()
        };
        for keys in logins {
            list(&keys).assert_says("the bucket none does not exist");
        }
        if server == users {
            list("username: denied, password: word").assert_code(1).assert_says("access denied");
        }
        let refusal = if server == tls { "check tls" } else { "supply valid credentials" };
        list("token: wrong").assert_code(1).assert_says(refusal);
    }
}
