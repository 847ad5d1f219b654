//! How the services that speak S3 differ. Each is recognised by its endpoint.

use url::Url;

use super::settings::PART_BYTES_MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Amazon,
    Backblaze,
    Filebase,
    Google,
    R2,
    Scaleway,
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
            (".scw.cloud", Self::Scaleway),
            (".supabase.co", Self::Supabase),
            (".storage.tigris.dev", Self::Tigris),
            (".t3.storage.dev", Self::Tigris),
        ]
        .into_iter()
        .find_map(|(domain, provider)| host.ends_with(domain).then_some(provider))
        .unwrap_or(Self::Other)
    }

    /// Whether it enforces `If-None-Match` on a write. `None` if only a probe can tell.
    pub fn has_create_only(self) -> Option<bool> {
        match self {
            Self::Amazon | Self::R2 | Self::Scaleway | Self::Tigris => Some(true),
            Self::Backblaze | Self::Filebase | Self::Google | Self::Supabase => Some(false),
            Self::Other => None,
        }
    }

    pub fn parts_max(self) -> i32 {
        if self == Self::Scaleway { 1_000 } else { 10_000 }
    }

    /// The size that was asked for, or more if an object of `bytes_max` would need too many parts.
    pub fn part_bytes(self, wanted: u64, bytes_max: Option<u64>) -> u64 {
        let needed = bytes_max.unwrap_or(0).div_ceil(self.parts_max() as u64);
        needed.clamp(wanted.min(PART_BYTES_MAX), PART_BYTES_MAX)
    }

    pub fn parts_at_once(self) -> usize {
        if self == Self::R2 { 2 } else { 4 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_grow_to_fit_the_providers_limit() {
        let scaleway = Provider::at(Some(&"https://s3.fr-par.scw.cloud".parse().unwrap()));
        let (wanted, object) = (5 << 20, 20u64 << 30);
        assert_eq!(object.div_ceil(scaleway.part_bytes(wanted, Some(object))), 1_000);
        assert_eq!(Provider::Other.part_bytes(wanted, Some(object)), wanted);
    }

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
