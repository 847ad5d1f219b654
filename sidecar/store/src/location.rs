//! Where a store is, and how to reach it.

use std::ffi::OsString;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use base::clock::SystemClock;
use base::{Error, Result, Secret, printable, redact};
use percent_encoding::{percent_decode_str, percent_encode};
use serde_json::Value;

use crate::backend::Place;
use crate::counted::counted;
use crate::keyed::with_keys;
use crate::names::{ESCAPED, absolute, clean, endpoint_url, is_private, key_prefix};
use crate::retry::{RetryPolicy, retrying};
use crate::setting::{Setting, Slot};
use crate::spellings::{Spelling, Spellings, list_each};
use crate::{Backend, Entry, FEATURES, Keys, Naming, Settings, SharedStore};

const FORMS: &str = "use a folder's path, or a URL such as s3://bucket/prefix; the other schemes are \
                     file, gs, abs, sftp, webdav, webdavs, nats and oss";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    settings: Settings,
    bucket: String,
    path: PathBuf,
    like: Option<PathBuf>,
    keys: Keys,
    /// For a replica of Litestream's commands, whose path may not be spelled as `path` is.
    typed: Option<Typed>,
}

/// The arguments of [`Driver::spellings`](crate::backend::Driver::spellings).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Typed {
    path: Option<String>,
    below: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Dialect {
    Datastore,
    Litestream,
}

/// Equal for locations that are likely to be slow or down together.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Service(Backend, Option<String>, [Option<String>; 3]);

impl Location {
    pub fn folder(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), ..Self::blank(Backend::File) }
    }

    fn blank(backend: Backend) -> Self {
        let settings = backend.default_settings();
        let (bucket, path, keys) = (String::new(), PathBuf::new(), Keys::of_process().clone());
        Self { settings, bucket, path, like: None, keys, typed: None }
    }

    /// A replica from the `bucket` and `path` of a config. It is not yet validated.
    pub fn in_bucket(backend: Backend, bucket: String, path: &str) -> Self {
        let blank = Self::blank(backend);
        let path = blank.settings.driver().configured_path(path);
        let typed = Some(Typed { path: Some(path.clone()), ..Typed::default() });
        Self { bucket, path: path.trim_matches('/').into(), typed, ..blank }
    }

    /// Gives it this bucket if its URL named none.
    pub fn or_bucket(self, bucket: String) -> Self {
        if self.bucket.is_empty() { Self { bucket, ..self } } else { self }
    }

    /// The back end of a replica `type`, or of a URL's scheme.
    pub fn backend_named(name: &str) -> Result<Backend> {
        // Litestream 0.3's spelling.
        let name = if name == "gcs" { "gs" } else { name };
        let optional = FEATURES.iter().find(|(_, schemes)| schemes.contains(&name));
        let wanted = optional.map_or(name, |(_, schemes)| schemes[0]);
        let known = Backend::ALL.iter().copied().find(|backend| backend.name() == wanted);
        known.ok_or_else(|| match optional {
            Some((feature, _)) => Error::usage(format!(
                "replica type {name:?} is not in this build; it needs the cargo feature {feature:?}"
            )),
            None => Error::usage(format!("unknown replica type in config: {name:?}")),
        })
    }

    /// `user:password@host/path`, or scp's `user@host:path`, must not be printed or become a folder.
    pub fn refuse_bare_login(text: &str) -> Result<()> {
        let first = text.split('/').next().unwrap_or_default();
        if first.contains(':') && text.contains('@') && !text.contains(":/") {
            return Err(Error::usage("the replica URL has a login, but no scheme")
                .with_hint("start it with one such as sftp://, or with ./ if it names a folder"));
        }
        Ok(())
    }

    /// Reads the URL or the folder of a datastore.
    pub fn parse(text: &str) -> Result<Self> {
        let location = Self::parse_as(text, Dialect::Datastore)?;
        location.validate().map(|()| location)
    }

    /// Reads a replica URL so that it names the objects that it names for Litestream. A config
    /// may still add to it, so it is not yet validated.
    pub fn parse_replica(text: &str) -> Result<Self> {
        Self::parse_as(text, Dialect::Litestream)
    }

    fn parse_as(text: &str, dialect: Dialect) -> Result<Self> {
        let is_scheme = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
        let Some((scheme, rest)) = text.trim().split_once("://").filter(|url| is_scheme(url.0))
        else {
            refuse_secrets(text)?;
            return plain_path(text).map(Self::folder);
        };
        let scheme = scheme.to_ascii_lowercase();
        let backend = Self::backend_named(&scheme).map_err(|error| error.with_hint(FORMS))?;
        let mut location = Self::blank(backend);
        let rest = location.take_login(rest)?;
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        refuse_secrets(&format!("{scheme}://{place}"))?;
        let typed =
            |path| (dialect == Dialect::Litestream).then(|| Typed { path, ..Typed::default() });
        if !backend.capabilities().remote {
            let folder = Self::folder(file_url(place, dialect)?);
            return Ok(Self { typed: typed(Some(place.into())), ..folder });
        }
        let (bucket, path) = location.settings.driver_mut().split_url(&scheme, place)?;
        let decoded = percent_decode_str(path).decode_utf8();
        let decoded = decoded.map_err(|_| Error::usage("the replica URL's path is not UTF-8"))?;
        let tidy = clean(&decoded);
        location.typed = typed((!path.is_empty()).then(|| tidy.clone()));
        (location.bucket, location.path) = (bucket, tidy.into());
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            // An unset variable leaves an empty value.
            if value.is_empty() || location.set_parameter(&name, &value)? {
                continue;
            }
            // A misspelt `endpoint` would reach another service, but Litestream ignores it.
            let message = format!("unknown parameter \"{}\" in the replica URL", printable(&name));
            match dialect {
                Dialect::Datastore => return Err(Error::usage(message)),
                Dialect::Litestream => tracing::warn!("{message}"),
            }
        }
        Ok(location)
    }

    /// Takes `user:password@` from what follows a URL's `://`, if the back end has a use for it.
    fn take_login<'a>(&mut self, text: &'a str) -> Result<&'a str> {
        let keys = self.settings.driver().login_keys();
        if keys.is_empty() {
            return Ok(text);
        }
        let (authority, after) = text.split_at(text.find(['/', '?']).unwrap_or(text.len()));
        // Half of a password would otherwise be taken for a host or a path, and be printed.
        let (path, query) = after.split_once('?').unwrap_or((after, ""));
        let first_name = query.split('=').next().unwrap_or_default();
        if authority.contains(':') && (path.contains('@') || first_name.contains('@')) {
            return Err(Error::usage("cannot tell where the password in the replica URL ends")
                .with_hint("write / as %2F and ? as %3F in a password, and @ as %40 in a path"));
        }
        let Some((login, _)) = authority.rsplit_once('@') else { return Ok(text) };
        let parts: Vec<_> = login.splitn(2, ':').collect();
        if parts.len() > keys.len() {
            return Ok(text);
        }
        for (key, part) in keys.iter().zip(parts).filter(|(_, part)| !part.is_empty()) {
            self.set(key, &percent_decode_str(part).decode_utf8_lossy())?;
        }
        Ok(&text[login.len() + 1..])
    }

    /// Sets what a config's key would, if the back end has such a setting.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let setting = self.settings().into_iter().find(|setting| setting.key == key);
        setting.map_or(Ok(()), |mut setting| setting.set(key, value))
    }

    /// Sets what a URL's parameter would. False if the back end has no such setting.
    pub fn set_parameter(&mut self, name: &str, value: &str) -> Result<bool> {
        let mut settings = self.settings();
        let Some(setting) = settings.iter_mut().find(|it| it.is_called(name)) else {
            return Ok(false);
        };
        let is_plain_http = setting.key == "endpoint"
            && is_private(&endpoint_url(value)?)
            && !value.contains("://");
        let scheme = if is_plain_http { "http://" } else { "" };
        // No key has a space: these were plus signs that nobody escaped.
        let is_key = matches!(setting.slot, Slot::Secret(_));
        let value = if is_key { value.replace(' ', "+") } else { value.into() };
        setting.set(name, &format!("{scheme}{value}")).map(|()| true)
    }

    pub fn settings(&mut self) -> Vec<Setting<'_>> {
        self.settings.driver_mut().settings()
    }

    /// The settings that have a value, without any credential.
    pub fn public_settings(&self) -> Vec<(&'static str, Value)> {
        let public = |setting: &Setting| Some((setting.key, setting.public_value()?));
        self.clone().settings().iter().filter_map(public).collect()
    }

    /// The value of a setting that is text.
    pub fn text(&self, key: &str) -> Option<String> {
        let (_, value) = self.public_settings().into_iter().find(|(name, _)| *name == key)?;
        value.as_str().map(String::from)
    }

    /// The key of each setting that is a secret, and its value.
    pub fn secrets(&self) -> Vec<(&'static str, Option<Secret>)> {
        let secret = |setting: Setting| match setting.slot {
            Slot::Secret(value) => Some((setting.key, value.take())),
            _ => None,
        };
        self.clone().settings().into_iter().filter_map(secret).collect()
    }

    pub fn backend(&self) -> Backend {
        self.settings.backend()
    }

    /// Empty where there are no buckets.
    pub fn bucket(&self) -> &str {
        &self.bucket
    }

    /// The folder's path, or the prefix in the bucket with no slash at either end.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path, if this is a folder.
    pub fn local_path(&self) -> Option<&Path> {
        (!self.backend().capabilities().remote).then_some(&self.path)
    }

    pub fn service(&self) -> Service {
        let settings = ["endpoint", "region", "account-name"].map(|key| self.text(key));
        Service(self.backend(), self.settings.driver().origin(""), settings)
    }

    /// Its URL, up to the path.
    fn origin(&self) -> String {
        let plain = || format!("{}://{}", self.backend().name(), self.bucket);
        self.settings.driver().origin(&self.bucket).unwrap_or_else(plain)
    }

    /// The same bucket and settings at exactly this path, as for a datastore.
    pub fn with_path(&self, path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), typed: None, ..self.clone() }
    }

    /// The location of a relative path beneath this one.
    pub fn join(&self, below: &str) -> Self {
        let path = match self.local_path() {
            Some(folder) => folder.join(below.trim_matches('/')),
            None => clean(&format!("{}/{below}", self.path.display())).into(),
        };
        let typed = self
            .typed
            .clone()
            .map(|typed| Typed { below: clean(&format!("{}/{below}", typed.below)), ..typed });
        Self { path, typed, ..self.clone() }
    }

    /// Makes the files of a folder no more readable than `database`. A bucket has its own rules.
    pub fn like(self, database: impl AsRef<Path>) -> Self {
        Self { like: Some(database.as_ref().into()), ..self }
    }

    /// They start as [those of the process](Keys::use_for_process).
    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    /// Adds identities. Recipients replace those that it had.
    pub fn with_keys(self, keys: Keys) -> Self {
        Self { keys: keys.or(&self.keys), ..self }
    }

    /// Refuses settings that cannot work, and names them.
    pub fn validate(&self) -> Result<()> {
        let (name, naming) = (self.backend().name(), self.backend().capabilities().naming);
        match self.local_path() {
            Some(path) if path.as_os_str().is_empty() => {
                Err(Error::usage(format!("{name} replica path required")))
            }
            None if self.bucket.is_empty() && naming != Naming::Path => {
                Err(Error::usage(format!("bucket required for {name} replica")))
            }
            _ => {
                RetryPolicy::check_environment().and(self.settings.driver().validate(&self.bucket))
            }
        }
    }

    /// A URL that parses back to this location, without its credentials.
    pub fn url(&self) -> String {
        let escape = |bytes: &[u8]| percent_encode(bytes, ESCAPED).to_string();
        let absolute = self.local_path().and_then(|path| std::path::absolute(path).ok());
        let path = escape(absolute.as_ref().unwrap_or(&self.path).as_os_str().as_encoded_bytes());
        let slash = if absolute.is_some() { "" } else { "/" };
        let parameter = |(key, value): (&str, Value)| {
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            format!("{}={}", camel_case(key), escape(text.as_bytes()).replace("%3A", ":"))
        };
        let mut query: Vec<String> = self.public_settings().into_iter().map(parameter).collect();
        query.sort();
        let mark = if query.is_empty() { "" } else { "?" };
        format!("{}{slash}{path}{mark}{}", self.origin(), query.join("&"))
    }

    /// Makes no request. Stores that are reached the same way share connections and credentials.
    ///
    /// A folder has no deadlines and no retries, whatever the policy.
    pub fn open(&self, policy: RetryPolicy) -> SharedStore {
        with_keys(Spellings::join(self.open_each(self.roots(), policy), false), self.keys.clone())
    }

    /// For reading by a URL, which cannot name a bucket path with a slash at either end as a config
    /// can. If there is nothing at this location, a replica at such a path is read.
    pub fn open_or_nearby(&self, policy: RetryPolicy) -> SharedStore {
        let (mut roots, path) = (self.roots(), self.path.display());
        let is_exact = self.local_path().is_none() && roots.iter().all(|root| *root == roots[0]);
        for typed in [format!("/{path}"), format!("{path}/")].iter().filter(|_| is_exact) {
            roots.extend(self.settings.driver().spellings(Some(typed), ""));
        }
        with_keys(Spellings::join(self.open_each(roots, policy), is_exact), self.keys.clone())
    }

    /// Every object beneath this location, in any spelling of its path. The keys are as [`Self::join`]
    /// takes them.
    pub async fn list_beneath(&self, policy: RetryPolicy) -> Result<Vec<Entry>> {
        let parent = |root: &OsString| {
            let root = root.as_encoded_bytes();
            let root = root.strip_suffix(b"/").unwrap_or(root).strip_suffix(b"x")?;
            Some(base::sys::fs::os_str(root).to_owned())
        };
        let roots = self.join("x").roots().iter().filter_map(parent).collect();
        let mut entries = list_each(&self.open_each(roots, policy)).await?;
        if self.typed.is_some() && self.local_path().is_some() {
            entries.iter_mut().for_each(|entry| crate::folder::url::unescape(&mut entry.key));
        }
        Ok(entries)
    }

    fn roots(&self) -> Vec<OsString> {
        match (&self.typed, self.local_path()) {
            (Some(typed), _) => {
                self.settings.driver().spellings(typed.path.as_deref(), &typed.below)
            }
            (None, Some(folder)) => vec![folder.into()],
            (None, None) => vec![key_prefix(&self.path.to_string_lossy())],
        }
    }

    fn open_each(&self, roots: Vec<OsString>, policy: RetryPolicy) -> Vec<Spelling> {
        let open = |root: &OsString| {
            let place = Place { bucket: &self.bucket, root, like: self.like.as_deref() };
            let mut store = counted(self.settings.driver().open(place, policy));
            if store.capabilities().remote {
                store = retrying(store, policy, SystemClock::shared());
            }
            Spelling { name: self.with_path(root).to_string(), store }
        };
        let distinct = roots.iter().enumerate().filter(|&(at, root)| !roots[..at].contains(root));
        distinct.map(|(_, root)| open(root)).collect()
    }
}

/// The path, or the bucket and prefix, safe to print.
impl Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.local_path().is_none() {
            write!(f, "{}/", printable(&self.origin()))?;
        }
        f.write_str(&printable(&self.path.to_string_lossy()))
    }
}

/// A secret that became part of a bucket's name or a path would be printed, and stored as a name.
fn refuse_secrets(place: &str) -> Result<()> {
    if redact(place) == place {
        return Ok(());
    }
    Err(Error::usage("a replica URL must not hold credentials in its host or path")
        .with_hint("give them in the environment or in the config file; parameters follow a ?"))
}

fn camel_case(key: &str) -> String {
    let mut words = key.split('-');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |name, word| name + &word[..1].to_ascii_uppercase() + &word[1..])
}

fn plain_path(text: &str) -> Result<PathBuf> {
    if text.is_empty() {
        return Err(Error::usage("the replica URL is empty").with_hint(FORMS));
    }
    // A mistyped URL must not quietly become a local folder.
    if let Some((scheme, _)) = text.trim().to_ascii_lowercase().split_once([':', '/'])
        && (text.contains(':') || text.contains("//"))
        && (Location::backend_named(scheme).is_ok()
            || FEATURES.iter().any(|(_, schemes)| schemes.contains(&scheme))
            || matches!(scheme, "http" | "https"))
    {
        return Err(Error::usage(format!("invalid replica URL: \"{scheme}\" needs :// after it"))
            .with_hint("put ./ before the path if it does name a folder"));
    }
    Location::refuse_bare_login(text)?;
    absolute(text)
}

fn file_url(place: &str, dialect: Dialect) -> Result<PathBuf> {
    if place.is_empty() {
        return Err(Error::usage("file replica path required").with_hint(FORMS));
    }
    if dialect == Dialect::Datastore && place.starts_with(['.', '~']) {
        return Err(Error::usage("a file:// URL holds an absolute path")
            .with_hint("give a relative folder as a plain path"));
    }
    // For a datastore, as in a plain path, `..` is the system's to resolve: it may follow a symlink.
    let path = if dialect == Dialect::Datastore { place.into() } else { clean(place) };
    Ok(Path::new("/").join(crate::folder::url::decode(&path)).components().collect())
}
