//! `write --stdio`: a turn held for a caller that commits in its own process.

use std::io::{self, BufRead, BufReader, Read};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use base::{Code, Commits, Error, Kind, Result};
use datastore::Event;
use datastore::changes::LocalChanges;
use datastore::lease::{self, LeaseState, LeaseStatus};
use futures::FutureExt;
use futures::future::OptionFuture;
use serde::Deserialize;
use serde_json::{Value, json};
use supervisor::turn::{Checkout, Standby, WriteTurn};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::Args;
use crate::checkout::Opened;
use crate::interruption::Interruption;
use crate::output;

const LINE_BYTES_MAX: u64 = 64 << 10;
/// So many lines are read during a confirmation, and can share the next.
const LINES_AHEAD_MAX: usize = 4096;
/// How long the caller has to stop committing once it is told that the lease is lost.
const NOTICE_GRACE: Duration = Duration::from_secs(1);
const STANDBY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Request {
    Confirm {},
    Lease {},
    Resume {},
}

struct Line {
    request: Result<Request>,
    /// The caller had written it by then.
    read_at: Instant,
}

struct Session<'a> {
    opened: Opened,
    interruption: &'a mut Interruption,
    requests: mpsc::Receiver<Line>,
    serves: bool,
    stands_by: bool,
    /// From a loss of the lease until the caller resumes. A restore in between may have dropped
    /// the commits that a `confirm` is about, so each gets this answer.
    loss: Option<Error>,
}

/// The last line printed is the last confirmation, or the error that ended the turn.
pub async fn hold(args: &Args, interruption: &mut Interruption) -> Result<ExitCode> {
    let opened = args.writer.open().inspect_err(|error| say(failure(error)))?;
    let mut session = Session {
        opened,
        interruption,
        requests: requests(),
        serves: args.serve,
        stands_by: args.standby,
        loss: None,
    };
    match session.run().await {
        Ok(last) => say(last),
        Err(error) => {
            let mut line = failure(&error);
            if error.has_code(Code::WriterBusy) {
                line["error"]["lease"] =
                    others_lease(&session.opened.checkout).await.unwrap_or_default();
            }
            say(line);
            return Err(error);
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Session<'_> {
    async fn run(&mut self) -> Result<Value> {
        if self.opened.enclosing_turn()?.is_some() {
            return Err(Error::usage("--stdio cannot confirm inside another `write` on this copy")
                .with_hint(
                    "commit directly: the enclosing `write` confirms when its command ends",
                ));
        }
        if self.serves {
            let show = self.opened.checkout.events.clone();
            self.opened.checkout.events = Arc::new(move |event| match event {
                Event::Advanced { fence, lineage } => {
                    say(json!({"notice": "advanced", "fence": fence, "lineage": lineage}));
                }
                other => show(other),
            });
        }
        let mut greeting = json!({"ready": true});
        let mut turn = match self.stands_by {
            true => {
                let waiting = Error::of(Code::WriterBusy, "this standby does not have the lease");
                self.wait(waiting.with_commits(Commits::NothingWritten), None).await?
            }
            false => self.interruption.begin(&self.opened).await?,
        };
        loop {
            say(merged(greeting, json!(turn.ready)));
            let outcome = turn.publishing(self.converse(&turn)).await;
            let is_lost = turn.lost().now_or_never().is_some();
            let is_ending = self.requests.is_closed() || self.interruption.received.is_some();
            let loss = match outcome {
                Err(loss) if self.serves && is_lost && !is_ending => loss,
                outcome => {
                    turn.release().await;
                    return outcome;
                }
            };
            say(json!({"notice": "lost", "cause": failure(&loss)["error"]}));
            tokio::time::sleep(NOTICE_GRACE.min(self.opened.options.lease_ttl / 3)).await;
            turn.approve().await;
            turn.release().await;
            turn = self.retake(loss).await?;
            greeting = json!({"notice": "retaken"});
        }
    }

    /// Answers requests until the input ends, a signal comes or the lease is lost.
    async fn converse(&mut self, turn: &WriteTurn) -> Result<Value> {
        // The last confirmation and when it began. It answers every `confirm` that was sent by then.
        let mut shared: Option<(Instant, Value)> = None;
        loop {
            let line = tokio::select! {
                biased;
                lost = turn.lost() => return Err(turn.unconfirmed(lost).await),
                _ = self.interruption.next() => None,
                line = self.requests.recv() => line,
            };
            let Some(Line { request, read_at }) = line else { break };
            match request {
                Err(error) => say(failure(&error)),
                Ok(Request::Lease {}) => {
                    say(json!({"lease": lease_facts(&turn.lease(), true, true)}))
                }
                Ok(Request::Resume {}) => {
                    (self.loss, shared) = (None, None);
                    say(json!({"resumed": true}));
                }
                Ok(Request::Confirm {}) => {
                    if let Some((_, answer)) = shared.as_ref().filter(|(began, _)| read_at < *began)
                    {
                        say(answer.clone());
                        continue;
                    }
                    let began = Instant::now();
                    let answer = self.confirm(turn).await;
                    let is_lost =
                        !self.serves && answer.is_err() && turn.lost().now_or_never().is_some();
                    if is_lost || self.interruption.received.is_some() {
                        return self.last(answer);
                    }
                    let answer = answer.unwrap_or_else(|error| failure(&error));
                    say(shared.insert((began, answer)).1.clone());
                }
            }
        }
        turn.close_to_commands()?;
        let answer = self.confirm(turn).await;
        self.last(answer)
    }

    async fn confirm(&mut self, turn: &WriteTurn) -> Result<Value> {
        self.loss.clone().map_or(Ok(()), Err)?;
        let txid = self.interruption.confirm(&self.opened, turn).await?;
        Ok(json!({"txid": txid.to_string(), "fence": turn.lease().fence}))
    }

    fn last(&self, answer: Result<Value>) -> Result<Value> {
        match answer {
            Ok(_) if self.interruption.received.is_some() => {
                Err(Error::of(Code::TurnCancelled, "interrupted")
                    .with_commits(Commits::Acknowledged))
            }
            answer => answer,
        }
    }

    async fn retake(&mut self, loss: Error) -> Result<WriteTurn> {
        let options = &mut self.opened.options;
        options.new_datastore = false;
        options.local_changes.take_if(|choice| *choice == LocalChanges::Discard);
        let (pause, loss) = (options.lease_ttl / 3, self.loss.insert(loss).clone());
        self.wait(loss, Some(Instant::now() + pause)).await
    }

    /// Tries for the lease as often as it would have renewed it, or as a standby looks, and answers
    /// requests in between. `loss` is why they fail.
    async fn wait(&mut self, loss: Error, mut next_try: Option<Instant>) -> Result<WriteTurn> {
        let pause = self.opened.options.lease_ttl / 3;
        let pause = if self.stands_by { pause.min(STANDBY_INTERVAL) } else { pause };
        let mut standby = Standby::new(&self.opened.checkout);
        loop {
            tokio::select! {
                biased;
                cancelled = self.interruption.cancelled() => return Err(Error { commits: loss.commits, ..cancelled }),
                _ = OptionFuture::from(next_try.map(sleep_until)) => match self.try_to_begin(&mut standby).await {
                    Ok(Some(turn)) => return Ok(turn),
                    Err(error) if error.kind != Kind::Unavailable => return Err(error),
                    _ => next_try = Some(Instant::now() + pause),
                },
                line = self.requests.recv() => say(match line.map(|line| line.request) {
                    None => return Err(loss),
                    Some(Ok(Request::Lease {})) => match others_lease(&self.opened.checkout).await {
                        Ok(lease) => json!({"lease": lease}),
                        Err(error) => failure(&error),
                    },
                    Some(Ok(_)) => failure(&loss),
                    Some(Err(error)) => failure(&error),
                }),
            }
        }
    }

    async fn try_to_begin(&mut self, standby: &mut Standby) -> Result<Option<WriteTurn>> {
        self.opened.options.lease_wait = Duration::ZERO;
        if self.stands_by {
            let Opened { checkout, options, .. } = &self.opened;
            let wait = tokio::select! {
                biased;
                cancelled = self.interruption.cancelled() => return Err(cancelled),
                wait = self.opened.shown(standby.look(checkout, options)) => wait?,
            };
            let Some(wait) = wait else { return Ok(None) };
            self.opened.options.lease_wait = wait;
        }
        let mut turn = self.interruption.begin(&self.opened).await?;
        standby.add_to(&mut turn.ready);
        Ok(Some(turn))
    }
}

/// `null` if nobody has ever taken it.
async fn others_lease(Checkout { datastore, machine, .. }: &Checkout) -> Result<Value> {
    Ok(lease::read(datastore).await?.map_or(Value::Null, |lease| {
        let is_held = lease.status(&**machine, datastore.clock().now()) == LeaseStatus::Held;
        lease_facts(&lease, false, is_held)
    }))
}

fn lease_facts(lease: &LeaseState, is_ours: bool, is_held: bool) -> Value {
    json!({
        "ours": is_ours,
        "fence": lease.fence,
        "record": lease.record,
        "renewedAtMs": lease.last_seen().map(|time| time.as_millisecond()),
        "expiresAtMs": lease.expires_at().filter(|_| is_held).map_or(0, |time| time.as_millisecond()),
    })
}

fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}

/// A caller that has stopped listening still gets its commits confirmed and its lease released.
fn say(line: Value) {
    let _ = output::line(output::printable_json(&line.to_string()));
}

fn failure(error: &Error) -> Value {
    let code = error.code.unwrap_or(Code::Failed);
    json!({ "error": { "code": code, "message": error.to_string(), "commits": error.commits, "hint": error.hint } })
}

/// One item for each line of standard input that is not blank.
fn requests() -> mpsc::Receiver<Line> {
    let (sender, receiver) = mpsc::channel(LINES_AHEAD_MAX);
    std::thread::spawn(move || -> io::Result<()> {
        let (mut input, mut read_at) = (BufReader::new(io::stdin().lock()), Instant::now());
        loop {
            let (mut line, was_read) = (Vec::new(), input.buffer().contains(&b'\n'));
            let length = input.by_ref().take(LINE_BYTES_MAX).read_until(b'\n', &mut line)?;
            if !was_read {
                read_at = Instant::now();
            }
            let request = if length as u64 == LINE_BYTES_MAX && !line.ends_with(b"\n") {
                input.skip_until(b'\n')?;
                read_at = Instant::now();
                Err(format!("the line is longer than {LINE_BYTES_MAX} bytes"))
            } else if length > 0 && line.trim_ascii().is_empty() {
                continue;
            } else {
                serde_json::from_slice(&line).map_err(|error| error.to_string())
            };
            let request = request.map_err(|cause| {
                Error::of(
                    Code::StdioBadRequest,
                    format!("expected a request such as {{\"op\":\"confirm\"}}: {cause}"),
                )
            });
            if length == 0 || sender.blocking_send(Line { request, read_at }).is_err() {
                return Ok(());
            }
        }
    });
    receiver
}
