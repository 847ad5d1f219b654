//! Short names for keys, which say whom an object is encrypted for.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use base::printable;

/// The header of each of our files has a stanza with this tag, whose arguments name the recipients.
/// age passes over a stanza that it does not know.
pub(super) const STANZA_TAG: &str = "swamp-sidecar-recipients";
pub(super) const MAGIC: &[u8] = b"age-encryption.org/";

/// The starts of some public keys: enough to tell them apart, and too little to encrypt for them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyNames(pub BTreeSet<String>);

impl KeyNames {
    /// Whom the object that begins so is for. `None` if it is plain, and empty if another program
    /// encrypted it.
    pub fn in_header(start: &[u8]) -> Option<Self> {
        let lines = start.strip_prefix(MAGIC)?.split(|&byte| byte == b'\n');
        let mut stanzas = (lines.take_while(|line| !line.starts_with(b"---")))
            .filter_map(|line| str::from_utf8(line).ok()?.strip_prefix("-> "));
        let names = stanzas.find_map(|stanza| stanza.strip_prefix(STANZA_TAG)).unwrap_or_default();
        Some(Self(names.split_whitespace().map(String::from).collect()))
    }

    pub fn overlap(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }
}

impl Display for KeyNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.iter().map(|name| format!("{}…", printable(name))).collect();
        f.write_str(&if names.is_empty() { "an unnamed key".into() } else { names.join(" and ") })
    }
}
