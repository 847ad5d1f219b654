//! Has the linker keep the code of each optional part together. `cold-code.ld` says why.

use std::env::var;
use std::process::{Command, Stdio};
use std::{fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=cold-code.ld");
    let argument = format!("-T{}/cold-code.ld", setting("CARGO_MANIFEST_DIR"));
    let is_wanted = setting("PROFILE") == "release" && setting("CARGO_CFG_TARGET_OS") == "linux";
    if is_wanted && links_with(&argument)? {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    Ok(())
}

fn setting(name: &str) -> String {
    var(name).unwrap_or_default()
}

/// Some linkers, such as gold and mold, cannot read the script.
fn links_with(argument: &str) -> io::Result<bool> {
    let (folder, flags) = (setting("OUT_DIR"), setting("CARGO_ENCODED_RUSTFLAGS"));
    let program = format!("{folder}/empty.rs");
    fs::write(&program, "fn main() {}")?;
    let mut rustc = Command::new(setting("RUSTC"));
    rustc.args([&program, "--out-dir", &folder, "--target", &setting("TARGET")]);
    rustc.args(flags.split_terminator('\x1f')).arg(format!("-Clink-arg={argument}"));
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    Ok(rustc.stderr(Stdio::null()).status()?.success())
}
