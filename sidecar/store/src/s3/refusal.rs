//! What the SDK's errors mean.

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use base::{Error, printable};

use super::bucket::Bucket;
use crate::{S3Location, failure};

/// An error, with the status and the S3 code for callers that expect some of them.
pub struct Refusal {
    /// Zero where there was no reply.
    pub status: u16,
    pub code: String,
    pub error: Error,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

impl Bucket {
    pub fn refusal<E>(&self, error: SdkError<E>) -> Refusal
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let Some(reply) = error.raw_response() else {
            return Refusal { status: 0, code: String::new(), error: unanswered(&error) };
        };
        let (status, code) = (reply.status().as_u16(), error.code().unwrap_or_default());
        let misdirected = matches!(status, 301 | 307)
            || matches!(
                code,
                "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException"
            );
        let error = match region_in(reply).filter(|_| misdirected) {
            Some(region) => self.elsewhere(region),
            None => self.answered(status, code, error.message().unwrap_or_default()),
        };
        Refusal { status, code: code.into(), error }
    }

    /// A region that was only a guess is corrected, and the request may be repeated.
    fn elsewhere(&self, region: &str) -> Error {
        let message = format!("the bucket {} is in the region {region}", self.settings.bucket);
        if self.settings.region.as_ref().is_some_and(|given| !given.is_empty()) {
            return Error::failed(message).with_hint(format!("set region to {region}, or omit it"));
        }
        self.move_to(region);
        Error::unavailable(message)
    }

    pub fn answered(&self, status: u16, code: &str, message: &str) -> Error {
        let said = if code.is_empty() { message.into() } else { format!("{code}: {message}") };
        let as_status = |meant| {
            let error = failure::of_status(meant, &said);
            let message = error.message.replacen(&meant.to_string(), &status.to_string(), 1);
            Error { message, ..error }
        };
        match code {
            "NoSuchBucket" => failure::no_bucket(&self.settings.bucket),
            "InvalidAccessKeyId"
            | "SignatureDoesNotMatch"
            | "ExpiredToken"
            | "InvalidToken"
            | "InvalidTokenId"
            | "TokenRefreshRequired"
            | "InvalidSecurity" => as_status(401),
            "AccessDenied" => as_status(403),
            "SlowDown" => as_status(429),
            "RequestTimeout"
            | "RequestCanceled"
            | "InternalError"
            | "IncompleteBody"
            | "BadDigest"
            | "ConditionalRequestConflict"
            | "OperationAborted" => as_status(503),
            "RequestTimeTooSkewed" => as_status(400).with_hint("set this machine's clock"),
            "XAmzContentSHA256Mismatch" => as_status(400).with_hint("try changing sign-payload"),
            "MissingContentMD5" => as_status(400).with_hint("set require-content-md5 to true"),
            "" if status < 400 || status == 404 => not_s3(&format!("HTTP {status}")),
            _ => failure::of_status(status, &said),
        }
    }
}

pub fn not_s3(sign: &str) -> Error {
    Error::failed(format!("the endpoint does not answer as S3 does ({sign})"))
        .with_hint("check endpoint and force-path-style")
}

fn region_in(reply: &HttpResponse) -> Option<&str> {
    let in_body = || {
        let body = str::from_utf8(reply.body().bytes()?).ok()?;
        Some(body.split_once("<Region>")?.1.split_once("</Region>")?.0)
    };
    let region = reply.headers().get("x-amz-bucket-region").or_else(in_body);
    region.filter(|region| !region.is_empty() && S3Location::is_region(region))
}

/// The request could not be signed, or could not be delivered.
fn unanswered(error: &(dyn std::error::Error + 'static)) -> Error {
    let ours = failure::causes(error).find_map(|cause| cause.downcast_ref::<Error>());
    let signing = failure::causes(error).find_map(|cause| cause.downcast_ref::<CredentialsError>());
    let tell = |error| {
        let causes: Vec<String> = failure::causes(error).skip(1).map(|c| c.to_string()).collect();
        printable(&causes.join(": ").split_whitespace().collect::<Vec<_>>().join(" "))
    };
    match (signing, ours) {
        (Some(CredentialsError::CredentialsNotLoaded(_)), _) => failure::credentials(
            "no AWS credentials were found",
        )
        .with_hint("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE for a profile"),
        (Some(_), Some(ours)) => ours.clone().during("cannot load AWS credentials"),
        (Some(signing), None) => {
            failure::credentials(format!("cannot load AWS credentials: {}", tell(signing)))
        }
        (None, Some(ours)) => ours.clone(),
        (None, None) => Error::failed(format!("cannot make a request: {}", tell(error))),
    }
}
