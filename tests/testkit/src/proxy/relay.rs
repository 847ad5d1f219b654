//! One client connection: each request is read whole, then put to the server on a new connection.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use super::{Fault, Request, Shared, Steps};
use crate::http::{Chunks, Framing, Head};

const BUFFER_BYTES: usize = 256 << 10;

/// Returns when the connection should close.
pub(super) fn serve(shared: &Shared, client: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    let clock = shared.clock();
    let open_at = clock.now() + clock.latency * 2;
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, client);
    reader.fill_buf()?;
    let mut waited = open_at.saturating_duration_since(clock.now());
    clock.sleep_until(open_at);
    while exchange(shared, &mut reader, client, std::mem::take(&mut waited))? == Connection::Keep {}
    Ok(())
}

#[derive(PartialEq)]
enum Connection {
    Keep,
    Close,
}

fn exchange(
    shared: &Shared,
    reader: &mut BufReader<&TcpStream>,
    mut client: &TcpStream,
    waited: Duration,
) -> io::Result<Connection> {
    let head = Head::read(reader)?;
    if head.header("expect").is_some() {
        client.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
    }
    let mut body = Vec::new();
    head.request_framing().copy(reader, &mut body, Chunks::Keep)?;
    let clock = shared.clock();
    let request = Request::new(&head, &body, clock.now(), waited);
    let rule = shared.admit(&request);
    let fault = rule.as_deref().map(|rule| (rule.fault, rule));
    clock.sleep_until(request.arrived + clock.latency);
    let _busy = clock.steps.map(Steps::with_server);

    match fault {
        Some((Fault::Refuse, rule)) => {
            rule.hit();
            return Ok(Connection::Close);
        }
        Some((Fault::Swallow, rule)) => {
            rule.hit();
            return io::copy(reader, &mut io::sink()).map(|_| Connection::Close);
        }
        Some((Fault::Status(status), rule)) => {
            rule.hit();
            shared.answered(&request, status);
            write!(client, "HTTP/1.1 {status} Injected\r\ncontent-length: 0\r\n\r\n")?;
            return Ok(Connection::Keep);
        }
        Some((Fault::HoldBefore, rule)) => rule.hold(),
        Some((Fault::Delay(delay), rule)) => {
            rule.hit();
            sleep(delay);
        }
        _ => {}
    }

    let mut server = TcpStream::connect(shared.upstream)?;
    server.set_nodelay(true)?;
    server.write_all(head.0.as_bytes())?;
    if let Some((Fault::CutRequest, rule)) = fault {
        rule.hit();
        return server.write_all(&body[..body.len() / 2]).map(|()| Connection::Close);
    }
    // A server may refuse, and hang up, before it has read the body. Its reply is still there.
    let _ = server.write_all(&body);
    let mut server = BufReader::with_capacity(BUFFER_BYTES, server);
    let reply = Head::read_reply(&mut server)?;
    shared.answered(&request, reply.status());
    shared.state().traffic.bytes_of_heads += reply.0.len() as u64;

    match fault {
        Some((Fault::DropReply, rule)) => {
            rule.hit();
            return Ok(Connection::Close);
        }
        Some((Fault::HoldAfter, rule)) => rule.hold(),
        // Before the head is sent, which for a reply with no body is all of it.
        Some((Fault::CutReply, rule)) => rule.hit(),
        _ => {}
    }

    // The rest of a resumable upload, whose address is in a header, must come this way too.
    client.write_all(
        reply
            .0
            .replace(&format!("//{}/", shared.upstream), &format!("//{}/", shared.address))
            .as_bytes(),
    )?;
    let framing = reply.reply_framing(&request.method);
    let mut client = Counted { client, shared };
    if let Some((fault @ (Fault::CutReply | Fault::StallReply), rule)) = fault {
        let mut body = Vec::new();
        framing.copy(&mut server, &mut body, Chunks::Keep)?;
        let (first, rest) = body.split_at(body.len() / 2);
        client.write_all(first)?;
        if fault == Fault::CutReply {
            return Ok(Connection::Close);
        }
        rule.hold();
        client.write_all(rest)?;
    } else {
        framing.copy(&mut server, &mut client, Chunks::Keep)?;
    }

    let closes = |head: &Head| {
        head.header("connection").is_some_and(|value| value.eq_ignore_ascii_case("close"))
    };
    let ends = framing == Framing::UntilClose || closes(&head) || closes(&reply);
    Ok(if ends { Connection::Close } else { Connection::Keep })
}

struct Counted<'a> {
    client: &'a TcpStream,
    shared: &'a Shared,
}

impl Write for Counted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Counted first, so that a client that has its reply finds it in the count.
        self.shared.state().traffic.bytes_down += bytes.len() as u64;
        self.client.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
