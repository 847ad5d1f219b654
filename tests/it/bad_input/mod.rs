//! Every parser of ours on seeded mutations of good input. `scripts/fuzz` runs the same checks
//! under libFuzzer.

mod parsers;

use std::panic::catch_unwind;

use fastrand::Rng;
use parsers::{PARSERS, Parser};

const MUTANTS_PER_SAMPLE: u64 = 1500;

/// What tends to sit at the edge of a rule, in text and in binary.
const TOKENS: [&[u8]; 20] = [
    b"0",
    b"-1",
    b"9007199254740992",
    b"18446744073709551615",
    b"1e999",
    b"null",
    b"\"\"",
    b"[]",
    b"/",
    b"..",
    b":",
    b"%",
    b"?",
    b"\n",
    b" ",
    b"\\u0000",
    b"\xc3\xa9",
    b"\0\0\0\0",
    b"\x7f\xff\xff\xff",
    b"\xff\xff\xff\xff",
];

fn mutate(input: &mut Vec<u8>, random: &mut Rng) {
    let start = random.usize(..=input.len());
    let end = input.len().min(start + random.usize(..12));
    let token = TOKENS[random.usize(..TOKENS.len())];
    match random.u8(..8) {
        0 => input.truncate(start),
        1 => drop(input.drain(start..end)),
        2 => drop(input.splice(start..start, input[start..end].to_vec())),
        3 => drop(input.splice(start..start, token.to_vec())),
        4 | 5 => input[start..].iter_mut().zip(token).for_each(|(byte, new)| *byte = *new),
        _ => input[start..].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.u8(..8)),
    }
}

#[test]
fn every_parser_reads_a_mutant_consistently_or_refuses_it() {
    let mut failures = Vec::new();
    for Parser { name, samples, check } in PARSERS {
        let mut refused = 0;
        for sample in samples() {
            assert!(check(&sample), "{name} refuses its sample {}", sample.escape_ascii());
            for seed in 0..MUTANTS_PER_SAMPLE {
                let (mut random, mut mutant) = (Rng::with_seed(seed), sample.clone());
                (0..random.u8(1..4)).for_each(|_| mutate(&mut mutant, &mut random));
                match catch_unwind(|| check(&mutant)) {
                    Ok(accepted) => refused += u64::from(!accepted),
                    Err(_) => {
                        failures.push(format!("{name}, seed {seed}: {}", mutant.escape_ascii()))
                    }
                }
            }
        }
        assert!(refused > 0, "{name} accepts anything");
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_parser_has_a_fuzz_target() {
    let manifest = include_str!("../../fuzz/Cargo.toml");
    for Parser { name, .. } in PARSERS {
        assert!(manifest.contains(&format!("path = \"targets/{name}.rs\"")), "{name}");
    }
}
