//! One of each storage server for this whole process, started on first use and ended with it.

use std::net::{SocketAddr, TcpListener};
use std::sync::OnceLock;

use crate::group::Group;
use crate::peers::installed;
use crate::{Cmd, Daemon, http, wait_for};

pub const ACCESS_KEY: &str = "testkey";
pub const SECRET_KEY: &str = "testsecret";
pub const REGION: &str = "us-east-1";

/// Somebody else can take a free port before the server binds it.
const START_ATTEMPTS: usize = 3;

struct Server {
    address: SocketAddr,
    _daemon: Daemon,
    group: Group,
}

pub(crate) fn minio() -> SocketAddr {
    static SERVER: OnceLock<Server> = OnceLock::new();
    shared(&SERVER, ("/minio/health/cluster", 200), |group, address| {
        Cmd::new(group, installed("conda/bin/minio"))
            .args(["server", "--address", &address.to_string(), "--certs-dir", "certs", "data"])
            .envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
            .envs([
                ("MINIO_UPDATE", "off"),
                ("MINIO_BROWSER", "off"),
                ("MINIO_SCANNER_SPEED", "slowest"),
            ])
    })
}

pub(crate) fn ministack() -> SocketAddr {
    static SERVER: OnceLock<Server> = OnceLock::new();
    // Left to itself it binds every interface, opens more ports and tidies up Docker containers.
    shared(&SERVER, ("/_ministack/health", 200), |group, address| {
        Cmd::new(group, installed("python/bin/ministack"))
            .envs([("BIND_HOST", "127.0.0.1"), ("GATEWAY_PORT", &address.port().to_string())])
            .envs([("SERVICES", "s3"), ("IOT_MTLS_ENABLED", "0"), ("SFTP_ENABLED", "0")])
            .env("DOCKER_HOST", format!("unix://{}/none.sock", group.dir().display()))
    })
}

pub(crate) fn gcs() -> SocketAddr {
    static SERVER: OnceLock<Server> = OnceLock::new();
    // A public host without a port also matches requests that came through a proxy.
    shared(&SERVER, ("/_internal/healthcheck", 200), |group, address| {
        Cmd::new(group, installed("python/fake-gcs-server"))
            .args(["-scheme", "http", "-host", "127.0.0.1", "-port", &address.port().to_string()])
            .args(["-public-host", "127.0.0.1", "-external-url", &format!("http://{address}")])
            .args(["-backend", "memory", "-log-level", "error"])
    })
}

/// Garage takes only keys of this form.
pub(crate) const GARAGE_KEYS: [&str; 2] = [
    "GK000000000000000000000000",
    "0000000000000000000000000000000000000000000000000000000000000000",
];

pub(crate) fn garage() -> SocketAddr {
    static SERVER: OnceLock<Server> = OnceLock::new();
    let [id, secret] = GARAGE_KEYS;
    let garage = |group: &Group| {
        Cmd::new(group, installed("garage/bin/garage")).arg("-c").arg(group.dir().join("g.toml"))
    };
    let set_up = || {
        let server = start(("/", 403), |group, address| {
            let (dir, rpc) = (group.dir().display(), free_address());
            let config = format!(
                "metadata_dir = '{dir}/meta'\ndata_dir = '{dir}/data'\ndb_engine = 'sqlite'\n\
                 replication_factor = 1\nrpc_bind_addr = '{rpc}'\nrpc_public_addr = '{rpc}'\n\
                 rpc_secret = '{secret}'\n\
                 [s3_api]\ns3_region = '{REGION}'\napi_bind_addr = '{address}'\n"
            );
            std::fs::write(group.dir().join("g.toml"), config).expect("Garage's config");
            garage(group).arg("server")
        });
        let run = |line: &str| garage(&server.group).args(line.split(' ')).ok().stdout;
        let node = run("node id -q");
        run(&format!("layout assign -z z -c 1G {}", node.split('@').next().expect("an id")));
        run("layout apply --version 1");
        run(&format!("key import --yes {id} {secret}"));
        run(&format!("key allow --create-bucket {id}"));
        server
    };
    SERVER.get_or_init(set_up).address
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").and_then(|port| port.local_addr()).expect("a free port")
}

/// `health` is a path, and the status that it has once the server is ready.
fn shared(
    server: &OnceLock<Server>,
    health: (&str, u16),
    command: impl Fn(&Group, SocketAddr) -> Cmd,
) -> SocketAddr {
    server.get_or_init(|| start(health, command)).address
}

fn start(health: (&str, u16), command: impl Fn(&Group, SocketAddr) -> Cmd) -> Server {
    let mut log = String::new();
    for _ in 0..START_ATTEMPTS {
        let group = Group::new();
        let address = free_address();
        let mut daemon =
            command(&group, address).env("HOME", group.dir()).env("TMPDIR", group.dir()).spawn();
        let healthy = wait_for("the server to start", || {
            let healthy = http::request(address, "GET", health.0, &[], b"")
                .is_ok_and(|reply| reply.status == health.1);
            (healthy || !daemon.is_running()).then_some(healthy)
        });
        if healthy {
            return Server { address, _daemon: daemon, group };
        }
        log = daemon.log();
    }
    panic!("the server does not start:\n{log}");
}
