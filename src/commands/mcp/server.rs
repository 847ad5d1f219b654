//! The protocol's side: listing the tools, and running each call on a thread of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base::sys::signal::Signals;
use base::{Context, Error, Result};
use daemon::config::parse_duration;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};

use super::catalog::{Arguments, Job, TOOLS, Tool};
use super::scope::Scope;
use super::tools;
use crate::cli::{self, Dialect, PROGRAM};
use crate::output::{self, Captured};

const CALLS_AT_ONCE: u32 = 4;
/// SQL may run on past its deadline, and must leave room for the other tools.
const SQL_CALLS_AT_ONCE: usize = 2;
const SQL_TIME_MAX: Duration = Duration::from_secs(30);
/// As much as a command has on the main thread.
const STACK_BYTES: usize = 8 << 20;
/// How long a restore that a signal has interrupted gets to remove its temporary files.
const CLEAN_UP_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Server {
    scope: Arc<Scope>,
    turns: Arc<Semaphore>,
    sql_turns: Arc<Semaphore>,
}

impl Server {
    pub fn new(scope: Scope) -> Result<Self> {
        query::confined::prepare_process()?;
        let [turns, sql_turns] = [CALLS_AT_ONCE as usize, SQL_CALLS_AT_ONCE].map(Semaphore::new);
        Ok(Self { scope: scope.into(), turns: turns.into(), sql_turns: sql_turns.into() })
    }

    /// Until the input ends, or a signal comes.
    pub async fn serve_stdio(self) -> Result<()> {
        let (mut signals, turns) = (Signals::listen()?, self.turns.clone());
        let serve = async {
            match self.serve(rmcp::transport::stdio()).await {
                Ok(session) => session.waiting().await.map(drop).map_err(Error::failed),
                Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
                Err(error) => Err(Error::failed(error)),
            }
        };
        let outcome = tokio::select! {
            outcome = serve => outcome,
            _ = signals.next() => Ok(()),
        };
        let _ = tokio::time::timeout(CLEAN_UP_TIME, turns.acquire_many(CALLS_AT_ONCE)).await;
        outcome
    }

    /// What the tool has printed, and how it has ended.
    async fn call(
        &self,
        tool: &'static Tool,
        arguments: Arguments,
    ) -> Result<(Result<()>, Captured)> {
        let limit =
            arguments.text("timeout").map(parse_duration).transpose().during(|| "timeout")?;
        let deadline = Instant::now() + limit.unwrap_or(SQL_TIME_MAX).min(SQL_TIME_MAX);
        let runs_sql = matches!(tool.job, Job::Query | Job::History);
        let turns = if runs_sql { &self.sql_turns } else { &self.turns };
        let (scope, runtime) = (self.scope.clone(), Handle::current());
        let call = async {
            let turn = turns.clone().acquire_owned().await.map_err(Error::failed)?;
            let (reply, replied) = oneshot::channel();
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
                let run = || tools::run(tool.job, &arguments, &scope, &runtime, deadline);
                let _ = reply.send(output::capture(run));
                drop(turn);
            })?;
            replied.await.map_err(|_| Error::failed("the tool ended unexpectedly"))
        };
        if runs_sql { tools::within(deadline, call).await } else { call.await }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new(PROGRAM, env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(TOOLS.iter().map(Tool::describe).collect()))
    }

    /// The first text of a result is what the command would print. Notes and an error are a second.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let unknown =
            || ErrorData::invalid_params(format!("there is no tool {:?}", request.name), None);
        let tool = TOOLS.iter().find(|tool| tool.name == request.name).ok_or_else(unknown)?;
        let call =
            async { self.call(tool, tool.accept(request.arguments.unwrap_or_default())?).await };
        let (outcome, Captured { result, notes }) =
            call.await.unwrap_or_else(|error| (Err(error), Captured::default()));
        let [result, mut notes] =
            [result, notes].map(|it| String::from_utf8_lossy(&it).into_owned());
        if let Err(error) = &outcome {
            notes += &cli::describe(error, Dialect::Own);
        }
        let texts = [result, notes].into_iter().filter(|text| !text.is_empty());
        let content = texts.map(ContentBlock::text).collect();
        Ok(if outcome.is_ok() {
            CallToolResult::success(content)
        } else {
            CallToolResult::error(content)
        }
        .into())
    }
}
