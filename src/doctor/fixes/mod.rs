//! Turns the [`Remedy`] that a rule chose into steps for the node's distribution.
//!
//! The safest lasting cure comes first. No step changes by hand what a manager owns, such as
//! keepalived's address, and no step names a path that was neither seen nor the distribution's.

mod address;
mod certificates;
mod clients;
mod etcd_flags;
mod join;
mod kubeadm;
mod membership;
mod network;
mod openssl;
mod proxy;
mod remedy;
mod shell;
mod signing;
mod source;
mod step;
mod target;

pub(super) use self::remedy::{Certificate, Remedy};
pub(super) use self::source::are_near;
pub(crate) use self::step::Step;
pub(super) use self::target::Target;

/// What to do about a finding. Every string is safe to print.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Fix {
    pub(crate) steps: Vec<Step>,
}

impl Fix {
    pub(super) fn new(remedies: &[Remedy], target: &Target<'_>) -> Self {
        let mut fix = Self::default();
        for step in remedies.iter().flat_map(|remedy| steps(remedy, target)) {
            let step = step.finish(target.node.as_deref());
            if !fix.steps.contains(&step) {
                fix.steps.push(step);
            }
        }
        fix
    }

    /// Settings and commands, with the prose as shell comments so that it is harmless when pasted.
    pub(crate) fn lines(&self) -> Vec<String> {
        let previous = [None].into_iter().chain(self.steps.iter().map(Some));
        self.steps.iter().zip(previous).flat_map(|(step, previous)| step.lines(previous)).collect()
    }
}

fn steps(remedy: &Remedy, target: &Target<'_>) -> Vec<Step> {
    match remedy {
        Remedy::CorrectSource { wrong, right, vip_origin } => {
            source::correct(target, wrong, right.as_ref(), vip_origin.as_deref())
        }
        Remedy::NarrowIfVip(address) => source::narrow_if_vip(target, address),
        Remedy::DiagnoseJoin => source::diagnose_join(target),
        Remedy::RunDoctor => source::find_cause(target),
        Remedy::ExemptFromNat { seen } => source::exempt_from_nat(target, *seen),
        Remedy::MatchNames { source, sans } => certificates::match_names(target, source, sans),
        Remedy::IssueOwnCertificate { host, copied_to } => {
            signing::issue_own(target, host, copied_to.as_deref())
        }
        Remedy::AddToCertificate { certificate, host } => {
            signing::add_host(target, certificate, host)
        }
        Remedy::CoverEndpoint { server, wanted, covered, list } => {
            clients::cover_endpoint(target, server, wanted, covered, list.as_ref())
        }
        Remedy::UpgradeClient => clients::upgrade(),
        Remedy::Renew(certificate) => signing::renew(target, certificate),
        Remedy::RenewOrCorrectClock(certificate) => {
            certificates::renew_or_correct_clock(target, certificate)
        }
        Remedy::CorrectClock(certificate) => certificates::correct_clock(target, certificate),
        Remedy::AddKeyUsages(certificate) => signing::add_key_usages(target, certificate),
        Remedy::ShareCa(certificate) => certificates::share_ca(target, certificate),
        Remedy::GiveClientCa => clients::give_ca(target),
        Remedy::GiveClientCertificate => clients::give_certificate(target),
        Remedy::ReplaceRevoked(certificate) => certificates::replace_revoked(target, certificate),
        Remedy::AllowName(side) => certificates::allow_name(*side),
        Remedy::MatchKey(certificate) => certificates::match_key(target, certificate),
        Remedy::RepairFile { part, path, problem } => {
            certificates::repair_file(target, *part, path, *problem)
        }
        Remedy::InspectCertificate(certificate) => certificates::inspect(target, certificate),
        Remedy::ListenBeyondLoopback { host, side } => {
            address::listen_beyond_loopback(target, host, *side)
        }
        Remedy::ExposeMetrics(host) => etcd_flags::expose_metrics(target, host),
        Remedy::ListenOnAddress(name) => address::listen_on_address(target, name.as_ref()),
        Remedy::ReplaceEndpoints(list) => clients::replace_endpoints(target, list),
        Remedy::RemoveBootstrapAnnotation => clients::remove_bootstrap_annotation(),
        Remedy::RestoreAddress { absent, local, seems_floating } => {
            address::restore(target, absent, *local, *seems_floating)
        }
        Remedy::AdvertiseOwnAddress { vip_url, local, side } => {
            address::advertise_own(target, vip_url, *local, *side)
        }
        Remedy::JoinWith(right) => join::advertise(target, *right),
        Remedy::ChooseAddress { right } => etcd_flags::choose_address(target, right.as_ref()),
        Remedy::FreeAddress(address) => network::free_address(address),
        Remedy::EnableSanCheck => etcd_flags::enable_san_check(),
        Remedy::StorePeerUrls { member, urls } => membership::correct_urls(target, member, urls),
        Remedy::MatchStoredMembers { is_list_whole } => {
            membership::match_stored(target, *is_list_whole)
        }
        Remedy::MatchInitialCluster(conflict) => {
            membership::match_initial_cluster(target, conflict)
        }
        Remedy::RemoveStaleMember(host) => vec![membership::remove_stale(target, host.as_ref())],
        Remedy::UseTunnel { tunnel, peers_use_tls } => proxy::use_tunnel(*tunnel, *peers_use_tls),
        Remedy::CheckTunnel => proxy::check_tunnel(),
        Remedy::BypassProxy { hosts } => proxy::bypass(target, hosts),
        Remedy::ChangeScheme { server, serves_tls, list } => {
            clients::change_scheme(target, server, *serves_tls, list.as_ref())
        }
        Remedy::FindPlaintextUrl => clients::find_plaintext_url(target),
        Remedy::Reach { server, obstacle } => network::reach(target, server, *obstacle),
        Remedy::Reconnect { port } => network::reconnect(target, *port),
        Remedy::LoosenReversePathFilter => network::loosen_reverse_path_filter(),
        Remedy::ReadEtcdLog => network::read_etcd_log(target),
        Remedy::CheckListener => proxy::check_listener(),
        Remedy::ProbeMetricsPort => network::probe_metrics_port(),
        Remedy::CheckLoad => network::check_load(),
        Remedy::CompleteProtection(cure) => proxy::complete_protection(cure),
        Remedy::Alternative(remedy) => step::alternatively(steps(remedy, target)),
        Remedy::MendCause { id } => {
            vec![Step::new(format!("Mend the \"{id}\" finding first: this one follows from it"))]
        }
    }
}
