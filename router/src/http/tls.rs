//! The server's certificate.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read a certificate in {} ({}); it must be PEM", .0.display(), .1)]
    Certificate(PathBuf, String),
    /// Without the parser's words, which can quote the file.
    #[error("there is no private key in {}; it must be PEM, with no passphrase", .0.display())]
    Key(PathBuf),
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, std::io::Error),
    #[error("the TLS key and certificate cannot be used together: {0}")]
    Mismatch(#[from] tokio_rustls::rustls::Error),
}

#[derive(Clone)]
pub struct Tls(pub(crate) TlsAcceptor);

impl Tls {
    pub fn read(
        certificate: &Path,
        key: &Path,
        read_file: impl Fn(&Path) -> std::io::Result<String>,
    ) -> Result<Self, TlsError> {
        let read = |path: &Path| {
            let text = read_file(path).map_err(|error| TlsError::Unreadable(path.into(), error));
            text.map(|text| text.trim_start_matches('\u{feff}').as_bytes().to_vec())
        };
        let chain = match CertificateDer::pem_slice_iter(&read(certificate)?).collect::<Result<Vec<_>, _>>() {
            Ok(chain) if chain.is_empty() => Err("it has none"),
            chain => chain.map_err(|_| "it is damaged"),
        };
        let chain = chain.map_err(|why| TlsError::Certificate(certificate.into(), why.into()))?;
        let key = PrivateKeyDer::from_pem_slice(&read(key)?).map_err(|_| TlsError::Key(key.into()))?;
        let config = ServerConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        Ok(Self(Arc::new(config).into()))
    }
}
