//! Has the linker keep the code of each optional part together. `cold-code.ld` says why.

use std::env::var;

const SCRIPT: &str = "cold-code.ld";

fn main() {
    println!("cargo::rerun-if-changed={SCRIPT}");
    let is = |name, value| var(name).unwrap_or_default() == value;
    // Some other linkers, such as mold, cannot read the script.
    let has_usual_linker = is("RUSTC_LINKER", "") && is("CARGO_ENCODED_RUSTFLAGS", "");
    if is("PROFILE", "release") && is("CARGO_CFG_TARGET_OS", "linux") && has_usual_linker {
        let root = var("CARGO_MANIFEST_DIR").expect("Cargo sets it");
        println!("cargo::rustc-link-arg-bins=-T{root}/{SCRIPT}");
    }
}
