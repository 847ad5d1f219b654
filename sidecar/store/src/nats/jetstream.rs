//! JetStream's API on one connection: publishing to a stream, and reading from it.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use async_nats::connection::State;
use async_nats::{Client, HeaderMap, Message, RequestErrorKind, StatusCode};
use async_trait::async_trait;
use base::mutex::lock;
use base::{Code, Error, Result, printable};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::StreamExt;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::settings::Settings;
use crate::failure::{self, RequestError};
use crate::link::Session;

/// The server's codes for errors.
pub const NO_STREAM: &str = "10059";
pub const WRONG_SEQUENCE: &str = "10071";
const NO_MESSAGE: &str = "10037";
/// Fewer than a subscription holds.
const BATCH_MESSAGES: u64 = 4096;
const INDEXES_KEPT: usize = 64;

/// The sequence number and the size of each message of a subject.
pub type Index = Vec<(u64, u64)>;
type IndexSlot = Arc<tokio::sync::Mutex<Index>>;
pub type Reply<T> = Result<T, RequestError>;

pub struct JetStream {
    client: Client,
    denial: Arc<OnceLock<String>>,
    indexes: Mutex<VecDeque<(String, IndexSlot)>>,
}

pub struct Stored {
    pub sequence: u64,
    pub time: Timestamp,
    pub content: Bytes,
    /// Of the content, also where that was not asked for.
    pub size: u64,
}

pub struct Outgoing {
    pub subject: String,
    pub headers: Vec<(&'static str, String)>,
    pub content: Bytes,
}

#[async_trait]
impl Session for JetStream {
    type Settings = Settings;

    async fn connect(settings: &Settings, _: &AtomicU64) -> Result<Self> {
        let denial = Arc::new(OnceLock::new());
        let noted = denial.clone();
        // A consumer that may not be deleted expires.
        let note = move |said: String| {
            let is_denial = said.to_ascii_lowercase().contains("permissions violation");
            if is_denial && !said.contains("CONSUMER.DELETE") {
                noted.get_or_init(|| said);
            }
        };
        Ok(Self { client: settings.connect(note).await?, denial, indexes: Mutex::default() })
    }

    fn received(&self) -> Option<u64> {
        let counts = self.client.statistics();
        let is_usable = counts.connects.load(Relaxed) <= 1 && self.denial.get().is_none();
        (is_usable && self.client.connection_state() != State::Disconnected)
            .then(|| counts.in_bytes.load(Relaxed))
    }

    fn refusal(&self) -> Option<Error> {
        let said = format!("access denied ({})", printable(self.denial.get()?));
        Some(Error::of(Code::BucketAccessDenied, said).with_hint("allow this user that subject"))
    }
}

fn broken(cause: impl Display) -> Error {
    failure::unreachable(format!("the exchange with NATS broke off: {cause}"))
}

fn not_jetstream(sign: impl Display) -> Error {
    failure::not_speaking("JetStream", sign)
}

fn answer(reply: &Message) -> Reply<Value> {
    let json: Value = serde_json::from_slice(&reply.payload).map_err(not_jetstream)?;
    let refusal = &json["error"];
    let Some(status) = refusal["code"].as_u64() else { return Ok(json) };
    let said = printable(refusal["description"].as_str().unwrap_or_default());
    let said = format!("JetStream refused the request: {said}");
    let error = if status >= 500 { failure::unreachable(said) } else { Error::failed(said) };
    Err(RequestError { status: status as u16, code: refusal["err_code"].to_string(), error })
}

impl JetStream {
    pub fn message_bytes_max(&self) -> usize {
        self.client.max_payload()
    }

    pub async fn call(&self, verb: &str, stream: &str, request: Value) -> Reply<Value> {
        let subject = format!("$JS.API.{verb}.{stream}");
        match self.client.request(subject, request.to_string().into()).await {
            Ok(reply) => answer(&reply),
            Err(error) if error.kind() == RequestErrorKind::NoResponders => {
                Err(failure::unreachable("JetStream does not answer; it may not be enabled").into())
            }
            Err(error) => Err(broken(error).into()),
        }
    }

    /// Sends all the messages in order, and then waits. Each is answered with its sequence number.
    pub async fn publish(&self, stream: &str, messages: Vec<Outgoing>) -> Reply<Vec<Reply<u64>>> {
        let (inbox, count) = (self.client.new_inbox(), messages.len());
        let replies = self.client.subscribe(format!("{inbox}.*")).await.map_err(broken)?;
        for (number, Outgoing { subject, headers, content }) in messages.into_iter().enumerate() {
            let mut map = HeaderMap::new();
            headers.into_iter().for_each(|(name, value)| map.insert(name, value));
            let reply = format!("{inbox}.{number:06}");
            let sent = self.client.publish_with_reply_and_headers(subject, reply, map, content);
            sent.await.map_err(broken)?;
        }
        let mut replies: Vec<Message> = replies.take(count).collect().await;
        if replies.len() < count {
            return Err(broken("the connection was lost").into());
        }
        if replies.iter().any(|reply| reply.status == Some(StatusCode::NO_RESPONDERS)) {
            self.call("STREAM.INFO", stream, json!({})).await?;
            return Err(failure::unreachable("the bucket's stream does not answer").into());
        }
        replies.sort_by(|a, b| a.subject.cmp(&b.subject));
        let sequence =
            |reply| Ok(answer(reply)?["seq"].as_u64().ok_or_else(|| not_jetstream("no seq"))?);
        Ok(replies.iter().map(sequence).collect())
    }

    /// Asks the stream's leader, which alone is sure to have the newest messages. A direct get would
    /// save the base64, but a stream that does not allow it never answers one.
    pub async fn message(&self, stream: &str, which: Value) -> Reply<Option<Stored>> {
        let reply = match self.call("STREAM.MSG.GET", stream, which).await {
            Err(failed) if failed.code == NO_MESSAGE => return Ok(None),
            reply => reply?,
        };
        let text = |name: &str| reply["message"][name].as_str().unwrap_or_default();
        let content = BASE64_STANDARD.decode(text("data")).map_err(not_jetstream)?;
        Ok(Some(Stored {
            sequence: reply["message"]["seq"].as_u64().unwrap_or_default(),
            time: text("time").parse().unwrap_or_default(),
            size: content.len() as u64,
            content: content.into(),
        }))
    }

    /// Every message of the subjects, in order, through a consumer that is made for it.
    pub async fn scan(
        &self,
        stream: &str,
        subjects: &str,
        with_content: bool,
    ) -> Reply<Vec<Stored>> {
        let config = json!({
            "filter_subject": subjects,
            "deliver_policy": "all",
            "ack_policy": "none",
            "headers_only": !with_content,
            "mem_storage": true,
            "num_replicas": 1,
            "inactive_threshold": 30_000_000_000_u64,
        });
        let request = json!({"stream_name": stream, "config": config});
        let made = self.call("CONSUMER.CREATE", stream, request).await?;
        let consumer = format!("{stream}.{}", made["name"].as_str().unwrap_or_default());
        let (mut found, mut is_whole) = (Vec::new(), made["num_pending"] == 0);
        while !is_whole {
            is_whole = self.pull(&consumer, &mut found).await?;
        }
        let delete = format!("$JS.API.CONSUMER.DELETE.{consumer}");
        self.client.publish_with_reply(delete, self.client.new_inbox(), Bytes::new()).await.ok();
        Ok(found)
    }

    /// Adds one batch, and says whether it was the last.
    async fn pull(&self, consumer: &str, found: &mut Vec<Stored>) -> Result<bool> {
        let inbox = self.client.new_inbox();
        let mut messages = self.client.subscribe(inbox.clone()).await.map_err(broken)?;
        let request = json!({"batch": BATCH_MESSAGES, "no_wait": true}).to_string();
        let next = format!("$JS.API.CONSUMER.MSG.NEXT.{consumer}");
        self.client.publish_with_reply(next, inbox, request.into()).await.map_err(broken)?;
        for _ in 0..BATCH_MESSAGES {
            let message = messages.next().await.ok_or_else(|| broken("the connection was lost"))?;
            match message.status.map(|status| status.as_u16()) {
                None => {}
                Some(404) => return Ok(true),
                // The batch ended early. The next request shows whether there is more.
                Some(408) => return Ok(false),
                Some(status) => return Err(broken(format!("a consumer answered {status}"))),
            }
            let [sequence, delivered, time, pending] =
                numbers(&message).ok_or_else(|| not_jetstream("no sequence"))?;
            if delivered != found.len() as u64 + 1 {
                return Err(broken("a message was dropped"));
            }
            let stated = message.headers.as_ref().and_then(|it| it.get("Nats-Msg-Size"));
            let size = stated.and_then(|size| size.as_str().parse().ok());
            let time = Timestamp::from_nanosecond(time.into()).unwrap_or_default();
            let size = size.unwrap_or(message.payload.len() as u64);
            found.push(Stored { sequence, time, size, content: message.payload });
            if pending == 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Where to keep the index of a subject that gets no more messages, for the reads that follow.
    pub fn index_slot(&self, subject: &str) -> IndexSlot {
        let mut kept = lock(&self.indexes);
        let known =
            kept.iter().position(|(name, _)| name == subject).and_then(|at| kept.remove(at));
        kept.push_front(known.unwrap_or_else(|| (subject.into(), Arc::default())));
        kept.truncate(INDEXES_KEPT);
        kept[0].1.clone()
    }
}

/// From the subject for a delivery's acknowledgement: its place in the stream and among the
/// deliveries, its time, and how many follow. The longer form has two more words before them.
fn numbers(message: &Message) -> Option<[u64; 4]> {
    let words: Vec<_> = message.reply.as_ref()?.split('.').collect();
    let start = if words.len() == 9 { 5 } else { 7 };
    let numbers: Option<Vec<u64>> =
        words.get(start..start + 4)?.iter().map(|it| it.parse().ok()).collect();
    numbers?.try_into().ok()
}
