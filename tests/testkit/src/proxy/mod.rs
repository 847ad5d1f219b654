//! An HTTP proxy in front of one server, which counts, delays and breaks what passes through it.

mod pipe;
mod relay;
mod rule;
mod steps;
mod traffic;

use std::collections::BTreeMap;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rule::Armed;
pub use rule::{Fault, Rule, When};
pub use steps::STEP;
use steps::Steps;
pub use traffic::{Request, Traffic};

use crate::{Sandbox, wait_for};

pub struct Proxy {
    shared: Arc<Shared>,
    port: Mutex<Port>,
}

enum Port {
    /// The thread ends with the connection that woke it.
    Listening(JoinHandle<TcpStream>),
    /// Connections are refused. One that stays open keeps the port from being given to another.
    Closed { _ends: Option<[TcpStream; 2]> },
}

struct Shared {
    upstream: SocketAddr,
    address: SocketAddr,
    serve: fn(&Shared, &TcpStream) -> std::io::Result<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    down: bool,
    /// How often the open connections have been silenced.
    silencings: usize,
    latency: Duration,
    steps: Option<Arc<Steps>>,
    rules: Vec<Arc<Armed>>,
    clients: BTreeMap<SocketAddr, Arc<TcpStream>>,
    traffic: Traffic,
}

impl Proxy {
    pub fn start(upstream: SocketAddr) -> Self {
        Self::start_with(upstream, relay::serve)
    }

    /// For a protocol other than HTTP. It knows of no requests, so no rule applies.
    pub fn start_tcp(upstream: SocketAddr) -> Self {
        Self::start_with(upstream, pipe::serve)
    }

    fn start_with(
        upstream: SocketAddr,
        serve: fn(&Shared, &TcpStream) -> std::io::Result<()>,
    ) -> Self {
        assert!(upstream.ip().is_loopback(), "{upstream} is not on loopback");
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let address = listener.local_addr().expect("the proxy's address");
        let shared = Arc::new(Shared { upstream, address, serve, state: Mutex::default() });
        Self { port: Mutex::new(listen(&shared, listener)), shared }
    }

    pub fn address(&self) -> SocketAddr {
        self.shared.address
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address())
    }

    /// Adds `latency` to each exchange, and twice that to each new connection.
    pub fn set_latency(&self, latency: Duration) {
        self.shared.state().latency = latency;
    }

    /// The traffic of `work`, timed by a clock on which a round trip takes [`STEP`] and nothing
    /// else takes any time. The clients' command lines must name a path in `sandbox`. Only on Linux.
    pub fn in_steps(&self, sandbox: &Sandbox, work: impl FnOnce()) -> Traffic {
        let steps = Steps::start(self.shared.thread_name(), sandbox.dir().display().to_string());
        {
            let mut state = self.shared.state();
            (state.latency, state.steps) = (STEP, Some(steps.clone()));
            state.traffic = Traffic::default();
        }
        work();
        let mut state = self.shared.state();
        (state.latency, state.steps) = (Duration::ZERO, None);
        steps.stop();
        std::mem::take(&mut state.traffic)
    }

    /// The oldest rule that picks a request decides its fate.
    pub fn rule(&self, when: When, fault: Fault) -> Rule {
        let armed = Arc::new(Armed::new(when, fault));
        self.shared.state().rules.push(armed.clone());
        Rule(armed)
    }

    /// Everything since the start, or since `take_traffic`.
    pub fn traffic(&self) -> Traffic {
        self.shared.state().traffic.clone()
    }

    /// The same, and counts from nothing again.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.shared.state().traffic)
    }

    /// Closes every open connection, in whatever state it is.
    pub fn cut_connections(&self) {
        for client in self.shared.state().clients.values() {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    /// Leaves the open connections open, and passes nothing more on them. Only for `start_tcp`.
    pub fn silence_connections(&self) {
        self.shared.state().silencings += 1;
    }

    /// Closes every connection and refuses new ones, until `up`.
    pub fn down(&self) {
        let mut port = self.port.lock().unwrap();
        if std::mem::replace(&mut self.shared.state().down, true) {
            return;
        }
        // This is refused if a client's connection has already woken the thread.
        let ours = TcpStream::connect(self.address());
        if let Port::Listening(thread) = std::mem::replace(&mut *port, Port::Closed { _ends: None })
        {
            let accepted = thread.join().expect("the proxy's listener");
            let is_ours = |ours: &TcpStream| ours.local_addr().ok() == accepted.peer_addr().ok();
            *port = Port::Closed { _ends: ours.ok().filter(is_ours).map(|ours| [ours, accepted]) };
        }
        self.cut_connections();
    }

    pub fn up(&self) {
        let mut port = self.port.lock().unwrap();
        if std::mem::replace(&mut self.shared.state().down, false) {
            let listener = wait_for("the proxy's port", || TcpListener::bind(self.address()).ok());
            *port = listen(&self.shared, listener);
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.down();
        if thread::panicking() {
            let requests = self.traffic().requests;
            eprintln!(
                "--- the proxy's last requests\n{:#?}",
                &requests[requests.len().saturating_sub(30)..]
            );
        }
    }
}

fn listen(shared: &Arc<Shared>, listener: TcpListener) -> Port {
    let shared = shared.clone();
    // The threads that it starts inherit the name.
    let thread = thread::Builder::new().name(shared.thread_name());
    let accept = move || {
        loop {
            let Ok((client, peer)) = listener.accept() else { continue };
            let mut state = shared.state();
            if state.down {
                return client;
            }
            let client = Arc::new(client);
            state.traffic.connections += 1;
            state.clients.insert(peer, client.clone());
            let shared = shared.clone();
            thread::spawn(move || {
                // Either side may hang up at any time; the other then sees the same.
                let _ = (shared.serve)(&shared, &client);
                shared.state().clients.remove(&peer);
            });
        }
    };
    Port::Listening(thread.spawn(accept).expect("a thread"))
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn thread_name(&self) -> String {
        format!("proxy-{}", self.address.port())
    }

    fn clock(&self) -> Clock {
        let state = self.state();
        Clock { latency: state.latency, steps: state.steps.clone() }
    }

    /// Records the request, and finds its rule.
    fn admit(&self, request: &Request) -> Option<Arc<Armed>> {
        let mut state = self.state();
        state.traffic.bytes_up += request.body_bytes;
        state.traffic.bytes_of_heads += request.head.len() as u64;
        state.traffic.requests.push(request.clone());
        state.rules.iter().find(|rule| rule.claims(request)).cloned()
    }

    fn answered(&self, request: &Request, status: u16) {
        let is_it = |logged: &&mut Request| {
            logged.arrived == request.arrived && logged.head == request.head
        };
        if let Some(logged) = self.state().traffic.requests.iter_mut().rfind(is_it) {
            logged.status = Some(status);
        }
    }
}

/// The real time, or that of the steps.
struct Clock {
    latency: Duration,
    steps: Option<Arc<Steps>>,
}

impl Clock {
    fn now(&self) -> Instant {
        self.steps.as_deref().map_or_else(Instant::now, Steps::now)
    }

    fn sleep_until(&self, end: Instant) {
        match &self.steps {
            Some(steps) => steps.sleep_until(end),
            None => thread::sleep(end.saturating_duration_since(Instant::now())),
        }
    }
}
