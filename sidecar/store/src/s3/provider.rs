//! How the services that speak S3 differ. Each is recognised by its endpoint.

use url::Url;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Amazon,
    Backblaze,
    Filebase,
    Google,
    R2,
    Supabase,
    Tigris,
    Other,
}

impl Provider {
    pub fn at(endpoint: Option<&Url>) -> Self {
        let Some(endpoint) = endpoint else { return Self::Amazon };
        let host = format!(".{}", endpoint.host_str().unwrap_or_default());
        [
            (".amazonaws.com", Self::Amazon),
            (".backblazeb2.com", Self::Backblaze),
            (".filebase.com", Self::Filebase),
            (".googleapis.com", Self::Google),
            (".r2.cloudflarestorage.com", Self::R2),
            (".supabase.co", Self::Supabase),
            (".storage.tigris.dev", Self::Tigris),
            (".t3.storage.dev", Self::Tigris),
        ]
        .into_iter()
        .find_map(|(domain, provider)| host.ends_with(domain).then_some(provider))
        .unwrap_or(Self::Other)
    }

    /// These may ignore `If-None-Match` on a write without a word, so it is not relied on.
    pub fn has_create_only(self) -> bool {
        !matches!(self, Self::Backblaze | Self::Filebase | Self::Google | Self::Supabase)
    }

    pub fn parts_at_once(self) -> usize {
        if self == Self::R2 { 2 } else { 4 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_is_told_by_whole_labels_of_the_host() {
        for (endpoint, provider) in [
            ("https://S3.eu-west-1.amazonaws.com/", Provider::Amazon),
            ("https://t3.storage.dev", Provider::Tigris),
            ("https://fly.storage.tigris.dev", Provider::Tigris),
            ("https://abc.r2.cloudflarestorage.com", Provider::R2),
            ("https://x.supabase.co/storage/v1/s3", Provider::Supabase),
            ("https://storage.googleapis.com", Provider::Google),
            ("https://notamazonaws.com", Provider::Other),
            ("http://127.0.0.1:9000/backblazeb2.com", Provider::Other),
        ] {
            assert_eq!(Provider::at(Some(&endpoint.parse().unwrap())), provider, "{endpoint}");
        }
    }
}
