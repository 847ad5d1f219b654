//! The ops and the metadata of the commits that we write.

use base::clock::Clock;
use datastore::record::stamp;
use serde_json::{Value, json};

use crate::format::{Action, Content, DataIntent, Expect, Intent, Metadata, Model, Op, Version};
use crate::rules::VersionSet;

/// swamp keeps this many versions of a name that we began. They go only by `data delete` and `data gc`.
const VERSIONS_KEPT_BY_SWAMP: u32 = i32::MAX as u32;

/// What swamp's models put as `ownerType`. Any other would lock the model out of the name.
pub const MODEL_OWNER: &str = "model-method";

/// One data name of a model.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub model: &'a Model,
    pub name: &'a str,
}

impl Target<'_> {
    /// The metadata of a new version. Owner, tags and retention are those of `earlier`, if there is one.
    pub fn metadata(
        self,
        version: Version,
        (content, content_type): (&Content, &str),
        earlier: Option<&Metadata>,
        clock: &dyn Clock,
    ) -> Metadata {
        let mut fields = json!({
            "name": self.name,
            "id": self.model.data_id(self.name),
            "version": version,
            "contentType": content_type,
            "lifetime": "infinite",
            "garbageCollection": VERSIONS_KEPT_BY_SWAMP,
            "streaming": false,
            "tags": { "type": "resource" },
            "ownerDefinition": { "ownerType": MODEL_OWNER, "ownerRef": self.model.id() },
            "createdAt": stamp(clock.now()),
        });
        if let Some(mut earlier) = earlier.map(Metadata::fields) {
            let carried = "/lifetime /garbageCollection /streaming /tags \
                           /ownerDefinition/ownerType /ownerDefinition/ownerRef";
            for path in carried.split(' ') {
                if let (Some(from), Some(to)) =
                    (earlier.pointer_mut(path), fields.pointer_mut(path))
                {
                    *to = from.take();
                }
            }
        }
        describing(fields, content)
    }

    /// Writes a version. `yaml` holds its metadata; `expect` makes it an append to the one described.
    pub fn write(
        self,
        metadata: Metadata,
        content: Content,
        yaml: Content,
        expect: Option<Expect>,
    ) -> Vec<Op> {
        let version = metadata.version;
        let action = if expect.is_some() { Action::Append } else { Action::Save };
        let intent = self.intent(action, Some(version));
        let key = self.model.metadata_key(self.name, version);
        let mut ops = vec![
            put(&intent, self.model.content_key(self.name, version), content, None),
            put(&intent, key.clone(), yaml, expect),
            Op::DataVersion { key, metadata },
        ];
        ops.extend(expect.is_none().then(|| self.set_latest(&intent, version)));
        ops
    }

    /// Deletes those of `versions` that are in `live`, from there too, and keeps the `latest` record true.
    pub fn delete(
        self,
        action: Action,
        versions: impl Iterator<Item = Version>,
        live: &mut VersionSet,
    ) -> Vec<Op> {
        let tombstone = |key, version| Op::Tombstone {
            intent: self.intent(action, version),
            key,
            expect: None,
        };
        let (latest, mut ops) = (live.last(), Vec::new());
        for version in versions.filter(|&version| live.remove(version)) {
            ops.push(tombstone(self.model.content_key(self.name, version), Some(version)));
            ops.push(tombstone(self.model.metadata_key(self.name, version), Some(version)));
        }
        match live.last() {
            unchanged if unchanged == latest => {}
            Some(lower) => ops.push(self.set_latest(&self.intent(action, None), lower)),
            None => ops.push(tombstone(self.model.latest_key(self.name), None)),
        }
        ops
    }

    /// Hides the name as swamp does when its lifetime ends. Its versions stay live.
    pub fn expire(self) -> Op {
        let (intent, key) = (self.intent(Action::Gc, None), self.model.latest_key(self.name));
        Op::Tombstone { intent, key, expect: None }
    }

    fn set_latest(self, intent: &Intent, version: Version) -> Op {
        put(
            intent,
            self.model.latest_key(self.name),
            Content::Inline(version.to_string().into()),
            None,
        )
    }

    fn intent(self, kind: Action, version: Option<Version>) -> Intent {
        let (model, name) = (self.model.clone(), self.name.into());
        Intent::Data(DataIntent { kind, model, name, version, to: None })
    }
}

fn put(intent: &Intent, key: String, content: Content, expect: Option<Expect>) -> Op {
    Op::Put { intent: intent.clone(), key, content, expect, access: None }
}

/// Metadata with these fields, and with the size and the checksum of `content`.
pub fn describing(mut fields: Value, content: &Content) -> Metadata {
    fields["size"] = content.size().into();
    fields["checksum"] = content.sha256().to_string().into();
    serde_json::value::to_raw_value(&fields)
        .and_then(Metadata::try_from)
        .expect("the fields have a name and a version")
}
