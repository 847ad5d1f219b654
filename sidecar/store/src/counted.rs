//! Operations, bytes, durations and errors, in the default Prometheus registry under Litestream's
//! names.

use std::sync::LazyLock;

use base::Result;
use prometheus::{HistogramVec, IntCounterVec, register_histogram_vec, register_int_counter_vec};

use crate::layer::{self, Attempt, Call, Layer, Operation};
use crate::{Backend, SharedStore};

struct Metrics {
    operations: IntCounterVec,
    bytes: IntCounterVec,
    errors: IntCounterVec,
    seconds: HistogramVec,
}

static METRICS: LazyLock<Metrics> =
    LazyLock::new(|| register().expect("the names are valid, and registered only here"));

fn register() -> prometheus::Result<Metrics> {
    let labels = ["replica_type", "operation"];
    Ok(Metrics {
        operations: register_int_counter_vec!(
            "litestream_replica_operation_total",
            "Attempted operations on replicas",
            &labels
        )?,
        bytes: register_int_counter_vec!(
            "litestream_replica_operation_bytes",
            "Bytes of content read from and written to replicas",
            &labels
        )?,
        errors: register_int_counter_vec!(
            "litestream_replica_operation_errors_total",
            "Failed attempts at operations on replicas",
            &["replica_type", "operation", "code"]
        )?,
        seconds: register_histogram_vec!(
            "litestream_replica_operation_duration_seconds",
            "How long attempts at operations on replicas took",
            &labels,
            vec![0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0, 30.0, 60.0]
        )?,
    })
}

pub(super) fn counted(store: SharedStore) -> SharedStore {
    let backend = store.backend();
    layer::wrap(store, Counted(backend))
}

struct Counted(Backend);

impl Counted {
    fn labels(&self, operation: Operation) -> [&'static str; 2] {
        let operation = match operation {
            Operation::List => "LIST",
            Operation::Get => "GET",
            Operation::Stamp => "HEAD",
            Operation::Put | Operation::PutChunks => "PUT",
            Operation::Copy => "COPY",
            Operation::Delete => "DELETE",
        };
        [self.0.name(), operation]
    }
}

impl Layer for Counted {
    async fn around<T: Send + 'static>(
        &self,
        call: Call<'_>,
        attempt: Attempt<'_, T>,
    ) -> Result<T> {
        let labels @ [backend, operation] = self.labels(call.operation);
        METRICS.operations.with_label_values(&labels).inc();
        let _timer = METRICS.seconds.with_label_values(&labels).start_timer();
        attempt().await.inspect_err(|error| {
            let code = error.code.map_or("other", base::Code::name);
            METRICS.errors.with_label_values(&[backend, operation, code]).inc();
        })
    }

    fn transferred(&self, operation: Operation, bytes: usize) {
        METRICS.bytes.with_label_values(&self.labels(operation)).inc_by(bytes as u64);
    }
}
