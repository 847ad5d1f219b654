//! A SAS token, an account key, or a token from the sources of Azure's default chain.
//!
//! The library's own chain hides why a source failed, and lacks the identity of App Service and
//! Container Apps. So the source is chosen here, and all of them use our HTTP client.

use std::sync::Arc;
use std::time::Duration;

use base::{Context as _, Error, Kind, Result, printable};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use reqsign_azure_storage::{
    AzureCliCredentialProvider, ClientCertificateCredentialProvider,
    ClientSecretCredentialProvider, Credential, RequestSigner, WorkloadIdentityCredentialProvider,
};
use reqsign_core::time::Timestamp;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, FileRead, HttpSend, OsEnv, ProvideCredential,
    SignRequest, SigningCredential,
};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::Settings;
use crate::http::Http;
use crate::rest::query_string;
use crate::retry::Progress;
use crate::{failure, variable};

const METADATA_URL: &str = "http://169.254.169.254/metadata/identity/oauth2/token";
/// Outside Azure nothing may answer at the metadata server's address.
const METADATA_SEARCH_TIME: Duration = Duration::from_millis(1500);
const RENEW_EARLY_BY: Duration = Duration::from_mins(1);
const COMMAND_TIME_MAX: Duration = Duration::from_secs(30);

pub struct Credentials {
    settings: Settings,
    outside: Outside,
    current: Mutex<Option<Credential>>,
}

fn rejected(cause: impl ToString) -> Error {
    failure::credentials(printable(&cause.to_string())).with_hint(
        "set LITESTREAM_AZURE_ACCOUNT_KEY or LITESTREAM_AZURE_SAS_TOKEN, or run az login",
    )
}

impl Credentials {
    pub fn new(settings: Settings) -> Self {
        Self { settings, outside: Outside(Http::shared(false)), current: Mutex::default() }
    }

    pub async fn sign(&self, request: &mut Parts) -> Result<()> {
        let credential = {
            let mut current = self.current.lock().await;
            match current.take_if(|it| it.is_valid_at(Timestamp::now() + RENEW_EARLY_BY)) {
                Some(valid) => current.insert(valid).clone(),
                None => {
                    let found = Box::pin(self.find()).await;
                    current.insert(found.during(|| "cannot load Azure credentials")?).clone()
                }
            }
        };
        let (signer, context) = (RequestSigner::new(), Context::new());
        signer.sign_request(&context, request, Some(&credential), None).await.map_err(rejected)
    }

    async fn find(&self) -> Result<Credential> {
        let Settings { account_name, account_key, sas_token, .. } = &self.settings;
        let given = |secret: &Option<base::Secret>, name| {
            secret.as_ref().map(|it| it.expose().clone()).or_else(|| variable(name))
        };
        if let Some(token) = given(sas_token, "LITESTREAM_AZURE_SAS_TOKEN") {
            return Ok(Credential::with_sas_token(token.trim().trim_start_matches('?')));
        }
        if let Some(key) = given(account_key, "LITESTREAM_AZURE_ACCOUNT_KEY") {
            let name = account_name.as_ref().ok_or_else(|| {
                rejected("a key needs its account")
                    .with_hint("write abs://ACCOUNT@CONTAINER, or set account-name")
            })?;
            BASE64_STANDARD.decode(key.trim()).map_err(|_| rejected("the key is not base64"))?;
            return Ok(Credential::with_shared_key(name, key.trim()));
        }
        if self.settings.service_url()?.starts_with("http:") {
            return Err(rejected("an http endpoint needs an account key or a SAS token"));
        }
        if variable("AZURE_CLIENT_SECRET").is_some() {
            self.ask(ClientSecretCredentialProvider::new()).await
        } else if variable("AZURE_CLIENT_CERTIFICATE_PATH").is_some() {
            self.ask(ClientCertificateCredentialProvider::new()).await
        } else if variable("AZURE_FEDERATED_TOKEN_FILE").is_some() {
            self.ask(WorkloadIdentityCredentialProvider::new()).await
        } else if let Some(url) = variable("IDENTITY_ENDPOINT") {
            self.managed_identity(&url, "2019-08-01").await
        } else {
            self.of_this_machine().await
        }
    }

    /// The virtual machine's identity comes first on Azure, and the user's elsewhere.
    async fn of_this_machine(&self) -> Result<Credential> {
        let identity = self.managed_identity(METADATA_URL, "2018-02-01");
        let user = self.ask(AzureCliCredentialProvider::new());
        let tag = std::fs::read_to_string("/sys/class/dmi/id/chassis_asset_tag");
        if tag.is_ok_and(|tag| tag.trim() == "7783-7084-3265-9085-8269-3286-77") {
            return match identity.await {
                Err(error) => user.await.map_err(|_| error),
                found => found,
            };
        }
        match user.await {
            Err(error) => match timeout(METADATA_SEARCH_TIME, identity).await {
                Ok(Ok(found)) => Ok(found),
                _ => Err(error.during("there is no key and no managed identity, and az failed")),
            },
            found => found,
        }
    }

    async fn ask(
        &self,
        source: impl ProvideCredential<Credential = Credential>,
    ) -> Result<Credential> {
        let context = Context::new()
            .with_env(OsEnv)
            .with_file_read(self.outside.clone())
            .with_http_send(self.outside.clone())
            .with_command_execute(self.outside.clone());
        match source.provide_credential(&context).await {
            Ok(found) => {
                found.ok_or_else(|| rejected("set AZURE_TENANT_ID and AZURE_CLIENT_ID too"))
            }
            Err(error) if error.is_retryable() => Err(failure::unreachable(error)),
            Err(error) => Err(rejected(error)),
        }
    }

    async fn managed_identity(&self, url: &str, version: &str) -> Result<Credential> {
        let query = query_string(&[
            ("api-version", version),
            ("resource", "https://storage.azure.com/"),
            ("client_id", &variable("AZURE_CLIENT_ID").unwrap_or_default()),
        ]);
        let mut request = Request::get(format!("{url}?{query}")).header("metadata", "true");
        if let Some(secret) = variable("IDENTITY_HEADER").filter(|_| url != METADATA_URL) {
            request = request.header("x-identity-header", secret);
        }
        let reply = self.outside.send(request.body(Bytes::new()).map_err(rejected)?).await?;
        let json: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        let no_token =
            || rejected(format!("the managed identity has no token ({})", reply.status()));
        let token = json["access_token"].as_str().ok_or_else(no_token)?;
        let end = json["expires_on"].as_i64().or_else(|| json["expires_on"].as_str()?.parse().ok());
        let end = end.and_then(|second| Timestamp::from_second(second).ok());
        Ok(Credential::with_bearer_token(
            token,
            end.or(Some(Timestamp::now() + RENEW_EARLY_BY * 5)),
        ))
    }
}

/// The network, the files and the programs that the library's sources use.
#[derive(Clone, Debug)]
struct Outside(Arc<Http>);

impl Outside {
    /// An outage of the source must not pass for bad credentials.
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let reply = self.0.exchange(request).await?;
        let error = failure::of_status(reply.status().as_u16(), "from the source of tokens");
        if error.kind == Kind::Unavailable { Err(error) } else { Ok(reply) }
    }
}

impl HttpSend for Outside {
    async fn http_send(&self, request: Request<Bytes>) -> reqsign_core::Result<Response<Bytes>> {
        self.send(request).await.map_err(|error| {
            let is_outage = error.kind == Kind::Unavailable;
            reqsign_core::Error::unexpected(error.message).set_retryable(is_outage)
        })
    }
}

impl FileRead for Outside {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        Ok(std::fs::read(path)?)
    }
}

impl CommandExecute for Outside {
    /// `az` takes seconds to start, which is no silence of the provider's.
    async fn command_execute<'a>(
        &'a self,
        program: &'a str,
        args: &'a [&'a str],
    ) -> reqsign_core::Result<CommandOutput> {
        let mut command = tokio::process::Command::new(program);
        let running = timeout(COMMAND_TIME_MAX, command.args(args).kill_on_drop(true).output());
        let output = Progress::left_to(running).await.map_err(std::io::Error::from)?;
        let std::process::Output { status, stdout, stderr } = output?;
        Ok(CommandOutput { status: status.code().unwrap_or(-1), stdout, stderr })
    }
}
