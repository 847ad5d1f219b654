//! A mock of Alibaba Cloud OSS, written from its documentation, since there is no emulator.
//!
//! It checks signatures of version 4. Litestream signs with Alibaba's own SDK, so a test with it
//! shows that this check is right. A bucket whose name starts with `versioned` ignores conditions.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;

use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use sha2::{Digest, Sha256};

use super::escape;
use crate::http::{Chunks, Head};
use crate::{ACCESS_KEY, SECRET_KEY};

/// Fewer than are asked for, as the documentation allows.
const PAGE_ENTRIES: usize = 100;
const PART_BYTES_MIN: usize = 100 << 10;
const STAMP: &str = "x-oss-meta-litestream-timestamp";

static BUCKETS: Mutex<BTreeMap<String, Weak<Bucket>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
pub(super) struct Bucket(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    objects: BTreeMap<String, Object>,
    /// The stamp and the parts of each upload in progress.
    uploads: BTreeMap<String, (Option<String>, Parts)>,
}

type Parts = BTreeMap<u32, Vec<u8>>;
type Query = BTreeMap<String, String>;
/// The status, lines of headers, and the body; or the status and the code of an error.
type Answer = Result<(u16, String, Vec<u8>), (u16, &'static str)>;

#[derive(Clone)]
struct Object {
    content: Arc<Vec<u8>>,
    stamp: Option<String>,
    time: Timestamp,
}

fn object(content: Vec<u8>, stamp: Option<String>) -> Object {
    Object { content: content.into(), stamp, time: Timestamp::now() }
}

pub(super) fn server() -> SocketAddr {
    static ADDRESS: OnceLock<SocketAddr> = OnceLock::new();
    *ADDRESS.get_or_init(|| {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let address = listener.local_addr().expect("an address");
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|it| drop(thread::spawn(move || serve(&it))));
        });
        address
    })
}

fn serve(mut client: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut reader = BufReader::new(client);
    loop {
        let (head, mut body) = (Head::read(&mut reader)?, Vec::new());
        head.request_framing().copy(&mut reader, &mut body, Chunks::Decode)?;
        let (status, headers, body) = answer(&head, body).unwrap_or_else(|(status, code)| {
            let error =
                format!("<Error><Code>{code}</Code><Message>said the mock</Message></Error>");
            (status, String::new(), error.into())
        });
        let start =
            format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
        let body = if head.word(0) == "HEAD" { &[] } else { &body[..] };
        client.write_all(&[start.as_bytes(), body].concat())?;
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

fn xml(body: String) -> Answer {
    Ok((200, "content-type: application/xml\r\netag: \"tag\"\r\n".into(), body.into()))
}

fn answer(head: &Head, body: Vec<u8>) -> Answer {
    let (path, query) = head.word(1).split_once('?').unwrap_or((head.word(1), ""));
    let pairs = query.split_terminator('&').map(|it| it.split_once('=').unwrap_or((it, "")));
    let query: Query = pairs.map(|(name, value)| (decode(name), decode(value))).collect();
    let path = decode(path);
    check_signature(head, &path, &query)?;
    let (name, key) = path[1..].split_once('/').ok_or((400, "InvalidURI"))?;
    let bucket = BUCKETS.lock().unwrap().get(name).and_then(Weak::upgrade);
    let bucket = bucket.ok_or((404, "NoSuchBucket"))?;
    let Contents { objects, uploads } = &mut *bucket.0.lock().unwrap();
    let forbids = head.header("x-oss-forbid-overwrite") == Some("true");
    if forbids && objects.contains_key(key) && !name.starts_with("versioned") {
        return Err((409, "FileAlreadyExists"));
    }
    let (stamp, no_upload) = (head.header(STAMP).map(String::from), (404, "NoSuchUpload"));
    match (head.word(0), query.get("uploadId")) {
        ("GET", _) if key.is_empty() => return list(objects, &query),
        ("GET" | "HEAD", _) => return read(objects.get(key).ok_or((404, "NoSuchKey"))?, head),
        ("POST", _) if query.contains_key("delete") => {
            for named in String::from_utf8_lossy(&body).split("<Object>").skip(1) {
                objects.remove(&super::s3::element(named, "Key"));
            }
            return xml("<DeleteResult></DeleteResult>".into());
        }
        ("POST", None) => {
            let (id, result) = (fastrand::u64(..).to_string(), "InitiateMultipartUploadResult");
            uploads.insert(id.clone(), (stamp, Parts::new()));
            return xml(format!("<{result}><UploadId>{id}</UploadId></{result}>"));
        }
        ("POST", Some(id)) => {
            let result = "CompleteMultipartUploadResult";
            let (stamp, parts) = uploads.remove(id).ok_or(no_upload)?;
            let named = String::from_utf8_lossy(&body).matches("<Part>").count();
            if named != parts.len()
                || parts.values().rev().skip(1).any(|it| it.len() < PART_BYTES_MIN)
            {
                return Err((400, "InvalidPart"));
            }
            objects.insert(
                key.into(),
                object(parts.into_values().collect::<Vec<_>>().concat(), stamp),
            );
            return xml(format!("<{result}><ETag>tag</ETag></{result}>"));
        }
        ("PUT", Some(id)) => {
            let number = query["partNumber"].parse().expect("a number");
            uploads.get_mut(id).ok_or(no_upload)?.1.insert(number, body);
        }
        ("PUT", None) => {
            let mut new = object(body, stamp);
            if let Some(source) = head.header("x-oss-copy-source").map(decode) {
                let source =
                    source.strip_prefix(&format!("/{name}/")).and_then(|it| objects.get(it));
                new = Object { time: new.time, ..source.ok_or((404, "NoSuchKey"))?.clone() };
            }
            objects.insert(key.into(), new);
        }
        ("DELETE", Some(id)) => drop(uploads.remove(id)),
        ("DELETE", None) => drop(objects.remove(key)),
        _ => return Err((405, "MethodNotAllowed")),
    }
    xml(String::new())
}

fn check_signature(head: &Head, path: &str, query: &Query) -> Result<(), (u16, &'static str)> {
    let fields = head.header("authorization").and_then(|it| it.strip_prefix("OSS4-HMAC-SHA256 "));
    let fields = fields.ok_or((403, "AccessDenied"))?.split(',');
    let fields: BTreeMap<_, _> = fields.filter_map(|it| it.trim().split_once('=')).collect();
    let scope = fields["Credential"].strip_prefix(ACCESS_KEY).and_then(|it| it.strip_prefix('/'));
    let scope = scope.ok_or((403, "InvalidAccessKeyId"))?;
    let additional = fields.get("AdditionalHeaders").copied().unwrap_or_default();
    let is_signed = |name: &str| {
        name.starts_with("x-oss-")
            || additional.split(';').chain(["content-type", "content-md5"]).any(|it| it == name)
    };
    let headers = head.0.lines().skip(1).filter_map(|line| line.split_once(':'));
    let headers = headers.map(|(name, value)| (name.to_ascii_lowercase(), value.trim()));
    let headers: BTreeMap<_, _> = headers.filter(|(name, _)| is_signed(name)).collect();
    let headers: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let pair = |(name, value)| format!("{name}={value}").trim_end_matches('=').to_owned();
    let query: Vec<_> =
        query.iter().map(|(name, value)| (escape(name), escape(value))).map(pair).collect();
    let path = escape(path).replace("%2F", "/");
    let request = [head.word(0), &path, &query.join("&"), &headers, additional, "UNSIGNED-PAYLOAD"];
    let time = head.header("x-oss-date").unwrap_or_default();
    let hash = hex::encode(Sha256::digest(request.join("\n")));
    let mac = |key: Vec<u8>, text: &str| {
        let mac = Hmac::<Sha256>::new_from_slice(&key).expect("a key of any length");
        mac.chain_update(text).finalize().into_bytes().to_vec()
    };
    let key = scope.split('/').fold(format!("aliyun_v4{SECRET_KEY}").into_bytes(), mac);
    let signature = hex::encode(mac(key, &format!("OSS4-HMAC-SHA256\n{time}\n{scope}\n{hash}")));
    if fields["Signature"] == signature { Ok(()) } else { Err((403, "SignatureDoesNotMatch")) }
}

fn list(objects: &BTreeMap<String, Object>, query: &Query) -> Answer {
    let text = |name: &str| query.get(name).map_or("", String::as_str);
    let (prefix, mut found) = (text("prefix"), BTreeMap::new());
    for (key, Object { content, time, .. }) in objects.iter().filter(|it| it.0.starts_with(prefix))
    {
        let slash = key[prefix.len()..].find('/').filter(|_| text("delimiter") == "/");
        let name = slash.map_or(&**key, |slash| &key[..=prefix.len() + slash]);
        let (escaped, size) = (escape(name), content.len());
        let entry = match slash {
            Some(_) => format!("<CommonPrefixes><Prefix>{escaped}</Prefix></CommonPrefixes>"),
            None => format!(
                "<Contents><Key>{escaped}</Key><LastModified>{time:.3}</LastModified>\
                 <Size>{size}</Size></Contents>"
            ),
        };
        found.insert(hex::encode(name), entry);
    }
    let mut page = found.split_off(text("continuation-token")).into_iter();
    let entries: String = page.by_ref().take(PAGE_ENTRIES).map(|(_, entry)| entry).collect();
    let next = page
        .next()
        .map(|(token, _)| format!("<NextContinuationToken>{token}</NextContinuationToken>"));
    xml(format!(
        "<ListBucketResult><EncodingType>url</EncodingType><IsTruncated>{}</IsTruncated>{}{entries}\
         </ListBucketResult>",
        next.is_some(),
        next.unwrap_or_default()
    ))
}

/// A range that passes the end gets the whole object, unless the standard behaviour is asked for.
fn read(Object { content, stamp, time }: &Object, head: &Head) -> Answer {
    let mut headers = format!("last-modified: {}\r\n", time.strftime("%a, %d %b %Y %H:%M:%S GMT"));
    headers.extend(stamp.as_ref().map(|stamp| format!("{STAMP}: {stamp}\r\n")));
    let (size, is_standard) =
        (content.len(), head.header("x-oss-range-behavior") == Some("standard"));
    let range = head.header("range").and_then(|it| it.strip_prefix("bytes=")?.split_once('-'));
    let number = |text: &str| text.parse().unwrap_or(size.saturating_sub(1));
    match range.map(|(first, last)| (number(first), number(last))) {
        Some((first, _)) if is_standard && first >= size => Err((416, "InvalidRange")),
        Some((first, last)) if first <= last && (is_standard || last < size) => {
            let last = last.min(size - 1);
            headers += &format!("content-range: bytes {first}-{last}/{size}\r\n");
            Ok((206, headers, content[first..=last].into()))
        }
        _ => Ok((200, headers, content.to_vec())),
    }
}

impl Bucket {
    pub(super) fn create(name: &str) -> Arc<Self> {
        let bucket = Arc::default();
        BUCKETS.lock().unwrap().insert(name.into(), Arc::downgrade(&bucket));
        bucket
    }
}

impl super::Store for Bucket {
    fn sizes(&self, prefix: &str) -> Vec<(String, u64)> {
        let objects = &self.0.lock().unwrap().objects;
        let found = objects.iter().filter(|(key, _)| key.starts_with(prefix));
        found.map(|(key, object)| (key.clone(), object.content.len() as u64)).collect()
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.0.lock().unwrap().objects.get(key).map(|object| object.content.to_vec())
    }

    fn put(&self, key: &str, content: &[u8]) {
        self.0.lock().unwrap().objects.insert(key.into(), object(content.into(), None));
    }

    fn delete(&self, key: &str) {
        self.0.lock().unwrap().objects.remove(key);
    }
}
