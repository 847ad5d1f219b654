//! Where the programs are: ours, and those that `scripts/peers` installs.

use std::env;
use std::path::{Path, PathBuf};

/// `SWAMP_SIDECAR_BIN`, or else the binary of the build that made this executable.
pub fn product() -> PathBuf {
    if let Some(named) = env::var_os("SWAMP_SIDECAR_BIN") {
        return std::path::absolute(named).expect("SWAMP_SIDECAR_BIN is a path");
    }
    let this = env::current_exe().expect("the path of this executable");
    this.ancestors()
        .map(|dir| dir.join("swamp-sidecar"))
        .find(|path| path.is_file())
        .expect("swamp-sidecar is not built; build it, or set SWAMP_SIDECAR_BIN")
}

/// `SWAMP_SIDECAR_EXTENSION`, or else the library of the build that made this executable.
pub fn extension() -> PathBuf {
    if let Some(named) = env::var_os("SWAMP_SIDECAR_EXTENSION") {
        return std::path::absolute(named).expect("SWAMP_SIDECAR_EXTENSION is a path");
    }
    // Cargo rebuilds the one in `deps` with the tests, but not always the one above it.
    let name = format!("deps/liblitestream_vfs.{}", env::consts::DLL_EXTENSION);
    let this = env::current_exe().expect("the path of this executable");
    this.ancestors()
        .map(|dir| dir.join(&name))
        .find(|path| path.is_file())
        .expect("the extension is not built; build it, or set SWAMP_SIDECAR_EXTENSION")
}

/// A `python3` or `sqlite3` that can load extensions. A test that uses it is in `extension::`.
pub fn host(name: &str) -> PathBuf {
    installed(&format!("hosts/{name}"))
}

/// A Python that has the official MCP SDK.
pub fn mcp_python() -> PathBuf {
    installed("mcp/bin/python")
}

/// Litestream 0.5.17.
pub fn litestream() -> PathBuf {
    installed("python/bin/litestream")
}

/// Litestream 0.3.13.
pub fn litestream03() -> PathBuf {
    installed("litestream03/bin/litestream")
}

/// Litestream's VFS, a SQLite extension. It is installed only on Linux.
pub fn litestream_vfs() -> PathBuf {
    installed("vfs/litestream-vfs.so")
}

/// Litestream 0.5.10, from conda-forge. A test that uses it has `old_litestream` in its name.
pub fn old_litestream() -> PathBuf {
    installed("conda/bin/litestream")
}

/// From conda-forge. A test that uses it has `nodejs` in its name.
pub fn nodejs() -> PathBuf {
    installed("nodejs/bin/node")
}

/// From conda-forge, with `age-keygen` beside it. A test that uses it has `age_itself` in its name.
pub fn age() -> PathBuf {
    installed("age/bin/age")
}

/// Set by `scripts/test` on a machine that cannot install from conda-forge.
pub fn without_conda() -> bool {
    env::var_os("TESTKIT_WITHOUT_CONDA").is_some()
}

/// Set by `scripts/test` on a machine that cannot unpack Debian's packages.
pub fn without_debian() -> bool {
    env::var_os("TESTKIT_WITHOUT_DEBIAN").is_some()
}

/// OpenSSH's, from conda-forge. A test that uses it has `openssh` in its name.
pub fn ssh_keygen() -> PathBuf {
    installed("files/bin/ssh-keygen")
}

/// `PATH` for the programs under test: the caller's, then the tools that it lacked.
pub(crate) fn search_path() -> String {
    let [tools, age] = ["tools/bin", "age/bin"].map(|folder| cache().join(folder));
    format!("{}:{}:{}", env::var("PATH").unwrap_or_default(), tools.display(), age.display())
}

pub(crate) fn installed(name: &str) -> PathBuf {
    let path = cache().join(name);
    assert!(path.exists(), "{} is missing; run scripts/peers", path.display());
    path
}

fn cache() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("it is tests/testkit")
        .join(".cache")
}
