//! Which servers to trust.

use std::sync::{Arc, LazyLock};

use base::{Context, Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, SignatureScheme};
use rustls_platform_verifier::Verifier;

use crate::variable;

/// Trusts the system's roots and those in `AWS_CA_BUNDLE`. With none, as in a bare container, it
/// trusts Mozilla's, which are built in.
pub fn config() -> Result<ClientConfig> {
    static CONFIG: LazyLock<Result<ClientConfig>> = LazyLock::new(load);
    CONFIG.clone()
}

fn load() -> Result<ClientConfig> {
    let mut extra = Vec::new();
    if let Some(path) = variable("AWS_CA_BUNDLE") {
        let action = || format!("cannot read AWS_CA_BUNDLE {path}");
        let bundle = std::fs::read(&path).during(action)?;
        let certificates = CertificateDer::pem_slice_iter(&bundle).collect::<Result<_, _>>();
        extra = certificates.map_err(Error::failed).during(action)?;
    }
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let with = |roots: &[CertificateDer<'static>]| {
        Verifier::new_with_extra_roots(roots.iter().cloned(), provider.clone())
    };
    let unusable = |error| Error::failed(error).during("cannot load the trusted certificates");
    let platform = match with(&extra) {
        Err(_) if extra.is_empty() => with(webpki_root_certs::TLS_SERVER_ROOT_CERTS),
        loaded => loaded,
    };
    let verifier = Arc::new(Trust { platform: platform.map_err(unusable)?, extra });
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    Ok(builder
        .map_err(unusable)?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth())
}

pub fn system_has_roots() -> bool {
    !rustls_native_certs::load_native_certs().certs.is_empty()
}

/// The platform's verifier, but a server may also present a trusted certificate as its own.
///
/// `openssl req -x509` marks a self-signed certificate as an authority, which webpki does not allow
/// a server to present. Go and OpenSSL accept it.
#[derive(Debug)]
struct Trust {
    platform: Verifier,
    extra: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.platform.verify_server_cert(own, intermediates, name, ocsp, now) {
            // webpki checks the dates before it gets to this error.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(cause)))
                if matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)) =>
            {
                let system = rustls_native_certs::load_native_certs().certs;
                if !self.extra.iter().chain(&system).any(|trusted| trusted == own) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                rustls::client::verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.platform.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.platform.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.platform.supported_verify_schemes()
    }
}
