use std::io::Write;

use base::{Kind, Txid};
use bytes::{BufMut, Bytes};
use jiff::Timestamp;
use lz4_flex::frame::{FrameEncoder, FrameInfo};

use super::*;
use crate::digest::{Digest, PageHash};

struct Sample {
    header: Header,
    pages: Vec<Pgno>,
    content: Vec<u8>,
}

impl Sample {
    fn random(rng: &mut fastrand::Rng, pages_max: u32) -> Self {
        let page_size = PageSize::new(512 << rng.u32(0..4)).unwrap();
        let commit = PageCount(rng.u32(1..=pages_max));
        let min = Txid::new(rng.u64(1..4)).unwrap();
        let pages: Vec<_> =
            commit.pages(page_size).filter(|_| min == Txid::FIRST || rng.bool()).collect();
        let mut content = vec![0; pages.len() * page_size.bytes()];
        let mut digest = Digest::default();
        for (&page, bytes) in pages.iter().zip(content.chunks_mut(page_size.bytes())) {
            let noise = rng.usize(..=bytes.len());
            rng.fill(&mut bytes[..noise]);
            digest.add(PageHash::of(page, bytes));
        }
        let header = Header {
            page_size,
            commit,
            min,
            max: Txid::new(rng.u64(4..)).unwrap(),
            time: Timestamp::from_millisecond(rng.i64(0..1 << 42)).unwrap(),
            node: rng.u64(..),
            digest: rng.bool().then_some(digest),
        };
        Self { header, pages, content }
    }

    fn encode(&self) -> Result<Bytes> {
        encode(&self.header, &self.pages, &self.content)
    }

    /// As Litestream wrote it up to 0.5.15, with each optional field of an LZ4 frame now and then.
    fn encode_as_frames(&self, rng: &mut fastrand::Rng) -> Bytes {
        let mut file = self.header.to_bytes();
        let mut covered = file.clone();
        for (page, bytes) in
            self.pages.iter().zip(self.content.chunks(self.header.page_size.bytes()))
        {
            for out in [&mut file, &mut covered] {
                out.put_u32(page.get());
                out.put_u16(0);
            }
            covered.put_slice(bytes);
            let info = FrameInfo::new()
                .content_checksum(rng.bool())
                .block_checksums(rng.bool())
                .content_size(rng.bool().then_some(bytes.len() as u64));
            let mut frame = FrameEncoder::with_frame_info(info, &mut file);
            frame.write_all(bytes).unwrap();
            frame.finish().unwrap();
        }
        for out in [&mut file, &mut covered] {
            out.put_bytes(0, 7);
            out.put_u64(1);
            out.put_u64(0);
        }
        file.put_u64(crc_fast::checksum(CrcAlgorithm::Crc64GoIso, &covered) | CHECKSUM_FLAG);
        file.into()
    }
}

/// Feeds the file in chunks of random lengths.
fn read_in_chunks(mut file: Bytes, rng: &mut fastrand::Rng) -> Result<(Vec<Record>, Vec<u8>)> {
    let longest = 1 << rng.u32(2..14);
    let mut reader = Reader::new(file.len() as u64);
    let (mut records, mut content, mut checksum) = (Vec::new(), Vec::new(), Checksum::default());
    while !reader.is_done() {
        let Some(piece) = reader.piece()? else {
            assert!(!file.is_empty(), "the reader wants more than the whole file");
            reader.feed(file.split_to(rng.usize(1..=longest).min(file.len())));
            continue;
        };
        let (bytes, decoded) = piece.decode()?;
        checksum.add(decoded)?;
        content.extend(bytes);
        records.extend(piece.records);
    }
    Ok((records, content))
}

#[test]
fn a_file_that_litestream_accepts_is_read() {
    let file = hex::decode(
        "4c54583100000002000002000000000200000000000000020000000000000002\
         0000018bcfe5680000000000000000000000000000000020000000000000021800000001000000020000000000000000\
         0000000000000000000000000000000000000000\
         0000000200010000000c1f000100ffe8500000000000\
         000000000000026416000000000000000004\
         0000000000000000d7e1a16fb319ec21",
    )
    .unwrap();
    let (header, pages, content) = decode(file.into()).unwrap();
    assert_eq!((header.max.get(), header.commit, header.digest), (2, PageCount(2), None));
    assert_eq!(header.time.to_string(), "2023-11-14T22:13:20Z");
    assert_eq!((pages, content), (vec![Pgno::new(2).unwrap()], vec![0; 512]));
}

#[test]
fn both_encodings_read_back_however_the_file_is_cut() {
    for seed in 0..40 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let sample = Sample::random(rng, 6);
        let blocks = sample.encode().unwrap();
        for file in [blocks.clone(), sample.encode_as_frames(rng)] {
            assert_eq!(decode(file.clone()).unwrap().0, sample.header, "seed {seed}");
            let (records, content) = read_in_chunks(file, rng).unwrap();
            assert_eq!(content, sample.content, "seed {seed}");

            let (mut writer, start) = Writer::start(&sample.header).unwrap();
            let batch = Batch::reuse(sample.header.page_size, &records).unwrap();
            let rewritten = [start, writer.append(batch).unwrap(), writer.finish().unwrap()];
            assert_eq!(rewritten.concat(), blocks, "seed {seed}");
        }
    }
}

#[test]
fn damage_is_an_error_or_changes_nothing() {
    for seed in 0..3000 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let sample = Sample::random(rng, 3);
        let file = if rng.bool() { sample.encode().unwrap() } else { sample.encode_as_frames(rng) };
        let mut file = file.to_vec();
        let at = if rng.bool() { rng.usize(..file.len()) } else { rng.usize(..125) };
        match rng.u32(..5) {
            0 => file.truncate(at),
            1 => file.insert(at, rng.u8(..)),
            2 => file[at..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
            3 => file.push(rng.u8(..)),
            _ => file[at] ^= 1 << rng.u32(..8),
        }
        // Two LZ4 blocks can spell the same page, and the checksum is of the page.
        match decode(file.into()) {
            Ok(read) => assert_eq!(read, (sample.header, sample.pages, sample.content), "{seed}"),
            Err(error) => assert_eq!(error.kind, Kind::Damaged, "seed {seed}: {error}"),
        }
    }
}

#[test]
fn the_writer_refuses_what_a_restore_could_not_use() {
    let page_size = PageSize::new(65536).unwrap();
    let random = Sample::random(&mut fastrand::Rng::with_seed(1), 1).header;
    let refusal = |min, commit, digest, pages: &[u32]| {
        let (min, commit) = (Txid::new(min).unwrap(), PageCount(commit));
        let pages: Vec<_> = pages.iter().filter_map(|&page| Pgno::new(page)).collect();
        let header = Header { page_size, min, commit, digest, ..random };
        encode(&header, &pages, &vec![0; pages.len() * 65536]).unwrap_err().message
    };
    assert_eq!(refusal(2, 9, None, &[3, 3]), "page 3 follows page 3");
    assert_eq!(refusal(2, 9, None, &[10]), "page 10 lies beyond the 9 pages");
    assert_eq!(refusal(2, 20000, None, &[16385]), "page 16385 is the lock page");
    assert!(refusal(1, 3, None, &[1, 3]).contains("2 of 3 pages"));
    assert!(refusal(1, 1, Some(Digest(7)), &[1]).contains("digest mismatch"));
}
