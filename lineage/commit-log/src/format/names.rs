//! The model types, namespaces and data names that swamp accepts.

use base::{Error, Result, printable};

/// swamp has folders of these names in a checkout, and never shows a namespace that has one.
const RESERVED_NAMESPACES: &str = "audit audit-wal auto-definitions bundles cache config data \
    datastore-bundles definitions definitions-evaluated deno deno-cache files inputs \
    inputs-evaluated litestream log logs managed-config-lockfile-unpublished outputs pre-v3-records \
    pulled-extensions report-bundles repos resources secrets source start telemetry vault \
    vault-bundles webhook-bundles workflow-runs workflows workflows-evaluated workspaces";

const NAMESPACE_BYTES_MAX: usize = 64;

/// Whether text can stand as one part of a record key or an object key.
pub fn is_segment(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.bytes().any(|c| matches!(c, b'/' | b'\\' | 0))
}

/// A model type as swamp stores it: `AWS::EC2::VPC` becomes `aws/ec2/vpc`. It may be empty.
pub fn normalize_type(text: &str) -> String {
    // JavaScript's white space differs from Unicode's in these two characters.
    let is_space = |c: char| c == '\u{feff}' || c.is_whitespace() && c != '\u{85}';
    let text = text.to_lowercase().replace("::", "/");
    let parts = text.split(|c| c == '/' || c == '.' || is_space(c));
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
}

/// Why swamp cannot use a namespace, if so. The usual one is empty.
pub fn namespace_flaw(namespace: &str) -> Option<&'static str> {
    let is_plain = namespace.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    if !is_plain
        || namespace.len() > NAMESPACE_BYTES_MAX
        || namespace.trim_matches('-') != namespace
    {
        return Some("a namespace is up to 64 of a-z, 0-9 and -, with no - at either end");
    }
    RESERVED_NAMESPACES.split(' ').any(|name| name == namespace).then_some("swamp reserves it")
}

/// The namespace itself if swamp accepts it, or else a similar one that it does.
pub fn usable_namespace(namespace: &str) -> String {
    if namespace_flaw(namespace).is_none() {
        return namespace.into();
    }
    let plain = namespace.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    match plain[..plain.len().min(NAMESPACE_BYTES_MAX)].trim_matches('-') {
        "" => "repaired".into(),
        reserved if namespace_flaw(reserved).is_some() => format!("{reserved}-1"),
        usable => usable.into(),
    }
}

/// swamp keeps a file of this name beside the folders of a name's versions.
pub fn is_reserved_name(name: &str) -> bool {
    name.eq_ignore_ascii_case("latest")
}

/// Checks a name for a new version. swamp makes a directory of it in every checkout.
pub fn check_name(name: &str) -> Result<()> {
    let is_plain = is_segment(name) && !name.contains("..") && printable(name) == name;
    if is_plain && name.len() <= 255 && !is_reserved_name(name) {
        return Ok(());
    }
    Err(Error::usage(format!("\"{}\" is not a data name", printable(name))).with_hint(
        "use 1 to 255 bytes with no /, \\, .. or control character, and not . or latest alone",
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_type_is_normalized_as_swamp_does_it() {
        for (typed, stored) in [
            ("AWS::EC2::VPC", "aws/ec2/vpc"),
            (" Microsoft.Compute \t VM/ ", "microsoft/compute/vm"),
            ("//@Acme//a:b", "@acme/a:b"),
            ("a:::b", "a/:b"),
            ("CAFÉ\u{feff}x\u{85}", "café/x\u{85}"),
            (":: ..", ""),
        ] {
            assert_eq!(normalize_type(typed), stored);
        }
    }

    #[test]
    fn a_namespace_that_swamp_refuses_has_a_usable_neighbour() {
        let long = "a".repeat(65);
        for (namespace, usable) in [
            ("", ""),
            ("team-2", "team-2"),
            ("Team_A", "team-a"),
            ("-a-", "a"),
            ("_default", "default"),
            ("workflow-runs", "workflow-runs-1"),
            ("é", "repaired"),
            (&long, &long[1..]),
        ] {
            assert_eq!(usable_namespace(namespace), usable);
            assert_eq!(namespace_flaw(namespace).is_none(), namespace == usable);
        }
    }

    proptest! {
        #[test]
        fn what_is_made_usable_stays_so(text in r"[aA:./ _Σİ-]{0,80}") {
            let normalized = normalize_type(&text);
            prop_assert_eq!(normalize_type(&normalized), normalized);
            prop_assert_eq!(namespace_flaw(&usable_namespace(&text)), None);
        }
    }
}
