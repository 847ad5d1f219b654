//! YAML as a tree that keeps each key's line and each scalar's text.
//!
//! A scalar has no type until a setting asks for one, so a bucket named `007` or `no` stays text.

use std::collections::BTreeMap;
use std::rc::Rc;

use base::{Error, Result};
use granit_parser::{Event, Parser, ScalarStyle};

use super::warnings::Warnings;

const DEPTH_MAX: usize = 32;
/// The most values that aliases may stand for in all, since each level of them can multiply.
const ALIASED_VALUES_MAX: usize = 1_000_000;

pub type Map = BTreeMap<Rc<str>, Field>;

#[derive(Clone, Debug)]
pub enum Node {
    Null,
    Scalar(Rc<str>),
    List(Rc<[Field]>),
    Map(Rc<Map>),
}

/// A value, with the line of its key or of its list item.
#[derive(Clone, Debug)]
pub struct Field {
    pub line: usize,
    pub node: Node,
}

/// A list or a map whose end has not come yet.
struct Open {
    line: usize,
    anchor: usize,
    values_before: usize,
    items: Vec<Field>,
}

fn mistake(line: usize, what: impl std::fmt::Display) -> Error {
    Error::usage(format!("yaml: line {line}: {what}"))
}

pub fn parse(text: &str, warnings: &Warnings) -> Result<Node> {
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: BTreeMap<usize, (Node, usize)> = BTreeMap::new();
    let mut document = Node::Null;
    let (mut values, mut aliased) = (0, 0);
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| mistake(error.marker().line(), error.info()))?;
        let line = span.start.line();
        let (field, anchor, values_before) = match event {
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                if open.len() == DEPTH_MAX {
                    return Err(mistake(line, "nested too deeply"));
                }
                open.push(Open { line, anchor: anchor_id, values_before: values, items: vec![] });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open { line, anchor, values_before, items }) = open.pop() else { break };
                let is_map = matches!(event, Event::MappingEnd { .. });
                let node = if is_map { map(&items, warnings)? } else { Node::List(items.into()) };
                (Field { line, node }, anchor, values_before)
            }
            Event::Scalar { value, style, anchor_id, .. } => {
                let is_null = matches!(style, ScalarStyle::Plain { .. })
                    && matches!(&*value, "" | "~" | "null" | "Null" | "NULL");
                let node = if is_null { Node::Null } else { Node::Scalar(value.into()) };
                (Field { line, node }, anchor_id, values)
            }
            Event::Alias { anchor_id, .. } => {
                let (node, size) = anchors
                    .get(&anchor_id)
                    .ok_or_else(|| mistake(line, "an anchor contains itself"))?;
                (values, aliased) = (values + size, aliased + size);
                if aliased > ALIASED_VALUES_MAX {
                    return Err(mistake(line, "aliases stand for too many values"));
                }
                (Field { line, node: node.clone() }, 0, values)
            }
            _ => continue,
        };
        values += 1;
        if anchor != 0 {
            anchors.insert(anchor, (field.node.clone(), values - values_before));
        }
        match (open.last_mut(), &document, &field.node) {
            (Some(parent), ..) => parent.items.push(field),
            (None, _, Node::Null) => {}
            (None, Node::Null, _) => document = field.node,
            (None, ..) => return Err(mistake(field.line, "a second document; remove the `---`")),
        }
    }
    Ok(document)
}

/// Keys and values in turn. What comes later wins, and that goes for `<<` too. YAML says otherwise,
/// but Litestream reads it so, and a config must go on naming the replica that it has named.
fn map(items: &[Field], warnings: &Warnings) -> Result<Node> {
    let mut map = Map::new();
    for [key, value] in items.as_chunks().0 {
        let Node::Scalar(name) = &key.node else {
            return Err(mistake(key.line, "a key must be text"));
        };
        if &**name != "<<" {
            map.insert(name.clone(), Field { line: key.line, node: value.node.clone() });
            continue;
        }
        let sources = match &value.node {
            Node::List(sources) => sources,
            _ => std::slice::from_ref(value),
        };
        let mut merged = Map::new();
        for source in sources.iter().rev() {
            let Node::Map(source) = &source.node else {
                return Err(mistake(key.line, "`<<` takes a map or a list of maps"));
            };
            merged.extend(Map::clone(source));
        }
        for (name, field) in merged {
            if let Some(lost) = map.insert(name.clone(), field) {
                let by = key.line;
                warnings.add(lost.line, format!("{name}: the `<<` on line {by} overrides it"));
            }
        }
    }
    Ok(Node::Map(map.into()))
}
