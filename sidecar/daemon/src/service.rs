//! A daemon with everything that its config asks for around it.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use base::clock::{SharedClock, blocking};
use base::mutex::lock;
use base::{Code, Error, Kind, Result};
use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use futures::stream::FuturesUnordered;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use crate::config::{Config, Database, Directory, Entry, Socket};
use crate::control::{self, Server};
use crate::daemon::Daemon;
use crate::directory::Watch;
use crate::member::Member;
use crate::metrics::Observer;
use crate::recovery::Deletions;
use crate::{heartbeat, metrics, status_file, validation};

/// How often to try again for a socket or a port, which a predecessor may still hold.
const LISTEN_INTERVAL: Duration = Duration::from_millis(250);
const SYNC_TIME_MAX: Duration = Duration::from_secs(30);

pub struct Service {
    pub(crate) daemon: Daemon,
    /// The databases that the config names one by one, and not by their directory.
    pub(crate) listed: Vec<Arc<Member>>,
    deletions: Deletions,
    status_files: Arc<Mutex<status_file::Writer>>,
    /// Tasks that are cut off at the end.
    background: JoinSet<()>,
    /// Tasks that end by themselves once `closing` is cancelled.
    graceful: JoinSet<()>,
    closing: CancellationToken,
}

impl Service {
    /// Returns once it has a read lock on every database that exists. That needs no network.
    pub async fn start(mut config: Config, clock: SharedClock) -> Result<Self> {
        let mut daemon = Daemon::new(clock, config.final_sync);
        daemon.keys = config.keys.clone();
        (daemon.warden, daemon.is_fixed) = (config.warden.clone(), config.lease.is_enabled);
        for entry in &mut config.entries {
            entry.template_mut().settings.warden = config.warden.clone();
        }
        let (mut background, mut graceful) = (JoinSet::new(), JoinSet::new());
        let closing = CancellationToken::new();
        if config.entries.is_empty() {
            error!("no databases specified in configuration");
        }
        let (mut listed, mut watches) = (Vec::new(), Vec::new());
        let add = |database: Database| {
            let path = database.settings.db.clone();
            if daemon.add(database)?.is_none() {
                warn!(path = %path.display(), "database is listed twice; only its first entry counts");
            }
            daemon.member(&path)
        };
        let deletions = Deletions::default();
        if config.entries.iter().any(|entry| entry.directory().is_some()) {
            background.spawn(deletions.clone().run());
        }
        for entry in config.entries {
            match entry {
                Entry::Database(database) => listed.push(add(database)?),
                Entry::Directory(dir) if dir.watch => {
                    watches.push(Watch::new(dir, &daemon, deletions.clone())?)
                }
                Entry::Directory(dir) => {
                    let path = dir.dir.clone();
                    for database in blocking(move || found_in(&dir)).await? {
                        deletions.track(&path, add(database)?, true);
                    }
                }
            }
        }
        let is_watching = !watches.is_empty();
        for mut watch in watches {
            watch.catch_up().await;
            graceful.spawn(watch.run(closing.clone()));
        }
        daemon.launch_queued();
        let attached = join_all(daemon.members().iter().map(|member| member.attached())).await;
        let is_denied = |it: &Result<()>| {
            it.as_ref().is_err_and(|error| error.has_code(Code::DatabaseNotWritable))
        };
        if !is_watching && attached.iter().all(is_denied) {
            attached.into_iter().collect::<Result<()>>()?;
        }

        let status_files = Arc::default();
        write_statuses(&daemon, &status_files).await;
        background.spawn(keep_writing_statuses(daemon.clone(), status_files.clone()));
        if let Some(addr) = config.addr {
            background.spawn(serve_http(metrics::routes(daemon.clone()), addr));
        }
        if let Some(settings) = config.heartbeat {
            background.spawn(heartbeat::run(daemon.clone(), settings));
        }
        if let Some(interval) = config.validation_interval {
            background.spawn(validation::run(daemon.clone(), interval));
        }
        if let Some(socket) = config.socket {
            // The first try is made here, so that the command of `-exec` finds the socket in place.
            let first = listen(&daemon, &socket).await;
            graceful.spawn(serve_control(daemon.clone(), socket, first, closing.clone()));
        }
        Ok(Self { daemon, listed, deletions, status_files, background, graceful, closing })
    }

    pub fn observer(&self) -> Observer {
        Observer(self.daemon.clone())
    }

    /// Waits until every database is admitted to its replica, or gives one that is not, and why.
    pub async fn admitted(&self) -> Result<(), (PathBuf, Error)> {
        let admit = async |member: Arc<Member>| {
            let Ok(replicator) = member.replicator() else { return Ok(()) };
            let mut admitted = replicator.admitted().await;
            // A look by `status` holds the state folder's lock for a moment.
            if admitted.as_ref().is_err_and(|it| it.has_code(Code::DatabaseHasAnotherSidecar)) {
                tokio::time::sleep(LISTEN_INTERVAL).await;
                admitted = replicator.sync(None, SYNC_TIME_MAX).await.map(drop);
            }
            admitted.map_err(|error| (member.path.clone(), member.named_in(error)))
        };
        try_join_all(self.daemon.members().into_iter().map(admit)).await.map(drop)
    }

    /// Syncs every database, but for those that no sync could help.
    pub async fn sync_all(&self) -> Result<()> {
        let sync = async |member: Arc<Member>| {
            let synced = async { member.replicator()?.sync(None, SYNC_TIME_MAX).await };
            match synced.await {
                Err(error)
                    if !matches!(error.kind, Kind::Refused | Kind::Damaged)
                        && member.path.exists() =>
                {
                    Err(member.named_in(error))
                }
                _ => Ok(()),
            }
        };
        try_join_all(self.daemon.members().into_iter().map(sync)).await.map(drop)
    }

    /// Resolves when a listed database is given up for good. One of a directory must not take down
    /// all the others.
    pub async fn halted(&self) -> (PathBuf, Error) {
        let halt = async |it: &Arc<Member>| (it.path.clone(), it.named_in(it.halted().await));
        match self.listed.iter().map(halt).collect::<FuturesUnordered<_>>().next().await {
            Some(halted) => halted,
            None => std::future::pending().await,
        }
    }

    /// Takes no more requests, then stops every database after a final upload.
    pub async fn close(mut self) -> Result<()> {
        self.background.shutdown().await;
        self.closing.cancel();
        self.graceful.join_all().await;
        let closed = tokio::select! {
            closed = self.daemon.shut_down() => closed,
            () = keep_writing_statuses(self.daemon.clone(), self.status_files.clone()) => unreachable!("it is endless"),
        };
        write_statuses(&self.daemon, &self.status_files).await;
        self.deletions.finish().await;
        closed
    }
}

async fn write_statuses(daemon: &Daemon, writer: &Arc<Mutex<status_file::Writer>>) {
    let (members, writer) = (daemon.members(), writer.clone());
    blocking(move || lock(&writer).write_changes(&members)).await;
}

async fn keep_writing_statuses(daemon: Daemon, writer: Arc<Mutex<status_file::Writer>>) {
    loop {
        tokio::time::sleep(status_file::WRITE_INTERVAL).await;
        write_statuses(&daemon, &writer).await;
    }
}

fn found_in(directory: &Directory) -> Result<Vec<Database>> {
    let found = directory.scan(&directory.dir);
    if found.is_empty() {
        let (dir, pattern) = (directory.dir.display(), &directory.pattern);
        let message =
            format!("no SQLite databases found in directory {dir} with pattern {pattern}");
        return Err(Error::usage(message).with_hint("`watch: true` waits for them"));
    }
    Ok(found)
}

async fn listen(daemon: &Daemon, socket: &Socket) -> Result<Server> {
    let server = Server::start(&socket.path, socket.mode, control::routes(daemon.clone())).await?;
    info!(path = %socket.path.display(), "control socket listening");
    Ok(server)
}

async fn serve_control(
    daemon: Daemon,
    socket: Socket,
    first: Result<Server>,
    closing: CancellationToken,
) {
    let retry = || listen(&daemon, &socket);
    let server = closing.run_until_cancelled(persist("control socket", first, retry)).await;
    if let Some(server) = server {
        closing.cancelled().await;
        server.close().await;
    }
}

/// Keeps trying for the port.
pub async fn serve_http(routes: Router, addr: String) {
    let listener = listen_on("metrics server", &addr).await;
    if let Ok(addr) = listener.local_addr() {
        info!(url = format!("http://{addr}/metrics"), "serving metrics on");
    }
    let _ = axum::serve(listener, routes).await;
}

/// Waits until the port is free.
pub async fn listen_on(what: &str, addr: &str) -> TcpListener {
    persist(what, bind(addr).await, || bind(addr)).await
}

/// With no host, as in `:9090`, every interface is meant.
async fn bind(addr: &str) -> Result<TcpListener> {
    let hosts: &[&str] = if addr.starts_with(':') { &["[::]", "0.0.0.0"] } else { &[""] };
    let mut candidates = Vec::new();
    for host in hosts {
        candidates.extend(tokio::net::lookup_host(format!("{host}{addr}")).await?);
    }
    let bound = TcpListener::bind(&*candidates).await;
    bound.map_err(|error| Error::from(error).during(format!("listen on {addr}")))
}

/// Replication matters more than a listener, so a failure gets one warning and endless retries.
async fn persist<T, F: Future<Output = Result<T>>>(
    what: &str,
    mut outcome: Result<T>,
    retry: impl Fn() -> F,
) -> T {
    if let Err(error) = &outcome {
        warn!(%error, "failed to start {what}; will keep trying");
    }
    loop {
        if let Ok(listener) = outcome {
            return listener;
        }
        tokio::time::sleep(LISTEN_INTERVAL).await;
        outcome = retry().await;
    }
}
