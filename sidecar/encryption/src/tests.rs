use age::secrecy::ExposeSecret;
use base::{Code, Kind, Result};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::KeyText::{Identities, Recipients};
use super::*;

const CHUNK: usize = CHUNK_BYTES as usize;

/// A secret key and its public one.
#[expect(deprecated, reason = "these are what age-keygen makes")]
fn pair() -> (String, String) {
    let key = age::x25519::Identity::generate();
    (key.to_string().expose_secret().into(), key.to_public().to_string())
}

fn new_keys() -> Keys {
    Identities.parse(&pair().0).unwrap()
}

fn content(bytes: usize) -> Bytes {
    (0..bytes).map(|at| (at % 251) as u8).collect()
}

async fn open(keys: &Keys, stored: &Bytes, piece_bytes: usize) -> Result<Vec<u8>> {
    let envelope = Envelope::of(keys, stored, stored.len() as u64)?.expect("an age file");
    let (mut opener, mut content) = (Opener::new(envelope), Vec::new());
    for piece in stored.chunks(piece_bytes) {
        content.extend(opener.add(stored.slice_ref(piece)).await?.concat());
    }
    Ok(content)
}

#[tokio::test]
async fn any_range_of_any_size_comes_back() {
    let keys = new_keys();
    for size in [1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 17 * CHUNK + 5] {
        let content = content(size);
        let pieces: Vec<_> = content.chunks(50_000).map(|it| Ok(content.slice_ref(it))).collect();
        let sealed = seal_chunks(&keys, stream::iter(pieces).boxed()).unwrap();
        let stored = Bytes::from(sealed.try_collect::<Vec<_>>().await.unwrap().concat());
        assert!(stored.len() as u64 <= stored_bytes_max(size as u64));
        for piece_bytes in [100, CHUNK / 2, CHUNK + 16, 4 << 20] {
            assert!(open(&keys, &stored, piece_bytes).await.unwrap() == content, "{size}");
        }
        let envelope = Envelope::of(&keys, &stored, stored.len() as u64).unwrap().unwrap();
        assert_eq!(envelope.content_bytes(), size as u64);
        let edges = [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, size].map(|at| at.min(size));
        for (start, end) in
            edges.iter().flat_map(|&a| edges.map(|b| (a, b))).filter(|it| it.0 < it.1)
        {
            let wanted = start as u64..end as u64;
            let range = envelope.stored_range(&wanted);
            let part = stored.slice(range.start as usize..range.end as usize);
            let found = envelope.open(wanted, range.start, vec![part]).await.unwrap();
            assert!(found == content[start..end], "{start}..{end} of {size}");
        }
    }
}

#[tokio::test]
async fn damage_and_a_wrong_key_are_told_apart() {
    let keys = new_keys();
    let stored = seal(&keys, content(2 * CHUNK + 9)).await.unwrap();
    let code = async |keys: &Keys| open(keys, &stored, CHUNK).await.unwrap_err().code;
    assert_eq!(code(&new_keys()).await, Some(Code::EncryptionKeyWrong));
    assert_eq!(code(Keys::none()).await, Some(Code::EncryptionKeyMissing));

    let header = stored.len() - (2 * STORED_CHUNK_BYTES as usize + 9 + 16);
    for at in (19..header).chain([header + 5, stored.len() - 1]) {
        let mut altered = stored.to_vec();
        altered[at] ^= 1;
        let error = open(&keys, &altered.into(), 1 << 20).await.unwrap_err();
        assert_eq!(error.kind, Kind::Damaged, "byte {at}: {error}");
    }
    for length in [30, header, header + 20, stored.len() - 25, stored.len() - 15, stored.len() - 1]
    {
        let error = open(&keys, &stored.slice(..length), CHUNK).await.unwrap_err();
        assert_eq!(error.kind, Kind::Damaged, "{length} bytes: {error}");
    }
}

#[tokio::test]
async fn the_most_recipients_fit_a_header_and_kinds_are_not_mixed() {
    let post_quantum = || age::pq::Identity::generate().to_string().expose_secret().to_owned();
    let many = |count, make: &dyn Fn() -> String| {
        Identities.parse(&(0..count).map(|_| make() + "\n").collect::<String>()).unwrap()
    };
    for (most, make) in [(100, &(|| pair().0) as &dyn Fn() -> String), (16, &post_quantum)] {
        let keys = many(most, make);
        let stored = seal(&keys, content(9)).await.unwrap();
        assert_eq!(open(&keys, &stored, CHUNK).await.unwrap(), content(9));
        let error = keys.and(many(1, make)).check_writable().unwrap_err();
        assert!(error.message.contains("the limit"), "{error}");
    }
    let mixed = new_keys().and(many(1, &post_quantum));
    assert!(seal(&mixed, content(9)).await.unwrap_err().has_code(Code::EncryptionKeysUnusable));
}

#[test]
fn an_identity_from_elsewhere_reads_and_is_not_written_for() {
    let (own, other) = (new_keys(), new_keys());
    let both = own.clone().or(&other);
    assert_eq!((both.recipient_names(), both.identity_names().0.len()), (own.recipient_names(), 2));
    assert_eq!(Keys::default().or(&both), both);
}

#[test]
fn key_files_are_read_as_people_keep_them() {
    let ((one, public), (two, _)) = (pair(), pair());
    let clean = Identities.parse(&format!("{one}\n{two}")).unwrap();
    let generated = format!("# created: 2026-01-01\n# public key: {public}\n{one}\n\n{two}\n");
    let utf16 = format!("\u{feff}{generated}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        generated.replace('\n', "\r\n"),
        generated.replace('\n', "\r"),
        format!("\u{feff}{generated}\u{feff}{generated}"),
        format!("  \"{one}\" # mine\n\t'{}'\u{a0}", two.to_lowercase()),
        format!("{one}, {two}"),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(Identities.read(file.path()).unwrap(), clean);
    }
}

#[test]
fn a_mistake_is_named_and_not_repeated() {
    let (secret, public) = pair();
    let zeros = "age1qqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqq5cu47z";
    for (kind, text, said) in [
        (Recipients, format!("# a\n{secret}"), "line 2 is a secret key"),
        (Identities, public.clone(), "it is a public key"),
        (Identities, secret[..70].into(), "cut short"),
        (Identities, secret[15..].into(), "is not an age identity"),
        (Identities, format!("# public key: {public} {secret}"), "line breaks"),
        (Identities, "# nothing\n".into(), "holds no key"),
        (Identities, "-----BEGIN OPENSSH PRIVATE KEY-----".into(), "SSH key"),
        (Recipients, "ssh-ed25519 AAAA me@host".into(), "not supported"),
        (Recipients, zeros.into(), "not a valid key"),
    ] {
        let message = kind.parse(&text).unwrap_err().message;
        assert!(message.contains(said) && !message.contains(&secret[20..40]), "{message}");
    }
    for path in [&secret, &secret[15..]] {
        let message = Identities.read(path.as_ref()).unwrap_err().message;
        assert!(!message.contains(&secret[20..40]), "{message}");
    }
}

#[tokio::test]
async fn a_header_that_is_made_ahead_serves_one_file_and_only_its_own_recipients() {
    let (one, other) = (new_keys(), new_keys());
    let mut both = one.clone();
    both.identities.extend(other.identities.clone());
    let mut headers = std::collections::BTreeSet::new();
    for keys in [&both, &both, &one, &one, &both, &other, &other, &both] {
        let stored = seal(keys, content(10)).await.unwrap();
        assert!(headers.insert(stored.slice(..100)));
        for reader in [&one, &other] {
            let is_for_it = std::ptr::eq(keys, &both) || std::ptr::eq(keys, reader);
            assert_eq!(Envelope::of(reader, &stored, stored.len() as u64).is_ok(), is_for_it);
        }
        while keys.written_for()[0].next_file.lock().unwrap().is_none() {
            tokio::task::yield_now().await;
        }
    }
}
