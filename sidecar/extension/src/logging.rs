//! The log. Standard output belongs to the host, so it goes to standard error or to a file.

use std::sync::Arc;

use base::sys::fs::append_privately;
use base::{Context, Error, Result, printable};
use daemon::config::log_level;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;

use crate::options::variable;

/// Dependencies stay silent: their events may hold credentials.
const OUR_CRATES: [&str; 3] = ["litestream_vfs", "replica", "store"];

pub fn install() -> Result<()> {
    let level = variable("LITESTREAM_LOG_LEVEL").and_then(|name| log_level(&name));
    let writer = match variable("LITESTREAM_LOG_FILE") {
        Some(path) => {
            let file = append_privately(path.as_ref());
            BoxMakeWriter::new(Arc::new(file.during(|| format!("LITESTREAM_LOG_FILE: {path}"))?))
        }
        None => BoxMakeWriter::new(std::io::stderr),
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    let ours = Targets::new().with_targets(OUR_CRATES.map(|it| (it, level.unwrap_or(Level::INFO))));
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(ours).with(lines),
    );
    Ok(())
}

/// One line with the cause and what to do.
pub fn describe(error: &Error) -> String {
    let hint = error.hint.as_ref().map(|hint| format!("; {hint}")).unwrap_or_default();
    printable(&format!("{error}{hint}"))
}

pub fn failure(error: &Error) {
    tracing::error!("{}", describe(error));
}
