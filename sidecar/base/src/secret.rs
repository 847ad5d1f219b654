//! Keys, passwords and tokens, kept out of everything that is printed or recorded.

use std::fmt::{self, Debug};

const HIDDEN: &str = "REDACTED";
const AGE_SECRET: &str = "AGE-SECRET-KEY-";
/// A URL parameter holds a secret if its name, in lower case, contains one of these.
const SECRET_WORDS: [&str; 7] =
    ["key", "secret", "passw", "token", "signature", "credential", "auth"];

/// A value that has no `Display` and no `Serialize`, and whose `Debug` shows nothing of it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret<T = String>(T);

impl<T> Secret<T> {
    pub fn new(value: impl Into<T>) -> Self {
        Self(value.into())
    }

    /// For the code that sends the secret to its service.
    pub fn expose(&self) -> &T {
        &self.0
    }
}

impl<T> Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}

/// The text without any secret age key, and without the passwords and secret parameters of any URL.
///
/// It is for what the user typed, which may be a malformed URL, or one that was taken for a path.
pub fn redact(text: &str) -> String {
    let word = |word: &str| {
        // Closing quotes and punctuation belong to the sentence around the URL.
        let url = word.trim_end_matches(|c: char| c.is_whitespace() || "\"'`:,;)".contains(c));
        let safe = without_parameters(url);
        let mut pieces = safe.split_inclusive(":/");
        let scheme = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(scheme, |safe, piece| safe + &without_user(piece)) + &word[url.len()..]
    };
    without_age_keys(text).split_inclusive(char::is_whitespace).map(word).collect()
}

fn without_age_keys(text: &str) -> String {
    let (mut safe, mut done) = (String::new(), 0);
    for (at, _) in text.to_ascii_uppercase().match_indices(AGE_SECRET) {
        let start = at + AGE_SECRET.len();
        let rest =
            text[start..].trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '-');
        if start > done && rest.len() < text.len() - start {
            safe.extend([&text[done..start], HIDDEN]);
            done = text.len() - rest.len();
        }
    }
    safe + &text[done..]
}

fn without_parameters(url: &str) -> String {
    let Some(start) = url.find(['?', '&']) else { return url.into() };
    let parameter = |parameter: &str| match parameter.split_once('=') {
        Some((name, value)) if holds_secret(&name.to_ascii_lowercase(), value) => {
            format!("{name}={HIDDEN}{}", &value[value.trim_end_matches(['?', '&']).len()..])
        }
        _ => parameter.into(),
    };
    let query: String = url[start..].split_inclusive(['?', '&']).map(parameter).collect();
    format!("{}{query}", &url[..start])
}

fn holds_secret(name: &str, value: &str) -> bool {
    let is_named = SECRET_WORDS.iter().any(|word| name.contains(word)) && !name.ends_with("id");
    // `%40` is the `@` after the password of an escaped endpoint.
    is_named || name == "sig" || value.contains("%40")
}

/// `text` starts after the `:/` of a URL, which as a path has lost its second slash.
fn without_user(text: &str) -> String {
    let (slash, rest) = text.strip_prefix('/').map_or(("", text), |rest| ("/", rest));
    let host = rest.split(['/', '?']).next().unwrap_or_default();
    // A password may hold a slash, so that `user:pass` looks like `host:port`.
    let is_address = |(name, port): (&str, &str)| {
        port.parse::<u16>().is_ok() && (name.contains('.') || name == "localhost")
    };
    let has_password = host.rsplit_once(':').is_some_and(|pair| !is_address(pair));
    match if has_password { rest } else { host }.rfind('@') {
        Some(at) => format!("{slash}{HIDDEN}{}", &rest[at..]),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_go_and_the_rest_stays() {
        for text in [
            "s3://b/p?region=r&sse-customer-key=@@&concurrency=2",
            "open \"s3://b/p?sseCustomerKey=@@\": no",
            "/cwd/s3:/b/p?endpoint=h?SSE_CUSTOMER_KEY=@@",
            "s3://b/p&secret-access-key=@@",
            "abs://c/p?sv=1&sig=@@",
        ] {
            assert_eq!(redact(&text.replace("@@", "a+/b==")), text.replace("@@", HIDDEN));
        }
        let keys = "é 'AGE-SECRET-KEY-@@', /cwd/age-secret-key-@@ starts AGE-SECRET-KEY-";
        assert_eq!(redact(&keys.replace("@@", "PQ-1QX7")), keys.replace("@@", HIDDEN));
        for text in ["sftp://@@@h:22/p", "/cwd/s3:/@@@b/p", "s3://b/p?endpoint=http://@@@h"] {
            for user in ["token", "id:pass", "id:pa/ss", "id:12/ss", "id:p@ss"] {
                assert_eq!(redact(&text.replacen("@@", user, 1)), text.replacen("@@", HIDDEN, 1));
            }
        }
        assert!(!redact("s3://b?endpoint=http%3A%2F%2Fid%3Apass%40h").contains("pass"));
        for plain in [
            "s3://b/a@b?endpoint=http://127.0.0.1:9000/c@d&sse-kms-key-id=k&signPayload=false",
            "file:///srv/me@home: what?  key=value é\n",
        ] {
            assert_eq!(redact(plain), plain);
        }
        assert_eq!(format!("{:?}", Some(Secret::<String>::new("x"))), "Some(REDACTED)");
    }
}
