//! What `PROPFIND` asks, and its answer.

use base::Result;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::failure;
use crate::objects::time_in;

pub const QUESTION: &str = r#"<?xml version="1.0" encoding="utf-8"?><propfind xmlns="DAV:"><prop><resourcetype/><getcontentlength/><getlastmodified/></prop></propfind>"#;

pub struct Resource {
    pub name: String,
    /// The number of names in its path.
    pub depth: usize,
    /// `None` for a collection.
    pub size: Option<u64>,
    pub time: Timestamp,
}

#[derive(Deserialize)]
struct MultiStatus {
    response: Vec<Response>,
}

#[derive(Deserialize)]
struct Response {
    href: String,
    #[serde(default)]
    status: String,
    #[serde(default)]
    propstat: Vec<PropStat>,
}

#[derive(Deserialize)]
struct PropStat {
    prop: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Properties {
    resourcetype: ResourceType,
    getcontentlength: String,
    getlastmodified: String,
}

#[derive(Default, Deserialize)]
struct ResourceType {
    collection: Option<IgnoredAny>,
}

pub fn parse(xml: &[u8]) -> Result<Vec<Resource>> {
    let all: MultiStatus =
        quick_xml::de::from_reader(xml).map_err(|error| failure::not_speaking("WebDAV", error))?;
    let is_there = |it: &Response| !it.status.contains(" 404");
    all.response.into_iter().filter(is_there).map(resource).collect()
}

fn resource(Response { href, propstat, .. }: Response) -> Result<Resource> {
    let names: Vec<_> = href.trim().split('/').filter(|name| !name.is_empty()).collect();
    let name = percent_decode_str(names.last().unwrap_or(&"")).decode_utf8_lossy().into();
    let all = || propstat.iter().map(|it| &it.prop);
    let size = all().find_map(|it| it.getcontentlength.trim().parse().ok());
    let size = match all().any(|it| it.resourcetype.collection.is_some()) {
        true => None,
        // To leave it out would be to say that it does not exist.
        false => Some(size.ok_or_else(|| {
            failure::unreachable(format!("the server gives no size for {href:?}"))
        })?),
    };
    let time = all().find_map(|it| time_in(&it.getlastmodified)).unwrap_or_default();
    Ok(Resource { name, depth: names.len(), size, time })
}
