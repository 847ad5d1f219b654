//! Which key a server must show: `host-key`, else those in `known_hosts`, else the one first seen.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use aws_lc_rs::hmac;
use base::{Code, Context, Error, Result};
use russh::keys::ssh_key::known_hosts::{Entry, HostPatterns, Marker};
use russh::keys::{Algorithm, HashAlg, PublicKey, parse_public_key_base64};

use crate::variable;

pub const STATE_HOME: &str = "XDG_STATE_HOME";
const SYSTEM_FILE: &str = "/etc/ssh/ssh_known_hosts";

pub struct Expected {
    /// As `known_hosts` spells it.
    name: String,
    keys: Vec<PublicKey>,
    revoked: Vec<PublicKey>,
    /// The user trusts whom an authority has certified, so no key is taken on first sight.
    has_authority: bool,
    /// Where the keys are from, unless that is `host-key`.
    file: Option<PathBuf>,
}

/// Reads a line of a `.pub` or a `known_hosts` file.
pub fn parse(line: &str) -> Result<PublicKey> {
    // In a URL the plus signs of a key turn into spaces, unless they are escaped.
    let words: Vec<_> = line.trim().split([' ', '\t', '\n']).collect();
    let start = words.iter().position(|word| word.starts_with("AAAA")).unwrap_or(words.len());
    (start..words.len())
        .find_map(|end| parse_public_key_base64(&words[start..=end].join("+")).ok())
        .ok_or_else(|| Error::usage("host-key: must be a public key, such as ssh-ed25519 AAAA…"))
}

/// Ours, so that `ssh` trusts nothing because of us.
fn first_seen_file() -> Option<PathBuf> {
    let named = variable(STATE_HOME).map(PathBuf::from).filter(|path| path.is_absolute());
    let state = named.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
    Some(state.join("swamp-sidecar/known_hosts"))
}

impl Expected {
    pub fn of(host: &str, port: u16, pinned: Option<&str>) -> Result<Self> {
        let name = if port == 22 { host.into() } else { format!("[{host}]:{port}") };
        let keys = pinned.map(parse).into_iter().collect::<Result<_>>()?;
        let mut expected =
            Self { name, keys, revoked: Vec::new(), has_authority: false, file: None };
        let own = std::env::home_dir().map(|home| home.join(".ssh/known_hosts"));
        for file in [own, Some(SYSTEM_FILE.into()), first_seen_file()].into_iter().flatten() {
            expected.read(file)?;
        }
        Ok(expected)
    }

    /// Revocations count from every file, and keys from the first source that has any.
    fn read(&mut self, file: PathBuf) -> Result<()> {
        let takes_keys = self.keys.is_empty();
        let text = match fs::read(&file) {
            // A service's home may be out of its reach.
            Err(error) if is_out_of_reach(&error) && !file.exists() => return Ok(()),
            text => text.during(|| format!("cannot read {}", file.display()))?,
        };
        for line in String::from_utf8_lossy(&text).lines().filter(|line| !line.starts_with('#')) {
            let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
            let Ok(entry) = line.parse::<Entry>() else { continue };
            match entry.marker() {
                _ if !names(entry.host_patterns(), &self.name) => {}
                None => self.keys.extend(takes_keys.then(|| entry.public_key().clone())),
                Some(Marker::Revoked) => self.revoked.push(entry.public_key().clone()),
                Some(Marker::CertAuthority) => self.has_authority = true,
            }
        }
        if takes_keys {
            self.file = Some(file);
        }
        Ok(())
    }

    /// A server has several keys, and must be asked for one that we know.
    pub fn has_type(&self, algorithm: &Algorithm) -> bool {
        let is_rsa = |algorithm: &Algorithm| matches!(algorithm, Algorithm::Rsa { .. });
        let types = self.keys.iter().map(PublicKey::algorithm);
        types.into_iter().any(|known| known == *algorithm || (is_rsa(&known) && is_rsa(algorithm)))
    }

    pub fn check(&mut self, shown: &PublicKey) -> Result<()> {
        let is_among = |keys: &[PublicKey]| keys.iter().any(|it| it.key_data() == shown.key_data());
        let (name, print) = (self.name.clone(), shown.fingerprint(HashAlg::Sha256));
        let rejected = |why: &str| {
            Error::of(Code::HostKeyRejected, format!("the host key of {name}, {print}, {why}"))
        };
        let line = shown.to_openssh().map_err(Error::failed)?;
        if is_among(&self.revoked) {
            return Err(rejected("is revoked"));
        }
        if self.keys.is_empty() && self.has_authority {
            return Err(rejected("is unknown, and certificates are not supported")
                .with_hint(format!("if that is its key, set host-key to \"{line}\"")));
        }
        if self.keys.is_empty() {
            let file = first_seen_file().ok_or_else(|| io::Error::other("there is no home"));
            let file =
                file.and_then(|file| append(&file, &format!("{name} {line}\n")).map(|()| file));
            let file = file.map_err(|error| {
                rejected(&format!("is unknown, and cannot be remembered: {error}"))
                    .with_hint(format!("set host-key to \"{line}\", or {STATE_HOME} to a folder"))
            })?;
            tracing::warn!(
                "trusting the host key of {name} from now on: {print}, in {}",
                file.display()
            );
            self.keys.push(shown.clone());
        }
        if is_among(&self.keys) {
            return Ok(());
        }
        let (source, remedy) = match self.file.as_deref().map(Path::display) {
            Some(file) => (file.to_string(), format!("run ssh-keygen -R '{name}' -f '{file}'")),
            None => ("host-key".into(), format!("set host-key to \"{line}\"")),
        };
        Err(rejected(&format!("is not the one in {source}")).with_hint(format!(
            "this may be another server; if you know that its key has changed, {remedy}"
        )))
    }
}

fn is_out_of_reach(error: &io::Error) -> bool {
    use ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    matches!(error.kind(), NotFound | NotADirectory | PermissionDenied)
}

fn append(path: &Path, line: &str) -> io::Result<()> {
    fs::create_dir_all(base::paths::parent(path))?;
    let is_unended = fs::read(path).is_ok_and(|text| text.last().is_some_and(|&it| it != b'\n'));
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all([if is_unended { "\n" } else { "" }, line].concat().as_bytes())?;
    file.sync_all()
}

fn names(patterns: &HostPatterns, name: &str) -> bool {
    match patterns {
        HostPatterns::HashedName { salt, hash } => {
            let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, salt);
            hmac::verify(&key, name.as_bytes(), hash).is_ok()
        }
        HostPatterns::Patterns(patterns) => {
            let fits = |pattern: &str| fits(pattern.as_bytes(), name.as_bytes());
            patterns.iter().any(|pattern| fits(pattern))
                && !patterns.iter().filter_map(|pattern| pattern.strip_prefix('!')).any(fits)
        }
    }
}

/// Only `*` and `?` are special. Brackets are part of a name with a port.
fn fits(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern, name) {
        ([b'*', rest @ ..], _) => (0..=name.len()).any(|taken| fits(rest, &name[taken..])),
        ([wanted, pattern @ ..], [found, name @ ..]) => {
            (*wanted == b'?' || wanted.eq_ignore_ascii_case(found)) && fits(pattern, name)
        }
        _ => pattern.is_empty() && name.is_empty(),
    }
}
