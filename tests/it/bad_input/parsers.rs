//! What must hold of each parser on any bytes at all. The package in `tests/fuzz/` includes this file.

use std::io::{self, Read, Seek, Write};
use std::sync::Arc;

use base::{PageCount, PageSize, Pgno, Txid};
use bytes::Bytes;
use commit_log::Schema;
use commit_log::format::Commit;
use commit_log::rules::{Mode, State};
use commit_log::snapshot;
use daemon::config::{Config, Variables, format_duration, parse_duration};
use datastore::history::PointId;
use datastore::queue::Queue;
use datastore::record::{self, Confirmation, Head, Heartbeat, LeaseRecord, Start};
use datastore::{Marker, Root};
use engine::wal::{Frames, Index};
use ltx::digest::PageHash;
use replica::generations::{Generations, Replay};
use replica::timeline::{Moment, Wanted};
use serde::Serialize;
use serde::de::DeserializeOwned;
use store::Location;
use store::encryption::{Envelope, KeyText, seal};

pub struct Parser {
    pub name: &'static str,
    /// Good inputs, from which bad ones are made.
    pub samples: fn() -> Vec<Vec<u8>>,
    /// Tells whether the input is accepted, and panics if a rule is broken.
    pub check: fn(&[u8]) -> bool,
}

pub const PARSERS: [Parser; 11] = [
    Parser { name: "ltx", samples: ltx_files, check: ltx_file },
    Parser { name: "wal", samples: wals, check: wal },
    Parser { name: "generation", samples: generations, check: generation },
    Parser { name: "root", samples: || lines(include_str!("samples/roots")), check: root },
    Parser { name: "record", samples: || lines(include_str!("samples/records")), check: record },
    Parser { name: "url", samples: || lines(include_str!("samples/urls")), check: url },
    Parser { name: "duration", samples: || lines("1h30m\n.5s\n2562047h47m16.8s"), check: duration },
    Parser {
        name: "config",
        samples: || vec![include_str!("samples/config.yml").into()],
        check: config,
    },
    Parser { name: "commit", samples: || lines(include_str!("samples/commits")), check: commit },
    Parser { name: "point", samples: || lines(include_str!("samples/points")), check: point },
    Parser { name: "keys", samples: key_texts, check: keys },
];

fn lines(text: &str) -> Vec<Vec<u8>> {
    text.lines().map(Vec::from).collect()
}

fn small_pages() -> PageSize {
    PageSize::new(512).unwrap()
}

fn ltx_files() -> Vec<Vec<u8>> {
    let file = |txid, pages: &[u32]| {
        let txid = Txid::new(txid).unwrap();
        let header = ltx::Header {
            page_size: small_pages(),
            commit: PageCount(3),
            min: txid,
            max: txid,
            time: Default::default(),
            node: 7,
            digest: (txid != Txid::FIRST).then(Default::default),
        };
        let pages: Vec<_> = pages.iter().map(|&page| Pgno::new(page).unwrap()).collect();
        let content: Vec<_> = (0..pages.len() * 512).map(|at| (at % 13) as u8).collect();
        ltx::encode(&header, &pages, &content).unwrap().to_vec()
    };
    vec![file(1, &[1, 2, 3]), file(2, &[2]), file(3, &[])]
}

/// An accepted file has whole pages, in order, and none past the end of its database.
fn ltx_file(input: &[u8]) -> bool {
    if let Ok(index) = ltx::index::Index::parse(input, input.len() as u64) {
        let (all, first) = (index.records(), index.find(Pgno::FIRST));
        assert!(all.start <= all.end && all.end < input.len() as u64);
        assert!(first.is_none_or(|first| first.start == all.start && first.end <= all.end));
    }
    let Ok((header, pages, content)) = ltx::decode(Bytes::copy_from_slice(input)) else {
        return false;
    };
    assert_eq!(content.len(), pages.len() * header.page_size.get() as usize);
    assert!(
        pages.is_sorted_by(|a, b| a < b) && pages.iter().all(|&page| header.commit.holds(page))
    );
    assert_eq!(ltx::Header::parse(&header.to_bytes()), Ok(header));
    true
}

/// The header of a real `-shm`, then its WAL.
fn wals() -> Vec<Vec<u8>> {
    let dir = tempfile::tempdir().unwrap();
    let db = rusqlite::Connection::open(dir.path().join("db")).unwrap();
    db.execute_batch("PRAGMA page_size = 512; PRAGMA journal_mode = WAL; CREATE TABLE t (x)")
        .unwrap();
    let read = |name| std::fs::read(dir.path().join(name)).unwrap();
    vec![[&read("db-shm")[..Index::BYTES], &read("db-wal")].concat()]
}

/// A scan ends, stays inside the WAL, and accepts only the frames that end in the published commit.
fn wal(input: &[u8]) -> bool {
    let Some((header, frames)) = input.split_first_chunk() else { return false };
    let Some(index) = Index::parse(header).or_else(|| Index::parse(&sealed(*header))) else {
        return false;
    };
    let read_at = |into: &mut [u8], offset: u64| {
        let rest = frames.get(offset as usize..).unwrap_or_default();
        io::Read::read_exact(&mut &*rest, into)
    };
    let mut visited = Vec::new();
    let scanned = index.scan(Frames(0), small_pages(), read_at, |frame| visited.push(frame));
    assert!(visited.iter().zip(1..).all(|(frame, number)| frame.number == Frames(number)));
    if scanned.is_ok() {
        assert_eq!(visited.len(), index.committed.0 as usize);
        assert!(visited.last().is_none_or(|last| last.commit == Some(index.pages)));
    }
    scanned.is_ok()
}

/// Gives a changed index header its checksum and its second copy, so that the scan is reached.
fn sealed(mut header: [u8; Index::BYTES]) -> [u8; Index::BYTES] {
    let mut sums = [0_u32; 2];
    for (at, word) in header[..40].as_chunks().0.iter().enumerate() {
        sums[at % 2] = sums[0].wrapping_add(sums[1]).wrapping_add(u32::from_ne_bytes(*word));
    }
    header[40..48].copy_from_slice(sums.map(u32::to_ne_bytes).as_flattened());
    header.copy_within(..48, 48);
    header
}

/// A real database of one page, then its WAL.
fn generations() -> Vec<Vec<u8>> {
    let dir = tempfile::tempdir().unwrap();
    let db = rusqlite::Connection::open(dir.path().join("db")).unwrap();
    db.execute_batch("PRAGMA page_size = 512; PRAGMA journal_mode = WAL").unwrap();
    db.execute_batch("CREATE TABLE t (x); INSERT INTO t VALUES (1)").unwrap();
    vec![["db", "db-wal"].map(|name| std::fs::read(dir.path().join(name)).unwrap()).concat()]
}

/// As a snapshot and a segment of Litestream 0.3, any bytes are damage or leave the pages that are claimed.
fn generation(input: &[u8]) -> bool {
    let compressed = |content: &[u8]| {
        let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
        encoder.write_all(content).unwrap();
        encoder.finish().unwrap()
    };
    let (snapshot, wal) = input.split_at(input.len().min(512));
    let (snapshot, is_read) = (compressed(snapshot), replays(input, input));
    is_read | replays(&snapshot, &compressed(wal)) | replays(&snapshot, &compressed(&chained(wal)))
}

fn replays(snapshot: &[u8], segment: &[u8]) -> bool {
    let files = [("snapshots/00000000.snapshot", snapshot), ("wal/00000000_00000000.wal", segment)];
    let entries = files.map(|(name, content)| store::Entry {
        key: format!("generations/0123456789abcdef/{name}.lz4"),
        size: content.len() as u64,
        time: Default::default(),
    });
    let plan = Generations::in_listing("", &entries).all()[0].plan(None, None).unwrap();
    let mut file = Arc::new(tempfile::tempfile().unwrap());
    let replayed = Replay::start(&plan, snapshot, file.clone()).and_then(|mut replay| {
        replay.apply(&plan, &plan.segments[0], segment)?;
        replay.settle().cloned()
    });
    let Ok(table) = replayed.inspect_err(|error| assert_eq!(error.kind, base::Kind::Damaged))
    else {
        return false;
    };
    let mut content = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut content)).unwrap();
    assert_eq!(content.len() as u64, table.pages().bytes(table.page_size()));
    let pages = table.page_numbers().zip(content.chunks(table.page_size().bytes()));
    assert_eq!(table.digest(), pages.map(|(page, content)| PageHash::of(page, content)).collect());
    true
}

/// Gives a changed WAL its checksums, so that the frames are applied.
fn chained(wal: &[u8]) -> Vec<u8> {
    let (mut wal, mut sums) = (wal.to_vec(), [0_u32; 2]);
    let mut seal = |summed: Vec<u8>, into: &mut [u8]| {
        for (at, word) in summed.as_chunks().0.iter().enumerate() {
            sums[at % 2] = sums[0].wrapping_add(sums[1]).wrapping_add(u32::from_ne_bytes(*word));
        }
        into.copy_from_slice(sums.map(u32::to_be_bytes).as_flattened());
    };
    if let Some((header, frames)) = wal.split_at_mut_checked(32) {
        seal(header[..24].into(), &mut header[24..]);
        for frame in frames.as_chunks_mut::<{ 24 + 512 }>().0 {
            seal([&frame[..8], &frame[24..]].concat(), &mut frame[16..24]);
        }
    }
    wal
}

/// A root matches only what ends in its own bucket and prefix, and no string matches two datastores.
fn root(input: &[u8]) -> bool {
    let recorded = String::from_utf8_lossy(input);
    let matches = |bucket: &str, prefix: &str| {
        Root::S3 { endpoint: String::new(), bucket: bucket.into(), prefix: prefix.into() }
            .matches(&recorded)
    };
    let (ours, nested) = (matches("acme", "ds"), matches("other", "acme:ds"));
    assert!(!ours || recorded.starts_with("s3:") && recorded.ends_with(":acme:ds"));
    assert!(!(ours && nested));
    ours || nested
}

/// A record reads back as it is written, and a key is read only in the spelling that is written.
fn record(input: &[u8]) -> bool {
    fn read_as<T: DeserializeOwned + Serialize>(input: &[u8]) -> bool {
        let rewrite =
            |bytes: &[u8]| Some(serde_json::to_string(&record::decode::<T>(bytes)?).unwrap());
        rewrite(input)
            .inspect(|json| assert_eq!(rewrite(json.as_bytes()).as_ref(), Some(json)))
            .is_some()
    }
    let key = String::from_utf8_lossy(input);
    let part =
        record::Part::of_key(&key).inspect(|(fence, part)| assert_eq!(part.key(*fence), key));
    let kinds = [
        read_as::<Start>,
        read_as::<Head>,
        read_as::<Confirmation>,
        read_as::<LeaseRecord>,
        read_as::<Heartbeat>,
    ];
    let is_record = kinds.map(|read| read(input)).contains(&true);
    Marker::parse(Bytes::copy_from_slice(input)).is_ok() || is_record || part.is_some()
}

/// The URL that we hand on for a datastore names the same one.
fn url(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else { return false };
    let replica = Location::parse_replica(text).and_then(|location| location.validate());
    let datastore = Location::parse(text).map(|location| location.url());
    if let Ok(url) = &datastore {
        assert_eq!(Location::parse(url).map(|location| location.url()).as_ref(), Ok(url));
    }
    datastore.is_ok() || replica.is_ok()
}

fn duration(input: &[u8]) -> bool {
    let parsed = parse_duration(&String::from_utf8_lossy(input));
    parsed.inspect(|&it| assert_eq!(parse_duration(&format_duration(it)), Ok(it))).is_ok()
}

fn config(input: &[u8]) -> bool {
    let parse = |variables| {
        Config::parse(input, variables)
            .inspect_err(|error| assert!(error.code.is_some() && !error.message.is_empty()))
            .is_ok()
    };
    [Variables::Keep, Variables::Expand].map(parse).contains(&true)
}

/// A commit or a snapshot reads back as it is written, and so does any state that a commit leads to.
fn commit(input: &[u8]) -> bool {
    let read_state = |json: &str| {
        let (state, records) = snapshot::parse(json).ok()?;
        Some(State { records: Some(snapshot::parse_records(records).ok()?), ..state })
    };
    let text = String::from_utf8_lossy(input);
    let (commit, mut state) = (Commit::parse(&text).ok(), read_state(&text));
    if let Some(commit) = &commit {
        let json = serde_json::to_string(commit).unwrap();
        assert_eq!(serde_json::to_string(&Commit::parse(&json).unwrap()).unwrap(), json);
        let before = State { seq: commit.seq - 1, ..State::empty(&commit.partition) };
        state = before.apply(commit, Mode::Replay, Schema::NEWEST).ok().map(|(after, _)| after);
    }
    if let Some(state) = &state {
        let reread = read_state(&snapshot::encode(state)).expect("a snapshot of ours is valid");
        assert_eq!((&reread.names, &reread.records), (&state.names, &state.records));
    }
    commit.is_some() || state.is_some()
}

/// A moment in the past is not after now, and an id or a ticket reads back as it is written.
fn point(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input).into_owned();
    if let Ok(ago @ Moment::Ago(_)) = text.parse() {
        assert!(ago.at(Default::default()) <= Default::default());
    }
    if let Some(id) = PointId::parse(&text) {
        assert_eq!(PointId::parse(&id.to_string()), Some(id));
    }
    let queue = Queue::parse(std::slice::from_ref(&text));
    assert!(queue.tickets().iter().all(|ticket| ticket.to_string() == text));
    let wanted = text.parse::<Wanted>();
    wanted.inspect_err(|error| assert!(!error.message.contains(char::is_control))).is_ok()
}

const IDENTITY: &str = "AGE-SECRET-KEY-1HVUGAGXY6DEU83WMTF7XVMLN89Y3YTGL6KUCCKTGHNZL428MGFWQLLU3CL";

fn key_texts() -> Vec<Vec<u8>> {
    let recipient = "age1uakkx8emul95qltmppm83x5w3ef6gh6e52smjn3vgxukhymqcums232twn";
    let keys = KeyText::Identities.parse(IDENTITY).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let file = runtime.block_on(seal(&keys, Bytes::from_static(b"content"))).unwrap();
    vec![format!("# public key: {recipient}\n{IDENTITY}\n").into(), recipient.into(), file.into()]
}

/// As a key file or the start of an encrypted file. No error repeats the secret key.
fn keys(input: &[u8]) -> bool {
    let is_accepted = |outcome: base::Result<bool>| {
        let secret = &IDENTITY[IDENTITY.len() - 20..];
        outcome.inspect_err(|error| assert!(!error.to_string().contains(secret))) == Ok(true)
    };
    let text = String::from_utf8_lossy(input);
    let as_keys = [KeyText::Identities, KeyText::Recipients]
        .map(|half| is_accepted(half.parse(&text).map(|keys| !keys.is_empty())));
    let ours = KeyText::Identities.parse(IDENTITY).unwrap();
    let as_file = Envelope::of(&ours, input, input.len() as u64).map(|it| it.is_some());
    is_accepted(as_file) || as_keys.contains(&true)
}
