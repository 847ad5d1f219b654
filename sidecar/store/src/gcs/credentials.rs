//! Access tokens from Google's application default credentials.
//!
//! `gcloud-auth` lacks two types of account, takes an outage for bad credentials, and panics on a
//! system with no trust roots. So tokens are fetched here, through our own HTTP client.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base::clock::{Clock, SystemClock};
use base::{Context, Error, Kind, Result, Secret, printable};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::Request;
use http::request::Builder;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::http::Http;
use crate::{failure, variable};

pub const ACTION: &str = "cannot load Google credentials";
const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
const METADATA_HOST: &str = "169.254.169.254";
const TOKEN_SECONDS: u64 = 3600;
const RENEW_EARLY_BY: Duration = Duration::from_mins(1);
const REQUEST_TIME_MAX: Duration = Duration::from_secs(10);
/// Outside Google Cloud nothing may answer at the metadata server's address.
const METADATA_SEARCH_TIME: Duration = Duration::from_millis(1500);

pub struct Tokens {
    http: Arc<Http>,
    /// `None` to ask the metadata server.
    account: Option<Secret<Value>>,
    /// With the uptime at which to renew it.
    current: Mutex<Option<(Secret, Duration)>>,
}

/// The JSON of the user's account, if there is one.
pub fn account() -> Result<Option<Secret<Value>>> {
    let read = |path: PathBuf| {
        std::fs::read(&path).map_err(|error| rejected(format!("{}: {error}", path.display())))
    };
    let home = || Some(std::env::home_dir()?.join(".config/gcloud"));
    let gcloud = variable("CLOUDSDK_CONFIG").map(PathBuf::from).or_else(home);
    let gcloud = gcloud.map(|dir| dir.join("application_default_credentials.json"));
    let text = if let Some(path) = variable("GOOGLE_APPLICATION_CREDENTIALS") {
        if path.trim_start().starts_with('{') {
            return Err(rejected("GOOGLE_APPLICATION_CREDENTIALS must name a file, not hold JSON"));
        }
        read(path.into())?
    } else if let Some(text) = variable("GOOGLE_APPLICATION_CREDENTIALS_JSON") {
        BASE64_STANDARD.decode(&text).unwrap_or(text.into())
    } else if let Some(path) = gcloud.filter(|path| path.exists()) {
        read(path)?
    } else {
        return Ok(None);
    };
    let account: Value = serde_json::from_slice(&text).map_err(rejected)?;
    Ok(Some(Secret::new(account)))
}

pub fn rejected(cause: impl ToString) -> Error {
    failure::credentials(printable(&cause.to_string())).with_hint(
        "set GOOGLE_APPLICATION_CREDENTIALS, or run gcloud auth application-default login",
    )
}

impl Tokens {
    pub fn new(http: Arc<Http>, account: Option<Secret<Value>>) -> Self {
        Self { http, account, current: Mutex::default() }
    }

    pub async fn get(&self) -> Result<Secret> {
        let mut current = self.current.lock().await;
        let now = SystemClock.uptime();
        if let Some((token, _)) = current.as_ref().filter(|(_, renewal)| now < *renewal) {
            return Ok(token.clone());
        }
        let reply = match &self.account {
            Some(account) => self.sign_in(account.expose()).await,
            None => self.ask_metadata_server(current.is_some()).await,
        };
        let reply = reply.during(|| ACTION)?;
        let token = Secret::new(field(&reply, "access_token").during(|| ACTION)?);
        let seconds = reply["expires_in"].as_u64().unwrap_or(TOKEN_SECONDS).min(TOKEN_SECONDS);
        let life = Duration::from_secs(seconds).saturating_sub(RENEW_EARLY_BY);
        Ok(current.insert((token, now + life)).0.clone())
    }

    async fn ask_metadata_server(&self, has_answered: bool) -> Result<Value> {
        let named = variable("GCE_METADATA_HOST");
        let host = named.as_deref().unwrap_or(METADATA_HOST);
        let url =
            format!("http://{host}/computeMetadata/v1/instance/service-accounts/default/token");
        let request = Request::get(url).header("metadata-flavor", "Google");
        let product = std::fs::read_to_string("/sys/class/dmi/id/product_name").unwrap_or_default();
        if has_answered || named.is_some() || product.starts_with("Google") {
            return json(&self.send(request, String::new()).await?);
        }
        // Only a reply tells whether there is such a server.
        let search = self.http.exchange(request.body(Bytes::new()).map_err(rejected)?);
        match tokio::time::timeout(METADATA_SEARCH_TIME, search).await {
            Ok(Ok(reply)) if reply.headers().contains_key("metadata-flavor") => json(&body(reply)?),
            _ => Err(rejected("there is no credentials file and no metadata server")),
        }
    }

    /// An OAuth reply, with `access_token` and perhaps `expires_in`.
    async fn sign_in(&self, account: &Value) -> Result<Value> {
        let get = |name| field(account, name);
        let token_uri = get("token_uri").unwrap_or(TOKEN_URL);
        let refresh = || {
            Ok::<_, Error>([
                ("grant_type", "refresh_token"),
                ("refresh_token", get("refresh_token")?),
            ])
        };
        let reply = match get("type")? {
            "service_account" => {
                let grant = ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer");
                let assertion = assertion(account, token_uri)?;
                self.post(Request::post(token_uri), &[grant, ("assertion", &assertion)]).await?
            }
            "authorized_user" => {
                let client =
                    [("client_id", get("client_id")?), ("client_secret", get("client_secret")?)];
                self.post(Request::post(token_uri), &[refresh()?, client].concat()).await?
            }
            "external_account_authorized_user" => self.post(to_sts(account)?, &refresh()?).await?,
            "external_account" => self.exchange_identity(account).await?,
            "impersonated_service_account" => {
                get("service_account_impersonation_url")?;
                Box::pin(self.sign_in(&account["source_credentials"])).await?
            }
            other => return Err(rejected(format!("accounts of type {other:?} are not supported"))),
        };
        let Ok(url) = get("service_account_impersonation_url") else { return Ok(reply) };
        let request = Request::post(url)
            .header("authorization", format!("Bearer {}", field(&reply, "access_token")?))
            .header("content-type", "application/json");
        let delegates = account["delegates"].as_array().cloned().unwrap_or_default();
        let lifetime = format!("{TOKEN_SECONDS}s");
        let wish = json!({"scope": [SCOPE], "delegates": delegates, "lifetime": lifetime});
        let reply = json(&self.send(request, wish.to_string()).await?)?;
        Ok(json!({"access_token": reply["accessToken"]}))
    }

    /// Workload identity federation, with another provider's token from a file or a URL.
    async fn exchange_identity(&self, account: &Value) -> Result<Value> {
        let source = &account["credential_source"];
        let subject = match field(source, "file") {
            Ok(path) => {
                std::fs::read(path).map_err(|why| rejected(format!("{path}: {why}")))?.into()
            }
            Err(_) => {
                let headers = source["headers"].as_object().into_iter().flatten();
                let request =
                    headers.fold(Request::get(field(source, "url")?), |request, (name, value)| {
                        request.header(name, value.as_str().unwrap_or_default())
                    });
                self.send(request, String::new()).await?
            }
        };
        let subject = match field(&source["format"], "subject_token_field_name") {
            Ok(name) => field(&json(&subject)?, name)?.to_owned(),
            Err(_) => String::from_utf8_lossy(&subject).trim().to_owned(),
        };
        let project = field(account, "workforce_pool_user_project").ok();
        let options = project.map(|project| json!({"userProject": project}).to_string());
        let mut form = vec![
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
            ("audience", field(account, "audience")?),
            ("scope", SCOPE),
            ("subject_token_type", field(account, "subject_token_type")?),
            ("subject_token", &subject),
        ];
        form.extend(options.as_deref().map(|options| ("options", options)));
        self.post(to_sts(account)?, &form).await
    }

    async fn post(&self, request: Builder, form: &[(&str, &str)]) -> Result<Value> {
        let form = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let request = request.header("content-type", "application/x-www-form-urlencoded");
        json(&self.send(request, form).await?)
    }

    async fn send(&self, request: Builder, content: String) -> Result<Bytes> {
        let exchange = self.http.exchange(request.body(content.into()).map_err(rejected)?);
        let reply = tokio::time::timeout(REQUEST_TIME_MAX, exchange).await;
        body(
            reply
                .map_err(|_| failure::unreachable("the source of credentials did not answer"))??,
        )
    }
}

/// A request to Google's Security Token Service.
fn to_sts(account: &Value) -> Result<Builder> {
    let request = Request::post(field(account, "token_url")?);
    let (Ok(id), Ok(secret)) = (field(account, "client_id"), field(account, "client_secret"))
    else {
        return Ok(request);
    };
    let client = BASE64_STANDARD.encode(format!("{id}:{secret}"));
    Ok(request.header("authorization", format!("Basic {client}")))
}

/// The JWT with which a service account asks for a token.
fn assertion(account: &Value, audience: &str) -> Result<String> {
    let now = SystemClock.now().as_second();
    let claims = json!({
        "iss": field(account, "client_email")?, "scope": SCOPE, "aud": audience,
        "iat": now, "exp": now + TOKEN_SECONDS.cast_signed(),
    });
    let mut header = Header::new(Algorithm::RS256);
    header.kid = field(account, "private_key_id").ok().map(String::from);
    let key = EncodingKey::from_rsa_pem(field(account, "private_key")?.as_bytes());
    key.and_then(|key| jsonwebtoken::encode(&header, &claims, &key)).map_err(rejected)
}

/// An outage stays one, so that it is retried. Any other refusal is about the credentials.
fn body(reply: http::Response<Bytes>) -> Result<Bytes> {
    if reply.status().is_success() {
        return Ok(reply.into_body());
    }
    let error = failure::of_status(reply.status().as_u16(), &String::from_utf8_lossy(reply.body()));
    Err(if error.kind == Kind::Unavailable { error } else { rejected(error) })
}

fn json(bytes: &[u8]) -> Result<Value> {
    serde_json::from_slice(bytes).map_err(|_| rejected("expected JSON"))
}

fn field<'a>(json: &'a Value, name: &str) -> Result<&'a str> {
    let value = json[name].as_str().filter(|value| !value.is_empty());
    value.ok_or_else(|| rejected(format!("{name} is missing")))
}
