//! One of each storage server for this whole process, started on first use and ended with it.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::group::Group;
use crate::peers::{installed, ssh_keygen};
use crate::{Cmd, Daemon, http, wait_for};

pub const ACCESS_KEY: &str = "testkey";
pub const SECRET_KEY: &str = "testsecret";
pub const REGION: &str = "us-east-1";

/// Somebody else can take a free port before the server binds it.
const START_ATTEMPTS: usize = 3;

/// In place of a path and a status: it is ready when it takes connections.
const LISTENING: (&str, u16) = ("", 0);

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

/// In base64, as an account's key must be.
pub const AZURE_KEY: &str = "dGVzdHNlY3JldA==";

/// Its one account is named `ACCESS_KEY`.
pub(crate) fn azurite() -> SocketAddr {
    static SERVER: OnceLock<Server> = OnceLock::new();
    shared(&SERVER, LISTENING, |group, address| {
        Cmd::new(group, crate::peers::nodejs())
            .arg(installed("azurite/node_modules/azurite/dist/src/blob/main.js"))
            .args(["--blobHost", "127.0.0.1", "--blobPort", &address.port().to_string()])
            .args(["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"])
            .arg("--silent")
            .env("AZURITE_ACCOUNTS", format!("{ACCESS_KEY}:{AZURE_KEY}"))
    })
}

/// The folder with the SFTP servers' keys, `ed25519` and `ecdsa`, and those that may log in, `user`
/// and `user-rsa`. Each has its `.pub`.
pub fn ssh_keys() -> &'static Path {
    static KEYS: OnceLock<Group> = OnceLock::new();
    let generate = || {
        let group = Group::new();
        let ed = "ed25519";
        for (name, kind) in
            [(ed, ed), ("ecdsa", "ecdsa"), ("user", ed), ("user-rsa", "rsa -b 2048")]
        {
            let command = Cmd::new(&group, ssh_keygen()).args(["-q", "-N", "", "-f", name, "-t"]);
            command.args(kind.split(' ')).ok();
        }
        group
    };
    KEYS.get_or_init(generate).dir()
}

/// A server of files, and the local folder that it serves.
fn of_files(
    server: &OnceLock<Server>,
    command: impl Fn(&Group, SocketAddr, &Path) -> Cmd,
) -> (SocketAddr, PathBuf) {
    let root = |group: &Group| group.dir().join("files");
    let address = shared(server, LISTENING, |group, address| {
        std::fs::create_dir(root(group)).expect("a folder to serve");
        command(group, address, &root(group))
    });
    (address, root(&server.get().expect("it has started").group))
}

/// OpenSSH's `sftp-server`. `sshd` needs accounts, so a short SSH server stands before it.
pub(crate) fn openssh() -> (SocketAddr, PathBuf) {
    static SERVER: OnceLock<Server> = OnceLock::new();
    of_files(&SERVER, |group, address, root| {
        Cmd::new(group, installed("paramiko/bin/python"))
            .args(["-c", include_str!("ssh_server.py"), &address.port().to_string(), SECRET_KEY])
            .args([ssh_keys(), &installed("files/libexec/sftp-server"), root])
    })
}

fn rclone(group: &Group, protocol: &str, address: SocketAddr, root: &Path) -> Cmd {
    Cmd::new(group, installed("files/bin/rclone"))
        .args(["serve", protocol, "--addr", &address.to_string()])
        .args(["--user", ACCESS_KEY, "--pass", SECRET_KEY])
        .arg(root)
}

pub(crate) fn rclone_sftp() -> (SocketAddr, PathBuf) {
    static SERVER: OnceLock<Server> = OnceLock::new();
    of_files(&SERVER, |group, address, root| {
        rclone(group, "sftp", address, root).arg("--key").arg(ssh_keys().join("ed25519"))
    })
}

pub(crate) fn rclone_webdav() -> (SocketAddr, PathBuf) {
    static SERVER: OnceLock<Server> = OnceLock::new();
    of_files(&SERVER, |group, address, root| rclone(group, "webdav", address, root))
}

/// With Digest authentication.
pub(crate) fn apache() -> (SocketAddr, PathBuf) {
    static SERVER: OnceLock<Server> = OnceLock::new();
    of_files(&SERVER, |group, address, root| {
        let (dir, modules) = (group.dir().display(), installed("debian/usr/lib/apache2/modules"));
        let load = |name| format!("LoadModule {name}_module {}/mod_{name}.so\n", modules.display());
        let names = "mpm_event authn_core authn_file authz_core authz_user auth_digest dav dav_fs";
        // Started by root, it works as nobody.
        let config = names.split(' ').map(load).collect::<String>()
            + &format!(
                "ServerName localhost\nListen {address}\nUser #65534\nGroup #65534\n\
                 PidFile {dir}/pid\nDefaultRuntimeDir {dir}\nErrorLog {dir}/errors\n\
                 DocumentRoot {root:?}\nDavLockDB {dir}/locks\n\
                 <Directory {root:?}>\nDav On\nAuthType Digest\nAuthName test\n\
                 AuthUserFile {dir}/users\nRequire valid-user\n</Directory>\n"
            );
        std::fs::write(group.dir().join("httpd.conf"), config).expect("Apache's config");
        // The MD5 of the user, the realm and the password.
        let users = format!("{ACCESS_KEY}:test:118970cfd3ad0dbdf2b3f67f6d8758b3\n");
        std::fs::write(group.dir().join("users"), users).expect("Apache's users");
        [group.dir(), root].into_iter().for_each(open_to_all);
        let libraries = format!("debian/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        Cmd::new(group, installed("debian/usr/sbin/apache2"))
            .args(["-d", &dir.to_string(), "-f", "httpd.conf", "-DFOREGROUND"])
            .env("LD_LIBRARY_PATH", installed(&libraries))
    })
}

pub(crate) fn open_to_all(folder: &Path) {
    std::fs::set_permissions(folder, PermissionsExt::from_mode(0o777)).expect("our own folder");
}

/// From Debian. A test that uses it has `nats` in its name.
pub fn nats_server() -> PathBuf {
    installed("debian/usr/sbin/nats-server")
}

/// It asks for no login, since Litestream's commands cannot give one.
pub(crate) fn nats() -> SocketAddr {
    static SERVER: OnceLock<Server> = OnceLock::new();
    shared(&SERVER, LISTENING, |group, address| {
        Cmd::new(group, nats_server()).args([
            "-a",
            "127.0.0.1",
            "-p",
            &address.port().to_string(),
            "-js",
            "-sd",
            "data",
        ])
    })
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
            let healthy = match health {
                LISTENING => TcpStream::connect(address).is_ok() && daemon.is_running(),
                (path, status) => http::request(address, "GET", path, &[], b"")
                    .is_ok_and(|reply| reply.status == status),
            };
            (healthy || !daemon.is_running()).then_some(healthy)
        });
        if healthy {
            return Server { address, _daemon: daemon, group };
        }
        log = daemon.log();
    }
    panic!("the server does not start:\n{log}");
}
