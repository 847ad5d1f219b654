//! Listening on the control socket, and creating and removing its file.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::Router;
use base::sys::fs::{Inode, is_socket, set_mode};
use base::{Code, Context, Error, Result};
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

const BACKLOG: u32 = 1024;
/// How long replies that are under way get when the server closes.
const CLOSING_TIME_MAX: Duration = Duration::from_secs(1);

/// Serves until it is closed or dropped, and then removes its socket file.
pub struct Server {
    path: PathBuf,
    inode: Inode,
    closing: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Server {
    /// Replaces a socket that nobody listens on, and nothing else.
    pub async fn start(path: &Path, mode: u32, routes: Router) -> Result<Self> {
        let action = || format!("listen on {}", path.display());
        remove_stale(path).await.during(action)?;
        let listener = listen(path, mode).during(action)?;
        let inode = Inode::of(&fs::metadata(path).during(action)?);
        let closing = CancellationToken::new();
        let serving =
            axum::serve(listener, routes).with_graceful_shutdown(closing.clone().cancelled_owned());
        // `serve` retries a failed accept by itself, and never returns an error.
        let task = AbortOnDropHandle::new(tokio::spawn(async move { drop(serving.await) }));
        Ok(Self { path: path.into(), inode, closing, task })
    }

    /// Stops listening, and lets the replies that are under way go out.
    pub async fn close(mut self) {
        self.closing.cancel();
        let _ = tokio::time::timeout(CLOSING_TIME_MAX, &mut self.task).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.closing.cancel();
        // A successor may already have put its own socket there.
        if fs::metadata(&self.path).is_ok_and(|file| Inode::of(&file) == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

async fn remove_stale(path: &Path) -> Result<()> {
    let Ok(file) = fs::symlink_metadata(path) else { return Ok(()) };
    if !is_socket(&file) {
        return Err(Error::refused("the path exists and is not a socket; it was left alone"));
    }
    match UnixStream::connect(path).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error.into()),
        _ => Err(Error::of(Code::SocketInUse, "another process listens there")),
    }
}

/// Nobody can connect before `listen`, so the mode is in force from the first connection.
fn listen(path: &Path, mode: u32) -> std::io::Result<UnixListener> {
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    set_mode(path, mode)?;
    socket.listen(BACKLOG)
}
