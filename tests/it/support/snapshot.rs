//! Comparing output with a file of the repository.

use std::fs;
use std::path::Path;

#[track_caller]
pub fn assert_snapshot(file: &str, actual: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        fs::write(&path, actual).unwrap();
    }
    let expected = fs::read_to_string(&path).unwrap();
    let change = expected.lines().zip(actual.lines()).find(|(old, new)| old != new);
    assert!(
        expected == actual,
        "{file} is out of date, first at {change:#?}\n\
         run this test with `UPDATE_SNAPSHOTS=1`, and read the diff"
    );
}
