//! The hosts of `s3://` URLs that say more than a bucket's name.

use base::{Error, Result};

pub struct Host {
    pub bucket: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

/// The host of a URL, from what follows `s3://`, and the path that is left.
pub fn split(text: &str) -> Result<(Host, &str)> {
    let slash_after = |start: usize| text[start..].find('/').map_or(text.len(), |at| start + at);
    if !text.starts_with("arn:") {
        let (host, path) = text.split_at(slash_after(0));
        return Ok((named(host), path));
    }
    let invalid = || Error::usage("expected s3://arn:aws:s3:REGION:ACCOUNT:accesspoint/NAME/PATH");
    let (owner, rest) = text.split_once(":accesspoint/").ok_or_else(invalid)?;
    let (arn, path) = text.split_at(slash_after(text.len() - rest.len()));
    let region = owner.split(':').nth(3).filter(|name| !name.is_empty() && !arn.ends_with('/'));
    let region = Some(region.ok_or_else(invalid)?.into());
    Ok((Host { bucket: arn.into(), endpoint: None, region }, path))
}

fn named(host: &str) -> Host {
    let at = |bucket: &str, endpoint: Option<String>, region: Option<&str>| Host {
        bucket: bucket.into(),
        endpoint,
        region: region.map(String::from),
    };
    let hosted = |bucket: &str, region| {
        at(bucket, Some(format!("https://{}", &host[bucket.len() + 1..])), region)
    };
    let before = |suffix, separator| {
        host.strip_suffix(suffix)?.rsplit_once(separator).filter(|(_, region)| !region.is_empty())
    };
    if let Some(bucket) = host.strip_suffix(".s3.amazonaws.com") {
        at(bucket, None, None)
    } else if let Some((bucket, region)) = before(".amazonaws.com", ".s3.") {
        at(bucket, None, region.rsplit('.').find(|label| !label.is_empty()))
    } else if let Some(bucket) = host.strip_suffix(".s3.filebase.com") {
        hosted(bucket, None)
    } else if let Some((bucket, region)) = before(".digitaloceanspaces.com", ".")
        .or_else(|| before(".backblazeb2.com", ".s3."))
        .or_else(|| before(".scw.cloud", ".s3."))
    {
        hosted(bucket, Some(region))
    } else if let Some((bucket, server)) = host.split_once('.')
        && server.contains(':')
        && !server.contains(".com")
        && host.parse::<std::net::SocketAddr>().is_err()
    {
        at(bucket, Some(format!("http://{server}")), Some("us-east-1"))
    } else {
        at(host, None, None)
    }
}
