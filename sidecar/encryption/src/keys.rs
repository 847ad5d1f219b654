//! The identities that read a store, and the recipients that it is written for.

use std::fmt::{self, Debug};
use std::sync::{Arc, Mutex, OnceLock};

use age::{Encryptor, pq, x25519};
use base::{Code, Error, Result, Secret};

use super::KeyNames;

pub const IDENTITY_VAR: &str = "SWAMP_SIDECAR_AGE_IDENTITY";
pub const RECIPIENT_VAR: &str = "SWAMP_SIDECAR_AGE_RECIPIENT";
const NAME_CHARS: usize = 16;
const POST_QUANTUM: &str = "age1pq1";
/// With these many, a header stays below [`HEADER_BYTES_MAX`](super::HEADER_BYTES_MAX).
const RECIPIENTS_MAX: usize = 100;
const POST_QUANTUM_RECIPIENTS_MAX: usize = 16;

static NONE: Keys = Keys { identities: Vec::new(), recipients: Vec::new(), only_reading: 0 };
static OF_PROCESS: OnceLock<Keys> = OnceLock::new();

/// With none, content is stored plain.
#[derive(Clone, Default)]
pub struct Keys {
    pub(super) identities: Vec<Arc<Identity>>,
    /// Those that were given. Without any, the identities' own are used.
    pub(super) recipients: Vec<Arc<Recipient>>,
    /// How many of the last identities imply no recipient.
    only_reading: usize,
}

pub(super) struct Identity {
    pub key: Box<dyn age::Identity + Send + Sync>,
    text: Secret,
    public: Arc<Recipient>,
}

pub(super) struct Recipient {
    pub key: Box<dyn age::Recipient + Send + Sync>,
    pub text: String,
    /// The next file's header, made ahead for these recipients, of which this is the first.
    pub next_file: Mutex<Option<(Vec<String>, Encryptor)>>,
}

impl Identity {
    pub fn parse(word: &str) -> Option<Self> {
        let text = word.to_ascii_uppercase();
        let (public, key): (_, Box<dyn age::Identity + Send + Sync>) =
            match text.parse::<x25519::Identity>() {
                Ok(key) => (key.to_public().to_string(), Box::new(key)),
                Err(_) => {
                    let key = text.parse::<pq::Identity>().ok()?;
                    (key.to_public().to_string(), Box::new(key))
                }
            };
        Some(Self { key, text: Secret::new(text), public: Recipient::parse(&public)?.into() })
    }
}

impl Recipient {
    #[expect(deprecated, reason = "X25519 keys are what age-keygen makes, and Litestream 0.3 took")]
    pub fn parse(word: &str) -> Option<Self> {
        let text = word.to_ascii_lowercase();
        let key: Box<dyn age::Recipient + Send + Sync> = match text.parse::<x25519::Recipient>() {
            // A key of zeros has a valid checksum, but age panics on it.
            Ok(_) if text[4..].starts_with(&"q".repeat(52)) => return None,
            Ok(key) => Box::new(key),
            Err(_) => Box::new(text.parse::<pq::Recipient>().ok()?),
        };
        Some(Self { key, text, next_file: Mutex::default() })
    }
}

fn names<'a>(keys: impl IntoIterator<Item = &'a Arc<Recipient>>) -> KeyNames {
    KeyNames(keys.into_iter().map(|key| key.text[..NAME_CHARS].into()).collect())
}

impl Keys {
    pub fn none() -> &'static Self {
        &NONE
    }

    /// Gives every location of this process the keys from its command line and
    /// environment, so that none can be opened without them. Only the first call counts.
    pub fn use_for_process(self) {
        OF_PROCESS.get_or_init(|| self);
    }

    pub fn of_process() -> &'static Self {
        OF_PROCESS.get().unwrap_or(&NONE)
    }

    pub fn is_empty(&self) -> bool {
        self.identities.is_empty() && self.recipients.is_empty()
    }

    /// The keys of both, as they were read.
    pub fn and(mut self, more: Self) -> Self {
        self.identities.extend(more.identities);
        self.recipients.extend(more.recipients);
        self
    }

    /// The identities of both, and the recipients of `defaults` if these keys name none. If these
    /// have an identity, those of `defaults` only read.
    pub fn or(mut self, defaults: &Self) -> Self {
        self.only_reading += match self.identities.is_empty() {
            true => defaults.only_reading,
            false => defaults.identities.len(),
        };
        if self.recipients.is_empty() {
            self.recipients.clone_from(&defaults.recipients);
        }
        self.identities.extend(defaults.identities.iter().cloned());
        self
    }

    /// Whether recipients were given, and are not merely implied by the identities.
    pub fn has_own_recipients(&self) -> bool {
        !self.recipients.is_empty()
    }

    /// Sorted, and each once.
    pub(super) fn written_for(&self) -> Vec<&Arc<Recipient>> {
        let mut all: Vec<_> = match self.has_own_recipients() {
            true => self.recipients.iter().collect(),
            false => {
                self.identities.iter().rev().skip(self.only_reading).map(|it| &it.public).collect()
            }
        };
        all.sort_by_key(|key| &key.text);
        all.dedup_by_key(|key| &key.text);
        all
    }

    pub fn recipient_names(&self) -> KeyNames {
        names(self.written_for())
    }

    pub fn identity_names(&self) -> KeyNames {
        names(self.identities.iter().map(|identity| &identity.public))
    }

    /// One on each line, for the environment of another process.
    pub fn identity_lines(&self) -> Secret {
        let lines: Vec<_> = self.identities.iter().map(|key| key.text.expose().as_str()).collect();
        Secret::new(lines.join("\n"))
    }

    /// Those that are written for, one on each line.
    pub fn recipient_lines(&self) -> String {
        self.written_for().iter().map(|key| key.text.as_str()).collect::<Vec<_>>().join("\n")
    }

    /// Refuses keys that cannot encrypt, or could not read what they wrote.
    pub fn check_writable(&self) -> Result<()> {
        let all = self.written_for();
        let post_quantum = all.iter().filter(|key| key.text.starts_with(POST_QUANTUM)).count();
        let most = if post_quantum > 0 { POST_QUANTUM_RECIPIENTS_MAX } else { RECIPIENTS_MAX };
        let recipients = self.recipient_names();
        let (flaw, hint) = if ![0, all.len()].contains(&post_quantum) {
            let flaw = "age does not encrypt for post-quantum and classic recipients together";
            (flaw.into(), "name recipients of one kind with --age-recipient or age.recipients")
        } else if all.len() > most {
            (format!("there are {} recipients, and the limit is {most}", all.len()), "share keys")
        } else if !all.is_empty() && !recipients.overlap(&self.identity_names()) {
            let flaw = format!(
                "no identity belongs to a recipient ({recipients}), so this writer could not read \
                 what it wrote"
            );
            (flaw, "give the identity of one of them, with --age-identity or age.identities")
        } else {
            return Ok(());
        };
        Err(Error::of(Code::EncryptionKeysUnusable, flaw).with_hint(hint))
    }

    /// The error for `what`, which is encrypted for `names`, when no identity opens it.
    pub fn cannot_open(&self, what: &str, names: &KeyNames) -> Error {
        let message = format!("{what} is encrypted for {names}, and");
        if self.identities.is_empty() {
            return Error::of(Code::EncryptionKeyMissing, message + " no identity was given").with_hint(format!(
                "name the key's file with --age-identity, in {IDENTITY_VAR}, or in the config's \
                 age.identity-files"
            ));
        }
        let message = format!("{message} the wrong key was given ({})", self.identity_names());
        Error::of(Code::EncryptionKeyWrong, message).with_hint(
            "give the identity whose public key starts so; to change the key, give the old \
             identity beside the new until `encrypt` has run",
        )
    }
}

/// By the public keys.
impl PartialEq for Keys {
    fn eq(&self, other: &Self) -> bool {
        (self.identity_names(), self.recipient_lines())
            == (other.identity_names(), other.recipient_lines())
    }
}

impl Eq for Keys {}

impl Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Keys({:?} for {:?})", self.identity_names().0, self.recipient_names().0)
    }
}
