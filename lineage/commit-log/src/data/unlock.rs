//! Giving back the names that version 0.1.0 took from their models.

use base::{Code, Error, Result};

use super::Data;
use super::ops::Target;
use super::put::{PutOptions, exhausted, inherited};
use crate::audit::{Finding, audit};
use crate::format::{Partition, Version};
use crate::writer::Author;

/// Writes the latest content of each locked name again, as a new version that its owner has.
pub async fn unlock(data: &Data, author: &Author) -> Result<Vec<(Partition, String, Version)>> {
    let audited = data.run(None, |_, log| audit(log)).await?.unwrap_or_default();
    let mut unlocked = Vec::new();
    for finding in audited.findings {
        let Finding::Locked { partition, name, version } = finding else { continue };
        let Some(data) = data.at(&partition) else { continue };
        let owned = name.clone();
        let read = data.run(None, move |data, log| {
            log.read(|| {
                data.look(log, |state| {
                    let latest = data.metadata(log, &owned, version)?;
                    let content = data.content(log, &owned, version)?;
                    let owner = inherited(data, log, state, latest.clone())?;
                    let next = state.allocate(&owned).ok_or_else(|| exhausted(&owned))?;
                    let fields = latest.fields();
                    let unknown = PutOptions::default().content_type;
                    let described = (&content, fields["contentType"].as_str().unwrap_or(&unknown));
                    let target = Target { model: &data.model, name: &owned };
                    Ok((target.metadata(next, described, owner.as_ref(), &*data.clock), content))
                })?
            })
        });
        let gone = || Error::of(Code::ExpectFailed, "the log changed during the repair");
        let (metadata, content) = read.await?.ok_or_else(gone)?;
        let (next, yaml) = (metadata.version, data.yaml_of(&metadata).await?);
        let ops = Target { model: &data.model, name: &name }.write(metadata, content, yaml, None);
        data.commit(author, &data.clock.uuid(), ops).await?;
        unlocked.push((partition, name, next));
    }
    Ok(unlocked)
}
