//! `write --stdio`: a turn held for a caller that commits in its own process.

use std::io::{self, BufRead, Read};
use std::process::ExitCode;

use base::{Code, Error, Result};
use futures::FutureExt;
use serde::Deserialize;
use serde_json::{Value, json};
use supervisor::turn::WriteTurn;
use tokio::sync::mpsc;

use super::{Args, Interruption};
use crate::checkout::Opened;
use crate::output;

const LINE_BYTES_MAX: u64 = 64 << 10;

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Request {
    Confirm {},
}

/// The last line printed is the last confirmation, or the error that ended the turn.
pub async fn hold(args: &Args, interruption: &mut Interruption) -> Result<ExitCode> {
    let held = async {
        let opened = args.open()?;
        if opened.enclosing_turn().is_some() {
            return Err(Error::usage("--stdio cannot confirm inside another `write` on this copy")
                .with_hint(
                    "commit directly: the enclosing `write` confirms when its command ends",
                ));
        }
        let turn = interruption.begin(&opened).await?;
        let outcome = converse(&opened, &turn, interruption).await;
        turn.release().await;
        outcome
    };
    match held.await {
        Ok(last) => say(last),
        Err(error) => {
            say(failure(&error));
            return Err(error);
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn converse(
    opened: &Opened,
    turn: &WriteTurn,
    interruption: &mut Interruption,
) -> Result<Value> {
    say(json!({
        "ready": true,
        "fence": turn.fence(),
        "lineage": turn.lineage(),
        "restored": turn.restored(),
        "sidecarPid": turn.sidecar_pid(),
    }));
    let mut requests = requests();
    loop {
        let request = tokio::select! {
            biased;
            lost = turn.lost() => return Err(lost),
            _ = interruption.next() => None,
            request = requests.recv() => request,
        };
        let is_last = request.is_none();
        let answer = match request {
            Some(Err(error)) => Err(error),
            Some(Ok(Request::Confirm {})) | None => interruption.confirm(opened, turn).await,
        };
        match answer.map(|txid| json!({ "txid": txid.to_string() })) {
            Ok(_) if interruption.received.is_some() => {
                let message = "interrupted: earlier commits are confirmed, and the turn is over";
                return Err(Error::of(Code::TurnCancelled, message));
            }
            last if is_last || interruption.received.is_some() => return last,
            Ok(line) => say(line),
            Err(error) if turn.lost().now_or_never().is_some() => return Err(error),
            Err(error) => say(failure(&error)),
        }
    }
}

/// A caller that has stopped listening still gets its commits confirmed and its lease released.
fn say(line: Value) {
    let _ = output::line(output::printable_json(&line.to_string()));
}

fn failure(error: &Error) -> Value {
    let code = error.code.unwrap_or(Code::Failed);
    json!({ "error": { "code": code, "message": error.to_string() } })
}

/// One item for each line of standard input that is not blank.
fn requests() -> mpsc::Receiver<Result<Request>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || -> io::Result<()> {
        let mut input = io::stdin().lock();
        loop {
            let mut line = Vec::new();
            let length = input.by_ref().take(LINE_BYTES_MAX).read_until(b'\n', &mut line)?;
            let request = if length as u64 == LINE_BYTES_MAX && !line.ends_with(b"\n") {
                input.skip_until(b'\n')?;
                Err(format!("the line is longer than {LINE_BYTES_MAX} bytes"))
            } else if length > 0 && line.trim_ascii().is_empty() {
                continue;
            } else {
                serde_json::from_slice(&line).map_err(|error| error.to_string())
            };
            let request = request.map_err(|cause| {
                Error::of(
                    Code::StdioBadRequest,
                    format!("expected {{\"op\":\"confirm\"}}: {cause}"),
                )
            });
            if length == 0 || sender.blocking_send(request).is_err() {
                return Ok(());
            }
        }
    });
    receiver
}
