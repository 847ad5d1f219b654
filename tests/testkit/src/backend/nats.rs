//! A bucket of NATS's object store, through as much of the protocol as a request needs.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::PATIENCE;

pub(super) struct Bucket {
    server: SocketAddr,
    name: String,
}

/// It does not outlive one operation, so the server's pings need no answer.
struct Connection<'a> {
    bucket: &'a str,
    stream: Mutex<BufReader<TcpStream>>,
}

pub(super) fn messages(server: SocketAddr, name: String) -> u64 {
    let info = Bucket { server, name }.connect().call("INFO", &json!({}));
    info["state"]["messages"].as_u64().expect("a count")
}

impl Bucket {
    pub(super) fn create(server: SocketAddr, name: String) -> Self {
        let config = json!({
            "name": format!("OBJ_{name}"),
            "subjects": [format!("$O.{name}.C.>"), format!("$O.{name}.M.>")],
            "max_msg_size": if name == "small-messages" { 2000 } else { -1 },
            "discard": "new",
            "allow_rollup_hdrs": true,
            "allow_direct": name != "small-messages",
        });
        let bucket = Self { server, name };
        let made = bucket.connect().call("CREATE", &config);
        assert!(made["error"].is_null(), "{made}");
        bucket
    }

    fn connect(&self) -> Connection<'_> {
        let mut stream = TcpStream::connect(self.server).expect("a connection to NATS");
        stream.set_nodelay(true).and(stream.set_read_timeout(Some(PATIENCE))).expect("a socket");
        let port = stream.local_addr().expect("an address").port();
        let options = json!({"verbose": false, "headers": true});
        let hello = format!("CONNECT {options}\r\nSUB reply.{port} 1\r\n");
        stream.write_all(hello.as_bytes()).expect("a greeting");
        Connection { bucket: &self.name, stream: Mutex::new(BufReader::new(stream)) }
    }
}

impl Connection<'_> {
    fn request(&self, subject: &str, headers: &str, content: &[u8]) -> Value {
        let mut stream = self.stream.lock().unwrap();
        let port = stream.get_ref().local_addr().expect("an address").port();
        let headers = format!("NATS/1.0\r\n{headers}\r\n");
        let (first, all) = (headers.len(), headers.len() + content.len());
        let head = format!("HPUB {subject} reply.{port} {first} {all}\r\n{headers}");
        stream
            .get_mut()
            .write_all(&[head.as_bytes(), content, b"\r\n"].concat())
            .expect("a request");
        let is_message = |line: &String| line.starts_with("MSG ");
        let line = stream.by_ref().lines().map(|line| line.expect("a line")).find(is_message);
        let length = line.and_then(|line| line.rsplit(' ').next()?.parse().ok());
        let mut reply = vec![0; length.expect("a reply from NATS")];
        stream.read_exact(&mut reply).expect("the whole reply");
        serde_json::from_slice(&reply).expect("JSON")
    }

    fn call(&self, verb: &str, request: &Value) -> Value {
        let subject = format!("$JS.API.STREAM.{verb}.OBJ_{}", self.bucket);
        self.request(&subject, "", request.to_string().as_bytes())
    }

    /// Its sequence number and content.
    fn message(&self, which: &Value) -> Option<(u64, Vec<u8>)> {
        let message = &self.call("MSG.GET", which)["message"];
        Some((message["seq"].as_u64()?, BASE64_STANDARD.decode(message["data"].as_str()?).ok()?))
    }

    fn subject_of(&self, key: &str) -> String {
        format!("$O.{}.M.{}", self.bucket, BASE64_URL_SAFE.encode(key))
    }

    fn object(&self, subject: &str) -> Option<Value> {
        let (_, content) = self.message(&json!({"last_by_subj": subject}))?;
        serde_json::from_slice(&content).ok().filter(|it: &Value| it["deleted"] != true)
    }

    fn describe(&self, key: &str, mut object: Value) {
        (object["name"], object["bucket"]) = (key.into(), self.bucket.into());
        self.request(&self.subject_of(key), "Nats-Rollup: sub\r\n", object.to_string().as_bytes());
    }
}

impl super::Store for Bucket {
    fn sizes(&self, prefix: &str) -> Vec<(String, u64)> {
        let nats = self.connect();
        let info = nats.call("INFO", &json!({"subjects_filter": format!("$O.{}.M.>", self.name)}));
        let subjects = info["state"]["subjects"].as_object().into_iter().flat_map(|it| it.keys());
        let describe = |it: Value| Some((it["name"].as_str()?.to_owned(), it["size"].as_u64()?));
        let objects = subjects.filter_map(|subject| nats.object(subject)).filter_map(describe);
        objects.filter(|(key, _)| key.starts_with(prefix)).collect()
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        let nats = self.connect();
        let object = nats.object(&nats.subject_of(key))?;
        let subject = format!("$O.{}.C.{}", self.name, object["nuid"].as_str()?);
        let (mut content, mut next) = (Vec::new(), 1);
        for _ in 0..object["chunks"].as_u64()? {
            let (sequence, chunk) = nats.message(&json!({"seq": next, "next_by_subj": subject}))?;
            content.extend(chunk);
            next = sequence + 1;
        }
        Some(content)
    }

    /// In chunks of another size than the product's.
    fn put(&self, key: &str, content: &[u8]) {
        let (nats, nuid, chunks) =
            (self.connect(), fastrand::u64(..).to_string(), content.chunks(50_000));
        let digest = format!("SHA-256={}", BASE64_URL_SAFE.encode(Sha256::digest(content)));
        let object =
            json!({"nuid": nuid, "size": content.len(), "chunks": chunks.len(), "digest": digest});
        chunks
            .for_each(|chunk| drop(nats.request(&format!("$O.{}.C.{nuid}", self.name), "", chunk)));
        nats.describe(key, object);
    }

    /// As the official clients do, it leaves a message that says so.
    fn delete(&self, key: &str) {
        self.connect()
            .describe(key, json!({"nuid": "none", "size": 0, "chunks": 0, "deleted": true}));
    }
}
