//! Reading keys as people keep them. No message repeats what was read, since it may be a secret.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use base::{Context, Error, Result, printable};

use super::Keys;
use super::keys::{Identity, Recipient};

const FILE_BYTES_MAX: u64 = 1 << 20;
const SECRET_START: &str = "AGE-SECRET-KEY-";
/// A run of letters and digits as long as this, in what should be a path, may be part of a key.
const KEY_LIKE_CHARS: usize = 40;

/// Which half of a key pair a text should hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyText {
    Identities,
    Recipients,
}

impl KeyText {
    /// One key or several, among blank lines and `#` comments.
    pub fn parse(self, text: &str) -> Result<Keys> {
        let mut keys = Keys::default();
        let text = text.replace("\r\n", "\n");
        for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
            for word in words(line) {
                let added = match self {
                    Self::Identities => {
                        Identity::parse(word).map(|it| keys.identities.push(it.into()))
                    }
                    Self::Recipients => {
                        Recipient::parse(word).map(|it| keys.recipients.push(it.into()))
                    }
                };
                if added.is_none() {
                    let is_one_line = !text.trim().contains('\n');
                    let place = if is_one_line { "it".into() } else { format!("line {number}") };
                    return Err(Error::usage(format!("{place} {}", self.flaw(word))));
                }
            }
        }
        match keys.is_empty() {
            true if Self::has_secret(&text) => {
                Err(Error::usage("its key is in a comment; were its line breaks lost?"))
            }
            true => Err(Error::usage("it holds no key")),
            false => Ok(keys),
        }
    }

    /// The file may be a pipe, and may be in UTF-16, as PowerShell writes it.
    pub fn read(self, path: &Path) -> Result<Keys> {
        let name = path.to_string_lossy();
        if Self::has_secret(&name) {
            return Err(Error::usage("a secret key was given where the path of a file belongs"));
        }
        let mut runs = name.split(|c: char| !c.is_ascii_alphanumeric());
        let may_be_key = runs.any(|run| run.len() >= KEY_LIKE_CHARS) && !path.exists();
        let shown = if may_be_key { "the key file".into() } else { printable(&name) };
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|it| it.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes));
        read.map_err(|error| Error::usage(format!("cannot read {shown}: {error}")))?;
        if bytes.len() as u64 > FILE_BYTES_MAX {
            return Err(Error::usage(format!("{shown} is too large for a file of keys")));
        }
        self.parse(&encoding_rs::UTF_8.decode(&bytes).0).during(|| shown)
    }

    /// Whether a setting that takes keys or a path has keys in it.
    pub fn is_inline(text: &str) -> bool {
        let is_public = |word: &str| starts(word, "age1") && !word.contains(['/', '.']);
        Self::has_secret(text) || text.trim_start().starts_with('#') || words(text).any(is_public)
    }

    pub fn has_secret(text: &str) -> bool {
        text.to_ascii_uppercase().contains(SECRET_START)
    }

    fn flaw(self, word: &str) -> &'static str {
        match self {
            Self::Recipients if Self::has_secret(word) => {
                "is a secret key, and a recipient is the public one, which `age-keygen -y` prints"
            }
            Self::Identities if starts(word, "age1") => {
                "is a public key, and an identity is the secret one, which starts AGE-SECRET-KEY-"
            }
            _ if starts(word, "age-encryption.org") || starts(word, "-----BEGIN") => {
                "begins an encrypted file or an SSH key, and only a plain age key is supported"
            }
            _ if starts(word, "ssh-") || starts(word, "AGE-PLUGIN-") => {
                "is an SSH or plugin key, which is not supported; make one with age-keygen"
            }
            _ if starts(word, "age1") || starts(word, SECRET_START) => {
                "is not a valid key: it is cut short, mistyped, or a plugin's"
            }
            Self::Identities => "is not an age identity, which starts AGE-SECRET-KEY-",
            Self::Recipients => "is not an age recipient, which starts age1",
        }
    }
}

/// What a line has before its comment, without the quotes that an environment file leaves in.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let is_space = |c: char| c.is_whitespace() || matches!(c, ',' | '"' | '\'' | '\u{feff}');
    line.split('#').next().unwrap_or_default().split(is_space).filter(|word| !word.is_empty())
}

fn starts(word: &str, start: &str) -> bool {
    word.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start))
}
