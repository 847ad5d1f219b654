//! Where `tracing` events go, and from which level.
//!
//! Litestream's commands log to standard output from `info`, as it does. Ours show warnings on
//! standard error. A config file or a flag may change either once the command runs.

mod format;

use std::io::{self, Write};
use std::sync::Mutex;

use base::mutex::lock;
use daemon::config::{LogFormat, Logging, log_level};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use self::format::{Fields, Record};

/// Dependencies stay silent: their events are not written for users, and may hold credentials.
const OUR_CRATES: [&str; 10] = [
    "base",
    "ltx",
    "store",
    "replica",
    "engine",
    "daemon",
    "datastore",
    "commit_log",
    "supervisor",
    "swamp_sidecar",
];

struct Sink {
    level: Level,
    /// `None` is a plain sentence for a person at a terminal.
    format: Option<LogFormat>,
    source: bool,
    target: Target,
}

enum Target {
    Stdout,
    Stderr,
    Writer(Box<dyn Write + Send>),
}

static SINK: Mutex<Sink> =
    Mutex::new(Sink { level: Level::WARN, format: None, source: false, target: Target::Stderr });

fn change(edit: impl FnOnce(&mut Sink)) {
    edit(&mut lock(&SINK));
    tracing::callsite::rebuild_interest_cache();
}

fn level_from_environment() -> Option<Level> {
    log_level(&std::env::var("LOG_LEVEL").ok()?)
}

pub fn install() {
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Lines));
}

/// Only Litestream's commands read `LOG_LEVEL`. Ours leave it to the command that they wrap.
pub fn as_litestream() {
    change(|sink| {
        sink.level = level_from_environment().unwrap_or(Level::INFO);
        sink.format = Some(LogFormat::Text);
        sink.target = Target::Stdout;
    });
}

/// Applies a config file's `logging`. `LOG_LEVEL` beats its level. Logs never return to standard
/// output once they have left it.
pub fn configure(logging: &Logging) {
    change(|sink| {
        if sink.format.is_none() {
            return;
        }
        sink.level = level_from_environment().unwrap_or(logging.level);
        sink.format = Some(logging.format);
        sink.source = logging.source;
        if logging.stderr && matches!(sink.target, Target::Stdout) {
            sink.target = Target::Stderr;
        }
    });
}

pub fn set_level(level: Level) {
    change(|sink| sink.level = level);
}

/// Keeps standard output for a result that a program will read.
pub fn to_stderr() {
    change(|sink| sink.target = Target::Stderr);
}

/// Sends the log to `writer` in the text format, one whole line to each `write_all`.
/// The writer must not log.
pub fn to_writer(writer: impl Write + Send + 'static, level: Level) {
    let (format, target) = (Some(LogFormat::Text), Target::Writer(Box::new(writer)));
    change(|sink| *sink = Sink { level, format, source: false, target });
}

struct Lines;

fn wanted(metadata: &Metadata<'_>) -> bool {
    let origin = metadata.target().split("::").next().unwrap_or_default();
    OUR_CRATES.contains(&origin) && (metadata.is_span() || *metadata.level() <= lock(&SINK).level)
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if wanted(metadata) { Interest::always() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        wanted(metadata)
    }

    /// Never below `info`: the fields of an `info` span also appear in the warnings inside it.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(lock(&SINK).level.max(Level::INFO).into())
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            if let Some(inherited) = span.extensions().get::<Fields>() {
                fields.values.extend(inherited.values.clone());
            }
        }
        event.record(&mut fields);
        let metadata = event.metadata();
        let mut sink = lock(&SINK);
        let record = Record {
            time: jiff::Timestamp::now(),
            level: *metadata.level(),
            source: metadata.file().zip(metadata.line()).filter(|_| sink.source),
            fields,
        };
        let line = record.render(sink.format) + "\n";
        // Replication goes on when nobody reads its log.
        let _ = match &mut sink.target {
            Target::Stdout => io::stdout().write_all(line.as_bytes()),
            Target::Stderr => io::stderr().write_all(line.as_bytes()),
            Target::Writer(writer) => writer.write_all(line.as_bytes()),
        };
    }
}
