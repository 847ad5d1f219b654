//! One client connection of any protocol. What the client sends is held for the latency.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::Instant;

use super::Shared;

const BUFFER_BYTES: usize = 256 << 10;

pub(super) fn serve(shared: &Shared, client: &TcpStream) -> io::Result<()> {
    let silencings = shared.state().silencings;
    let is_silenced = || shared.state().silencings != silencings;
    // TCP's own handshake.
    sleep(shared.clock().latency);
    let server = &TcpStream::connect(shared.upstream)?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (queue, due) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::scope(|scope| {
        scope.spawn(move || {
            for (at, bytes) in due {
                sleep(at.saturating_duration_since(Instant::now()));
                let _ = { server }.write_all(&bytes);
            }
            server.shutdown(Shutdown::Both)
        });
        scope.spawn(|| {
            let _ = each_read(server, is_silenced, |bytes| {
                shared.state().traffic.bytes_down += bytes.len() as u64;
                { client }.write_all(bytes)
            });
            client.shutdown(Shutdown::Both)
        });
        each_read(client, is_silenced, move |bytes| {
            shared.state().traffic.bytes_up += bytes.len() as u64;
            let at = Instant::now() + shared.clock().latency;
            queue.send((at, bytes.to_vec())).map_err(io::Error::other)
        })
    })
}

fn each_read(
    mut from: &TcpStream,
    is_silenced: impl Fn() -> bool,
    pass: impl Fn(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            _ if is_silenced() => {}
            length => pass(&buffer[..length])?,
        }
    }
}
