//! The partition keys, namespaces, data names and record keys that swamp can use.

use super::Verdict;
use super::json::is_uuid;

const RESERVED_NAMESPACES: &str = "audit audit-wal auto-definitions bundles cache config data \
    datastore-bundles definitions definitions-evaluated deno deno-cache files inputs \
    inputs-evaluated litestream log logs managed-config-lockfile-unpublished outputs \
    pre-v3-records pulled-extensions report-bundles repos resources secrets source start \
    telemetry vault vault-bundles webhook-bundles workflow-runs workflows workflows-evaluated \
    workspaces";

pub struct Model {
    pub r#type: String,
    pub id: String,
}

impl Model {
    pub fn record_key(&self, name: &str, file: &str) -> String {
        format!("data/{}/{}/{name}/{file}", self.r#type, self.id)
    }
}

/// Returns the model, if the partition is a model's.
pub fn partition_key(key: &str) -> Verdict<Option<Model>> {
    let refusal = || format!("the partition key {key} does not parse");
    let (kind, rest) = key.split_once("--").filter(|_| key.len() <= 1024).ok_or_else(refusal)?;
    let before_id = rest.rsplit_once("--").filter(|(_, id)| is_uuid(id));
    let parses = match (kind, before_id) {
        ("model", Some((r#type, id))) => {
            let r#type = decode(r#type).filter(|it| *it == normalised(it)).ok_or_else(refusal)?;
            return Ok(Some(Model { r#type, id: id.into() }));
        }
        ("run", Some((workflow, _))) => is_uuid(workflow),
        ("definition", _) => is_uuid(rest),
        ("config", _) => match rest.split_once("--") {
            Some(("model" | "workflow" | "vault", name)) => decode(name).is_some(),
            _ => rest == "lockfile--upstream_extensions",
        },
        _ => false,
    };
    ensure!(parses, "{}", refusal());
    Ok(None)
}

fn normalised(r#type: &str) -> String {
    let lower = r#type.to_lowercase().replace("::", "/");
    let words = lower.split(|it: char| it.is_whitespace() || it == '.' || it == '/');
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("/")
}

/// Undoes the percent-encoding, if it is the one spelling that swamp gives the result.
fn decode(encoded: &str) -> Option<String> {
    let mut pieces = encoded.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, plain) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(plain.bytes());
    }
    let spell = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"-_.!~*'()@".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let is_canonical = bytes.iter().map(spell).collect::<String>() == encoded;
    String::from_utf8(bytes).ok().filter(|text| is_canonical && !text.is_empty())
}

pub fn namespace(name: &str) -> Verdict {
    let is_usable = name.len() <= 64
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && name.trim_matches('-') == name
        && RESERVED_NAMESPACES.split_whitespace().all(|reserved| reserved != name);
    ensure!(is_usable, "swamp cannot use the namespace {name:?}");
    Ok(())
}

pub fn data_name(name: &str) -> Verdict {
    let parses = !name.is_empty() && !name.contains("..") && !name.contains(['/', '\\', '\0']);
    ensure!(parses, "{name:?} is no data name");
    Ok(())
}

pub fn record_key(key: &str) -> Verdict {
    let parses = key.encode_utf16().count() <= 4096
        && !key.contains(['\\', '\0'])
        && key.split('/').all(|segment| !["", ".", ".."].contains(&segment));
    ensure!(parses, "{key:?} is no record key");
    Ok(())
}
