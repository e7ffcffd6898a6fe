//! `sourcepin audit`: what the records prove.

use clap::Args;

use super::{Exit, fail};

#[derive(Args)]
pub(super) struct AuditArgs {}

pub(super) fn audit(_: AuditArgs) -> Exit {
    fail(Exit::Usage, "`audit` is not built yet")
}
