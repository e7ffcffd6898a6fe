//! Facts from this node. Nothing is changed, and what cannot be read is noted and done without.

mod certificates;
mod dial;
mod discover;
mod kernel;
mod links;
mod verdict;

use std::path::PathBuf;

use ipnet::IpNet;

use self::certificates::Credentials;
use self::kernel::Kernel;
use super::facts::{EndpointList, Facts, is_wildcard};
use super::network::Vip;
use super::symptom::{Event, Symptom};
use super::{Report, rules};
use crate::etcd::{Resolver, Url};
use crate::files::Files;
use crate::text::Escaped;

#[derive(Debug, Default)]
pub(crate) struct Request {
    /// sourcepin's config. With neither this nor `etcd`, the usual places are tried.
    pub(crate) config: Option<PathBuf>,
    pub(crate) etcd: Option<PathBuf>,
    pub(crate) vips: Vec<IpNet>,
    pub(crate) endpoints: Vec<Url>,
}

/// What has been learned, and what could not be.
struct Survey {
    facts: Facts,
    notes: Vec<String>,
    files: Files,
    /// etcd's paths are from its settings file: no guess, and none from inside a container.
    paths_are_sure: bool,
}

/// Fails only where a file that the request names is wrong.
pub(crate) async fn examine(request: Request) -> Result<Report, String> {
    let facts = Facts { live: true, ..Facts::default() };
    let mut survey =
        Survey { facts, notes: Vec::new(), files: Files::default(), paths_are_sure: false };
    let kernel = Kernel::read(&mut survey).await;
    let found = discover::etcd(&request, &mut survey)?;
    survey.paths_are_sure = found.was_read;
    let api_server = discover::api_server(&found, &mut survey);
    discover::vips(&found, &mut survey);
    discover::port_probes(&mut survey);
    survey.facts.vips.extend(request.vips.iter().map(|net| Vip::declared(*net, "--vip")));
    if !request.endpoints.is_empty() {
        survey
            .facts
            .endpoint_lists
            .push(EndpointList { name: "--endpoints", urls: request.endpoints });
    }
    let credentials = Credentials::read(&found.settings, &api_server, &mut survey);
    let resolver = Resolver::from_system(&mut survey.files);
    survey.facts.etcds.push(found.settings.clone());
    survey.check_listeners();
    let dialler = dial::Dialler { kernel: &kernel, resolver: &resolver, credentials: &credentials };
    let links = links::try_all(&dialler, &found.settings, &mut survey).await;
    Ok(Report { findings: rules::diagnose(&survey.facts), links, notes: survey.notes })
}

impl Survey {
    fn note(&mut self, note: impl std::fmt::Display) {
        let note = Escaped(&note.to_string()).to_string();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn observe(&mut self, symptom: Symptom, evidence: String) {
        if self
            .facts
            .events
            .iter()
            .all(|event| event.symptom != symptom || event.evidence != evidence)
        {
            self.facts.events.push(Event::once(symptom, evidence));
        }
    }

    /// The failure that etcd would meet as it starts.
    fn check_listeners(&mut self) {
        let etcd = self.facts.etcds[0].clone();
        let urls = etcd
            .listen_peer_urls
            .iter()
            .chain(&etcd.listen_client_urls)
            .chain(&etcd.listen_metrics_urls);
        for url in urls.filter(|url| !url.host.is_loopback() && !is_wildcard(&url.host)) {
            if let Some(address) = url.host.ip()
                && !self.facts.nodes.is_empty()
                && self.facts.node_with(address).is_none()
            {
                self.observe(
                    Symptom::CannotBind(url.host.clone()),
                    format!("etcd is set to listen on {url}"),
                );
            }
        }
    }
}
