//! The names of the checks, as `enforce`, records and metrics spell them.

/// The questions that are asked of a connection.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CheckName {
    SourceSan,
    OriginalSourceSan,
    ServerSan,
    SniAllowed,
    ClientAllowed,
    NotRevoked,
    MemberSan,
}

impl CheckName {
    pub(crate) const ALL: [Self; 7] = [
        Self::SourceSan,
        Self::OriginalSourceSan,
        Self::ServerSan,
        Self::SniAllowed,
        Self::ClientAllowed,
        Self::NotRevoked,
        Self::MemberSan,
    ];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::SourceSan => "source_san",
            Self::OriginalSourceSan => "original_source_san",
            Self::ServerSan => "server_san",
            Self::SniAllowed => "sni_allowed",
            Self::ClientAllowed => "client_allowed",
            Self::NotRevoked => "not_revoked",
            Self::MemberSan => "member_san",
        }
    }
}
