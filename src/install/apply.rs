//! Carries a plan out, and takes it back if the pin does not come to hold.

use std::path::Path;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use super::edit::{self, Journal};
use super::error::{InstallError, cannot};
use super::health::Expected;
use super::method::image_store;
use super::plan::Plan;
use super::request::{InstallRequest, Job};
use super::systemd::{last_journal_lines, systemctl};
use super::{lock, pod};
use crate::config::Mode;
use crate::protection::paths::{LEGACY_COPIES, STATE};
use crate::protection::units;
use crate::route::{self, RouteError};

/// The least time that a rollback gets. kubelet may take 20 s to look, and 30 s to stop a pod.
const ROLLBACK_LIMIT: Duration = Duration::from_secs(60);

/// Checks first, and leaves the node as it was unless the pin holds.
pub(crate) async fn install(job: &Job, request: &InstallRequest) -> Result<(), InstallError> {
    let _lock = lock::take()?;
    let plan = Plan::make(job, request).await?;
    if job.dry_run {
        plan.show(job);
    } else {
        apply_or_roll_back(job, request, &plan).await?;
    }
    if plan.changes_nothing() {
        job.say(Job::UNCHANGED);
    }
    Ok(())
}

async fn apply_or_roll_back(
    job: &Job,
    request: &InstallRequest,
    plan: &Plan,
) -> Result<(), InstallError> {
    let interrupted = interruption()?;
    let mut journal = Journal::default();
    let outcome = tokio::select! {
        outcome = apply(job, request, plan, &mut journal) => outcome,
        () = interrupted => Err(InstallError::Interrupted),
    };
    let cause = match outcome {
        Ok(()) => {
            finish(job, plan);
            return Ok(());
        }
        Err(cause) if plan.changes_nothing() => return Err(cause),
        Err(cause) => Box::new(cause),
    };
    let log = if plan.method.is_pod() { pod::last_log_lines() } else { last_journal_lines() };
    log.iter().for_each(|line| job.say(format_args!("{} said: {line}", plan.method.noun())));
    job.say("rolling back");
    Err(match roll_back(job, request, plan, journal).await {
        Ok(()) => InstallError::RolledBack(cause),
        Err(second) => InstallError::RollbackFailed { cause, second: second.into() },
    })
}

async fn apply(
    job: &Job,
    request: &InstallRequest,
    plan: &Plan,
    journal: &mut Journal,
) -> Result<(), InstallError> {
    // A manifest that names an absent image would stop the old pod and start no new one.
    if let Some(archive) = &plan.image.archive {
        image_store().load(archive, &request.image)?;
        job.say(format_args!("loaded {}", request.image));
    }
    // A pod that stays must know etcd as it is, so the copies are never put back to older ones.
    plan.view.iter().try_for_each(|view| view.write(job.print))?;
    for edit in &plan.edits {
        journal.apply(edit)?;
        job.say(format_args!("wrote {}", edit.path.display()));
    }
    plan.view.iter().try_for_each(|view| view.write_report(Some(&plan.config)))?;
    if !plan.method.is_pod() {
        start_units(job, plan)?;
    }
    if request.wait {
        let noun = plan.method.noun();
        job.say(format_args!("waiting for {noun}"));
        let listeners: Vec<_> = plan.config.listeners.iter().map(|it| it.listen).collect();
        let (method, admin, replaces) = (&plan.method, plan.admin, plan.replaces.clone());
        let faults =
            Expected { method, admin, listeners: &listeners, replaces }.wait(job.timeout).await?;
        faults.iter().for_each(|fault| job.warn(fault));
        job.say(format_args!(
            "{noun} is {}",
            if faults.is_empty() { "ready" } else { "running, but is not ready" }
        ));
    } else if plan.mode() == Some(Mode::Route) && plan.method.is_pod() && !plan.before.process {
        // A service's boot unit has done the same.
        pin_now(job, plan).await?;
    }
    Ok(())
}

async fn pin_now(job: &Job, plan: &Plan) -> Result<(), RouteError> {
    match route::pin(&plan.config).await {
        Ok(pinned) => {
            job.say(format_args!("pinned: {pinned}"));
            pinned.notes.iter().for_each(|note| job.warn(note));
        }
        // The other members' dials are pinned.
        Err(fault @ (RouteError::FromVip { .. } | RouteError::FromRejected { .. })) => {
            job.warn(fault)
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

/// The steps whose failure is no reason to take the pin away.
fn finish(job: &Job, plan: &Plan) {
    if plan.method.is_pod() {
        if let Err(error) = start_units(job, plan) {
            job.warn(format_args!("the pod's copies will not be refreshed: {error}"));
        }
        // An old pod that has not been replaced yet still reads them, and `uninstall` removes them.
        if plan.replaces.is_none() || plan.method.process() != plan.replaces {
            let _ = edit::remove(Path::new(LEGACY_COPIES));
        }
    }
    plan.advice.iter().for_each(|line| job.say(line));
}

fn start_units(job: &Job, plan: &Plan) -> Result<(), InstallError> {
    if plan.changes_units() || !plan.starts.is_empty() {
        systemctl("daemon-reload", &[])?;
    }
    for unit in &plan.starts {
        systemctl("restart", &[unit])?;
        job.say(format_args!("started {unit}"));
    }
    Ok(())
}

async fn roll_back(
    job: &Job,
    request: &InstallRequest,
    plan: &Plan,
    journal: Journal,
) -> Result<(), InstallError> {
    let (before, limit) = (&plan.before, job.timeout.max(ROLLBACK_LIMIT));
    if let Some(manifest) = plan.method.manifest().filter(|_| !before.installed) {
        // The pod goes first: the runtime would make again any folder that it is about to mount.
        edit::remove(&manifest)?;
        pod::wait_gone(limit).await?;
    }
    let started_service = plan.starts.contains(&units::SERVICE);
    for unit in [units::SERVICE, units::BOOT] {
        if started_service && !before.active_units.contains(&unit) {
            // It fails for a unit whose file was never written.
            let _ = systemctl("stop", &[unit]);
        }
    }
    journal.undo()?;
    if plan.changes_units() {
        systemctl("daemon-reload", &[])?;
    }
    let is_the_old_process = plan.replaces.is_some() && plan.method.process() == plan.replaces;
    if started_service && before.installed && !is_the_old_process {
        systemctl("restart", &[units::SERVICE])?;
    }
    if let Some(admin) = before.pinning {
        Expected { method: &plan.method, admin, listeners: &[], replaces: None }
            .wait(limit)
            .await?;
    }
    if !before.copies {
        edit::remove(Path::new(STATE))?;
    }
    if plan.mode() == Some(Mode::Route) && !before.route && !before.installed {
        route::unpin().await?;
    }
    if plan.image.is_new {
        image_store().remove(&request.image)?;
    }
    Ok(())
}

/// Takes over the signals at once, so that none can end the process between two writes.
fn interruption() -> Result<impl Future<Output = ()>, InstallError> {
    let listen = |kind| signal(kind).map_err(cannot("handle signals"));
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let mut hangup = listen(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
