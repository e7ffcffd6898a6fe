//! Certificates that are out of date, from the wrong CA, or unfit for their use.

use std::path::Path;

use super::commands::{path, show_certificate};
use super::signing::{kubeadm_name, reissue, renew};
use super::{Diagnosis, sentence};
use crate::doctor::facts::Facts;
use crate::doctor::finding::Finding;
use crate::doctor::finding::Severity::{Error, Warning};
use crate::doctor::symptom::{CertFile, Flaw, Holder, Part, Party, Role, Side, Symptom};
use crate::pki::Usage;

pub(super) fn flawed(facts: &Facts, out: &mut Diagnosis) {
    for event in &facts.events {
        if let Symptom::Flawed { flaw, holder } = &event.symptom {
            out.add(judge(facts, *flaw, holder).seen(event));
        } else if let Symptom::NoSuchFile(part, file) = &event.symptom {
            out.add(missing(*part, file).seen(event));
        }
    }
}

fn missing(part: Part, file: &Path) -> Finding {
    let (id, what) = match part {
        Part::Certificate => ("untrusted-certificate", "certificate"),
        Part::Key => ("key-mismatch", "key"),
        Part::Ca | Part::Crl => ("untrusted-certificate", "CA file"),
    };
    let finding = Error
        .finding(id, format!("The {what} {} does not exist.", file.display()))
        .advise("Correct the path, or put the file back; look for a copy:")
        .paste(format!("ls -la {}", path(file.parent().unwrap_or(file))));
    match (part, kubeadm_name(file)) {
        (Part::Ca | Part::Crl, _) => {
            finding.advise("Or copy it from another member. Do not make a new CA.")
        }
        (_, None) => finding.advise("Or issue a new certificate and key from the cluster's CA."),
        (Part::Key, Some(name)) => finding
            .advise("Or make a new key, and a certificate like the old one for it:")
            .paste(format!("kubeadm certs renew {name}")),
        (Part::Certificate, Some(name)) => {
            // kubeadm makes a pair only where neither file is.
            let key = path(&file.with_extension("key"));
            finding
                .advise("Or make a new pair. Add the cluster's `--config` if the default route is not etcd's:")
                .paste(format!("[ ! -e {key} ] || mv {key} {key}~; kubeadm init phase certs {name}"))
        }
    }
}

fn judge(facts: &Facts, flaw: Flaw, holder: &Holder) -> Finding {
    let file = file_of(facts, flaw, holder);
    let (cert, ca) = (path(&file.cert), path(&file.ca));
    let subject = sentence(holder);
    let place = match holder {
        Holder::File(_) => String::new(),
        Holder::Logger(_) => " where this was logged".to_owned(),
        Holder::Caller(party) | Holder::Server(party)
            if party.host.as_ref().is_some_and(|it| !it.is_loopback()) =>
        {
            format!(" on {}", Party { port: None, ..party.clone() })
        }
        _ => " on that node".to_owned(),
    };
    let renewal = |finding: Finding| match (holder, file.role) {
        (_, Role::Ca) => finding
            .advise("Make a new CA certificate from the same key, and then copy it to every node:")
            .paste_all(renew(&file)),
        (Holder::File(_), _) => finding.advise("Renew it:").paste_all(renew(&file)),
        _ => finding
            .advise(format!("Find it{place}, and renew it. With kubeadm:"))
            .paste("kubeadm certs check-expiration")
            .paste_all(renew(&file)),
    };
    match flaw {
        Flaw::Expired => renewal(Error.finding("certificate-expired", format!("{subject} has expired."))),
        Flaw::Expiring => renewal(Warning.finding("certificate-expiring", format!("{subject} expires within 30 days."))),
        Flaw::NotYetValid => Error
            .finding("certificate-expired", format!("{subject} is not valid yet."))
            .advise(match facts.live {
                true => "This node's clock is probably behind. Check it, and set it right:",
                false => "The clock of the node that logged this is probably behind. Check it there, and set it right:",
            })
            .paste("timedatectl status")
            .advise(format!("Only if that clock is right: mend the clock where the certificate was made, and renew it{place}:"))
            .paste_all(renew(&file)),
        Flaw::Lacks(usage) => {
            let is_gateway = usage == Usage::Client && file.role == Role::Server;
            let finding = match (is_gateway, holder) {
                (true, Holder::File(_)) => {
                    Warning.finding("missing-key-usage", format!("{subject} lacks clientAuth, so etcd's HTTP gateway cannot dial etcd."))
                }
                (true, _) => Warning.finding(
                    "missing-key-usage",
                    format!("{subject} lacks clientAuth; from etcd's own node, that is most often the server certificate, used by its HTTP gateway."),
                ),
                (false, _) => Error.finding("missing-key-usage", format!("{subject} lacks the key usage {usage}.")),
            };
            finding.advise(format!("Reissue it{place} with both serverAuth and clientAuth:")).paste_all(reissue(&file, &[]))
        }
        Flaw::Untrusted => {
            let finding = match holder {
                // Only etcd's gateway is sure to check the server certificate against this CA.
                Holder::File(file) => (if file.role == Role::Server { Warning } else { Error })
                    .finding("untrusted-certificate", format!("{subject} is not signed by the CA in {}.", file.ca.display())),
                _ => Error.finding("untrusted-certificate", format!("{subject} is not signed by a CA that the other side trusts.")),
            };
            let is_for_client = match holder {
                Holder::Server(server) => server.side != Some(Side::Peer),
                Holder::Logger(role) => *role == Role::Server,
                other => *other == Holder::Unknown,
            };
            let finding = match is_for_client && !facts.live {
                true => finding
                    .advise("The client may not have been given the CA of etcd (the API server: --etcd-cafile). For etcdctl, add:")
                    .paste(format!("--cacert={ca} --cert={cert} --key={}", path(&file.key))),
                false => finding,
            };
            finding
                .advise("Every node must have the same CA. Compare this between them:")
                .paste(format!("openssl x509 -in {ca} -noout -fingerprint -sha256 && openssl verify -CAfile {ca} {cert}"))
                .advise(format!("Copy the cluster's CA over one that differs, then sign the certificate again{place}:"))
                .paste_all(renew(&file))
        }
        Flaw::Absent => Warning
            .finding("untrusted-certificate", match holder {
                Holder::Caller(party) => sentence(format!("{party} presents no certificate: it has none, or one from another CA.")),
                _ => "The client presents no certificate: it has none, or one from another CA.".to_owned(),
            })
            .advise("Give it one from etcd's CA (etcdctl: --cert and --key; the API server: --etcd-certfile). To test one:")
            .paste(format!("openssl verify -CAfile {ca} {cert}")),
        Flaw::KeyMismatch => {
            let summary = match holder {
                Holder::File(file) => format!("{} is not the key of {subject}.", file.key.display()),
                _ => "A key file is not the key of its certificate.".to_owned(),
            };
            let server = facts.cert_file(Role::Server, None);
            let others = (*holder == Holder::Unknown).then_some(&server);
            let compare = |file: &CertFile| {
                format!("openssl x509 -in {} -noout -pubkey | sha256sum; openssl pkey -in {} -pubout | sha256sum", path(&file.cert), path(&file.key))
            };
            Error
                .finding("key-mismatch", summary)
                .advise("A pair gives the same sum twice:")
                .paste_all([&file].into_iter().chain(others).map(compare))
                .advise("Put the right key back, or make a certificate for this one:")
                .paste_all(renew(&file))
        }
    }
}

/// The file that the holder most likely presents.
fn file_of(facts: &Facts, flaw: Flaw, holder: &Holder) -> CertFile {
    let (party, role) = match holder {
        Holder::File(file) => return file.clone(),
        Holder::Logger(role) => return facts.cert_file(*role, None),
        Holder::Unknown => return facts.cert_file(Role::Peer, None),
        Holder::Server(party) | Holder::Caller(party) if party.side == Some(Side::Peer) => {
            (party, Role::Peer)
        }
        Holder::Server(party) => (party, Role::Server),
        Holder::Caller(party) if flaw == Flaw::Lacks(Usage::Client) && is_gateway(facts, party) => {
            (party, Role::Server)
        }
        Holder::Caller(party)
            if party.side.is_some() || party.ip().is_some_and(|ip| ip.is_loopback()) =>
        {
            (party, Role::ApiClient)
        }
        Holder::Caller(party) => (party, Role::Peer),
    };
    facts.cert_file(role, party.host.as_ref())
}

/// etcd's gateway dials from its own node, and logs the refusal that it gets.
fn is_gateway(facts: &Facts, caller: &Party) -> bool {
    let refused_itself = facts.events.iter().any(|event| match &event.symptom {
        Symptom::Disliked(Holder::Caller(to)) => {
            to.side == Some(Side::Client) && to.host == caller.host
        }
        _ => false,
    });
    let mut listened = facts.etcds.iter().flat_map(|etcd| &etcd.listen_client_urls);
    let is_local = caller.side == Some(Side::Client)
        && listened.any(|url| Some(&url.host) == caller.host.as_ref());
    refused_itself || is_local || caller.ip().is_some_and(|ip| ip.is_loopback())
}

/// `remote error: tls: bad certificate`, where nothing else says why.
pub(super) fn disliked(facts: &Facts, out: &mut Diagnosis) {
    let causes = [
        "endpoint-not-in-certificate",
        "loopback-only",
        "foreign-certificate",
        "missing-key-usage",
        "certificate-expired",
        "untrusted-certificate",
    ];
    if out.findings.has_any(&causes) {
        return;
    }
    for event in &facts.events {
        let (id, who, role, first) = match &event.symptom {
            Symptom::Disliked(Holder::Server(by)) => (
                "endpoint-not-in-certificate",
                format!("{by} refuses etcd's certificate"),
                if by.side == Some(Side::Peer) { Role::Peer } else { Role::Server },
                "endpoint-not-in-certificate, if the SANs lack the address that it dials.",
            ),
            Symptom::Disliked(Holder::Caller(by)) => (
                "untrusted-certificate",
                format!("{by} refuses the certificate that it is dialled with"),
                if by.side == Some(Side::Peer) { Role::Peer } else { Role::ApiClient },
                "A CN or host name that its --peer-cert-allowed-cn or -hostname does not list.",
            ),
            _ => continue,
        };
        let finding = Error
            .finding(id, sentence(format!("{who}; only its own log says why.")))
            .seen(event)
            .advise("The certificate tells the causes apart:")
            .paste(show_certificate(&facts.cert_file(role, None)))
            .advise(first)
            .advise("untrusted-certificate, if the issuer is not the CA that the other side has.")
            .advise("certificate-expired, if the dates are past; missing-key-usage, if serverAuth or clientAuth is missing.");
        out.add(finding);
    }
}
