//! A web page's origin, spelled as browsers send it.

use serde::Deserialize;
use ureq::http::Uri;

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Origin(pub String);

impl TryFrom<String> for Origin {
    type Error = String;

    fn try_from(typed: String) -> Result<Self, String> {
        let uri: Uri = typed.to_ascii_lowercase().parse().unwrap_or_default();
        match (uri.scheme_str(), uri.host(), uri.port_u16()) {
            _ if typed == "*" => Ok(Self(typed)),
            (Some(scheme), Some(host), port) if uri.path() == "/" && !host.contains('*') => {
                let port = port.filter(|&port| !matches!((scheme, port), ("http", 80) | ("https", 443)));
                Ok(Self(format!(
                    "{scheme}://{host}{}",
                    port.map(|port| format!(":{port}")).unwrap_or_default()
                )))
            }
            _ => Err(format!(
                "{typed:?} is not an origin; write a scheme and a whole host, as in \"https://chat.example.com\""
            )),
        }
    }
}
