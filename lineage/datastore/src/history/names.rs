//! The keys under `_history/`. They say enough that listings alone order and expire the points.

use std::fmt::{self, Display};

use base::Txid;
use jiff::Timestamp;

use crate::Fence;
use crate::record::Head;

pub const POINTS: &str = "_history/points/";
pub const FILES: &str = "_history/files/";
pub const CHUNKS: &str = "_history/chunks/";
pub const TAGS: &str = "_history/tags/";
/// A few keys that every pass lists, so that none has to list the points.
pub const STATE: &str = "_history/state/";
pub const RETENTION: &str = "_history/state/retention.json";
const NOTE: &str = "_history/state/head_";
const TIP: &str = "_history/state/tip_";

/// Names a head, as `7-t42`, or as `7-t42-c120` in a commit log. Later heads have greater ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PointId {
    pub writer: Fence,
    pub txid: Txid,
    /// Of the head's mark.
    pub cursor: u64,
}

impl PointId {
    pub fn of(head: &Head) -> Self {
        Self { writer: head.writer_fence, txid: head.txid, cursor: head.mark.cursor }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (writer, rest) = text.split_once("-t")?;
        let (txid, cursor) = rest.split_once("-c").unwrap_or((rest, "0"));
        Some(Self {
            writer: writer.parse().ok()?,
            txid: Txid::new(txid.parse().ok()?)?,
            cursor: cursor.parse().ok()?,
        })
    }
}

impl Display for PointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-t{}", self.writer, self.txid.get())?;
        if self.cursor > 0 { write!(f, "-c{}", self.cursor) } else { Ok(()) }
    }
}

/// What history needs of a head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Published {
    pub id: PointId,
    pub lineage: Fence,
    pub time: Timestamp,
}

impl Published {
    pub fn of(head: &Head) -> Self {
        let time = head.published_at.parse::<Timestamp>().ok();
        let time = time.and_then(|it| Timestamp::from_millisecond(it.as_millisecond()).ok());
        // A head whose time is unknown must not be taken for the state at any time.
        let never = Timestamp::constant(Timestamp::MAX.as_second(), 0);
        Self { id: PointId::of(head), lineage: head.fence, time: time.unwrap_or(never) }
    }

    fn name(self) -> String {
        format!("{}_{}_{}", self.id, self.lineage, self.time.as_millisecond())
    }

    fn parse(name: &str) -> Option<Self> {
        let [id, lineage, time] = name.split('_').collect::<Vec<_>>()[..] else { return None };
        let time = Timestamp::from_millisecond(time.parse().ok()?).ok()?;
        Some(Self { id: PointId::parse(id)?, lineage: lineage.parse().ok()?, time })
    }

    /// An empty object, which stands for a head that its writer has overwritten.
    pub fn note_key(self) -> String {
        format!("{NOTE}{}", self.name())
    }

    pub fn of_note_key(key: &str) -> Option<Self> {
        Self::parse(key.strip_prefix(NOTE)?)
    }
}

/// The place of a point in the history, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial(pub u64);

/// A head that has become a point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub serial: Serial,
    pub head: Published,
    /// How many gaps lie before it. A count, so that thinning hides none.
    pub gaps: u64,
}

impl Place {
    pub fn after(previous: Option<Self>, head: Published, follows_gap: bool) -> Self {
        let (serial, gaps) = previous.map_or((0, 0), |it| (it.serial.0, it.gaps));
        let gaps = gaps.saturating_add(follows_gap.into());
        Self { serial: Serial(serial.saturating_add(1)), head, gaps }
    }

    fn name(self) -> String {
        format!("{:012}_{}_{}", self.serial.0, self.gaps, self.head.name())
    }

    fn parse(name: &str) -> Option<Self> {
        let [serial, gaps, head] = name.splitn(3, '_').collect::<Vec<_>>()[..] else { return None };
        let (serial, gaps) = (Serial(serial.parse().ok()?), gaps.parse().ok()?);
        Some(Self { serial, head: Published::parse(head)?, gaps }).filter(|it| it.name() == name)
    }

    pub fn key(self) -> String {
        format!("{POINTS}{}.json", self.name())
    }

    pub fn of_key(key: &str) -> Option<Self> {
        Self::parse(key.strip_prefix(POINTS)?.strip_suffix(".json")?)
    }

    /// An empty object, which says that the history reaches at least this far.
    pub fn tip_key(self) -> String {
        format!("{TIP}{}", self.name())
    }

    pub fn of_tip_key(key: &str) -> Option<Self> {
        Self::parse(key.strip_prefix(TIP)?)
    }
}

/// What a file does: it leads to one point, from an earlier one or from nothing, which is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub from: Serial,
    pub to: Serial,
}

impl Step {
    /// `unique` tells apart files with other bytes.
    pub fn name(self, unique: impl Display) -> String {
        format!("{}_{}_{unique}.ltx", self.to.0, self.from.0)
    }

    pub fn of_name(name: &str) -> Option<Self> {
        let name = name.strip_suffix(".ltx").filter(|name| !name.contains('/'))?;
        let [to, from, _] = name.split('_').collect::<Vec<_>>()[..] else { return None };
        Some(Self { from: Serial(from.parse().ok()?), to: Serial(to.parse().ok()?) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_read_back() {
        for (text, time) in [("7-t42", 1_800_000_000_123), ("7-t42-c120", -5)] {
            let id = PointId::parse(text).unwrap();
            assert_eq!(id.to_string(), text);
            let time = Timestamp::from_millisecond(time).unwrap();
            let head = Published { id, lineage: Fence::FIRST, time };
            let place = Place::after(Some(Place::after(None, head, false)), head, true);
            assert_eq!((place.serial, place.gaps), (Serial(2), 1));
            assert_eq!(Place::of_key(&place.key()), Some(place));
            assert_eq!(Place::of_tip_key(&place.tip_key()), Some(place));
            assert_eq!(Published::of_note_key(&head.note_key()), Some(head));
        }
        for invalid in ["7", "7-t0", "0-t1", "7-t1-c", "7-t1-c1-c1"] {
            assert_eq!(PointId::parse(invalid), None, "{invalid}");
        }
        assert_eq!(Step::of_name("2_1_../../x.ltx"), None);
    }
}
