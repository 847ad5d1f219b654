//! Runs the checks of the `bad_input` tests under libFuzzer. A target is named after its parser.

#[path = "../it/bad_input/parsers.rs"]
mod parsers;

use std::fs;
use std::path::Path;

use parsers::{PARSERS, Parser};

#[macro_export]
macro_rules! target {
    () => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::seed_corpus(env!("CARGO_BIN_NAME")),
            |input: &[u8]| $crate::check(env!("CARGO_BIN_NAME"), input)
        );
    };
}

fn parser(name: &str) -> Parser {
    PARSERS.into_iter().find(|parser| parser.name == name).expect("a parser of this name")
}

pub fn check(name: &str, input: &[u8]) {
    (parser(name).check)(input);
}

/// Puts the parser's samples where `cargo fuzz run` is about to look for its corpus.
pub fn seed_corpus(name: &str) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
    fs::create_dir_all(&corpus).expect("create the corpus");
    for (number, sample) in (parser(name).samples)().iter().enumerate() {
        fs::write(corpus.join(format!("sample-{number}")), sample).expect("write a sample");
    }
}
