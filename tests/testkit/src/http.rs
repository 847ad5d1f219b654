//! As much HTTP/1.1 as a test client and a proxy need.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::PATIENCE;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_slice(&self.body) {
            Ok(value) => value,
            Err(error) => panic!("expected JSON ({error}), got {} {}", self.status, self.text()),
        }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(
            (200..300).contains(&self.status),
            "the server answered {} {}",
            self.status,
            self.text()
        );
        self
    }
}

/// One request on a connection of its own.
pub fn request(
    to: SocketAddr,
    method: &str,
    target: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> io::Result<Reply> {
    let stream = TcpStream::connect(to)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let host = to.to_string();
    exchange(stream, method, target, &[&[("host", host.as_str())], headers].concat(), body)
}

pub(crate) fn exchange(
    mut stream: impl Read + Write,
    method: &str,
    target: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> io::Result<Reply> {
    let headers: String =
        headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let head =
        format!("{method} {target} HTTP/1.1\r\n{headers}content-length: {}\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), body].concat())?;
    let mut reader = BufReader::new(stream);
    let head = Head::read_reply(&mut reader)?;
    let mut body = Vec::new();
    head.reply_framing(method).copy(&mut reader, &mut body, Chunks::Decode)?;
    Ok(Reply { status: head.status(), body })
}

/// A first line and headers, as they came.
pub(crate) struct Head(pub(crate) String);

impl Head {
    pub(crate) fn read(reader: &mut impl BufRead) -> io::Result<Self> {
        let mut text = String::new();
        while !text.ends_with("\r\n\r\n") {
            text += &line(reader)?;
        }
        Ok(Self(text))
    }

    /// Passes over interim replies such as `100 Continue`.
    pub(crate) fn read_reply(reader: &mut impl BufRead) -> io::Result<Self> {
        loop {
            let head = Self::read(reader)?;
            if head.status() >= 200 {
                return Ok(head);
            }
        }
    }

    /// A word of the first line.
    pub(crate) fn word(&self, index: usize) -> &str {
        self.0.split_ascii_whitespace().nth(index).unwrap_or_default()
    }

    pub(crate) fn status(&self) -> u16 {
        self.word(1).parse().unwrap_or_default()
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.0.lines().skip(1).filter_map(|line| line.split_once(':'));
        headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    pub(crate) fn request_framing(&self) -> Framing {
        self.stated_framing().unwrap_or(Framing::Length(0))
    }

    pub(crate) fn reply_framing(&self, method: &str) -> Framing {
        if method == "HEAD" || matches!(self.status(), 204 | 304) {
            return Framing::Length(0);
        }
        self.stated_framing().unwrap_or(Framing::UntilClose)
    }

    fn stated_framing(&self) -> Option<Framing> {
        if self.header("transfer-encoding").is_some() {
            return Some(Framing::Chunked);
        }
        self.header("content-length")?.parse().ok().map(Framing::Length)
    }
}

/// How the end of a body is found.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Chunks {
    Decode,
    Keep,
}

impl Framing {
    pub(crate) fn copy(
        self,
        from: &mut impl BufRead,
        to: &mut impl Write,
        chunks: Chunks,
    ) -> io::Result<()> {
        match self {
            Self::Length(length) => copy_exactly(from, to, length),
            Self::UntilClose => io::copy(from, to).map(drop),
            Self::Chunked => copy_chunks(from, to, chunks),
        }
    }
}

fn copy_chunks<R: BufRead, W: Write>(from: &mut R, to: &mut W, chunks: Chunks) -> io::Result<()> {
    let frame = |from: &mut R, to: &mut W| {
        let line = line(from)?;
        if chunks == Chunks::Keep {
            to.write_all(line.as_bytes())?;
        }
        io::Result::Ok(line)
    };
    loop {
        let Ok(httparse::Status::Complete((_, size))) =
            httparse::parse_chunk_size(frame(from, to)?.as_bytes())
        else {
            return Err(io::Error::other("a chunk without a size"));
        };
        if size == 0 {
            while frame(from, to)? != "\r\n" {}
            return Ok(());
        }
        copy_exactly(from, to, size)?;
        frame(from, to)?;
    }
}

fn copy_exactly(from: &mut impl BufRead, to: &mut impl Write, length: u64) -> io::Result<()> {
    if io::copy(&mut from.take(length), to)? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

fn line(reader: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    if reader.read_line(&mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(line)
}
