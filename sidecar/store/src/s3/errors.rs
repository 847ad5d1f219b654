//! What the SDK's errors mean.

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use base::{Error, printable};

use crate::failure::{self, RequestError};
use crate::names::is_region;

/// The error, and the bucket's region if the request was signed for another one.
pub fn classify<'a, E>(error: &'a SdkError<E>, bucket: &str) -> (RequestError, Option<&'a str>)
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let Some(reply) = error.raw_response() else { return (unanswered(error).into(), None) };
    let (status, code) = (reply.status().as_u16(), error.code().unwrap_or_default());
    let misdirected = matches!(status, 301 | 307)
        || matches!(code, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException");
    let error = of_code(status, code, error.message().unwrap_or_default(), bucket);
    (RequestError { status, code: code.into(), error }, region_in(reply).filter(|_| misdirected))
}

pub fn of_code(status: u16, code: &str, message: &str, bucket: &str) -> Error {
    let said = if code.is_empty() { message.into() } else { format!("{code}: {message}") };
    let like = |meant| failure::of_status_meaning(meant, status, &said);
    match code {
        "NoSuchBucket" => failure::no_bucket(bucket),
        "InvalidAccessKeyId"
        | "SignatureDoesNotMatch"
        | "ExpiredToken"
        | "InvalidToken"
        | "InvalidTokenId"
        | "TokenRefreshRequired"
        | "InvalidSecurity" => like(401),
        "AccessDenied" => like(403),
        "SlowDown" => like(429),
        "RequestTimeout"
        | "RequestCanceled"
        | "InternalError"
        | "IncompleteBody"
        | "BadDigest"
        | "ConditionalRequestConflict"
        | "OperationAborted" => like(503),
        "RequestTimeTooSkewed" => like(400).with_hint("set this machine's clock"),
        "XAmzContentSHA256Mismatch" => like(400).with_hint("try changing sign-payload"),
        "MissingContentMD5" => like(400).with_hint("set require-content-md5 to true"),
        "" if status < 400 || status == 404 => not_s3(&format!("HTTP {status}")),
        _ => like(status),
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
    region.filter(|region| is_region(region))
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
