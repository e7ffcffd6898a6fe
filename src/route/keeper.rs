//! Keeps the choice of address, and the route, true to the config and to the node.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use super::answers::Answers;
use super::apply::{self, Applied};
use super::intent::{Intent, Survey};
use super::{RouteError, during, installed_pins};
use crate::config::{Config, Mode};
use crate::node::{Events, Netlink, NodeAddress, PinState, Pins, RouteState};
use crate::telemetry::Telemetry;

/// Events come in bursts, as when a link goes down with its addresses and routes.
const SETTLE: Duration = Duration::from_millis(10);
/// However busy the node's routes are, passes are this far apart, and further if they cost much.
const MIN_GAP: Duration = Duration::from_millis(200);
const MAX_GAP: Duration = Duration::from_millis(600);
const GAP_PER_WORK: u32 = 50;
/// For what the kernel sends no event about, such as a name's new address.
const RECHECK: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);

/// Runs for ever, in every mode, and publishes what it finds.
pub(crate) async fn keep(
    mut config: watch::Receiver<Arc<Config>>,
    state: watch::Sender<PinState>,
    telemetry: Arc<Telemetry>,
) {
    let mut keeper = loop {
        let first = config.borrow_and_update().clone();
        match Keeper::start(first, telemetry.clone()).await {
            Ok(keeper) => break keeper,
            Err(error) => publish(&state, failed(&error)),
        }
        sleep(RETRY).await;
    };
    loop {
        let began = Instant::now();
        let now = keeper.pass().await.unwrap_or_else(|error| match state.borrow().choice.clone() {
            // The listeners go on with the address that they have.
            choice @ Ok(_) => PinState { choice, route: RouteState::Broken(error.to_string()) },
            Err(_) => failed(&error),
        });
        let due = Instant::now() + if now.fault().is_some() { RETRY } else { RECHECK };
        publish(&state, now);

        let earliest = Instant::now() + (began.elapsed() * GAP_PER_WORK).clamp(MIN_GAP, MAX_GAP);
        let reloaded = tokio::select! { Ok(()) = config.changed() => true, () = keeper.events.changed() => false, () = keeper.answers.changed() => false, () = sleep_until(due) => false };
        if !reloaded {
            sleep_until(earliest.max(Instant::now() + SETTLE)).await;
        }
        keeper.reload(&config.borrow_and_update());
    }
}

struct Keeper {
    config: Arc<Config>,
    telemetry: Arc<Telemetry>,
    netlink: Netlink,
    events: Events,
    answers: Answers,
    pins: Pins,
    intents: Vec<Intent>,
    /// This process has been in `route` mode, so the route is its own to remove. Otherwise one
    /// that `sourcepin pin` made is left alone.
    owns_route: bool,
}

impl Keeper {
    async fn start(config: Arc<Config>, telemetry: Arc<Telemetry>) -> Result<Self, RouteError> {
        let netlink = Netlink::connect().map_err(during("open a netlink socket"))?;
        Ok(Self {
            events: Events::subscribe().map_err(during("follow the kernel's events"))?,
            answers: Answers::new(config.resolver.clone()),
            pins: installed_pins(&config, &netlink).await,
            intents: Vec::new(),
            owns_route: false,
            config,
            telemetry,
            netlink,
        })
    }

    fn reload(&mut self, config: &Arc<Config>) {
        if !Arc::ptr_eq(config, &self.config) {
            self.answers.switch_to(config.resolver.clone());
            self.config = config.clone();
        }
    }

    /// Looks at the node afresh and puts right whatever differs.
    async fn pass(&mut self) -> Result<PinState, RouteError> {
        let routing = self.config.outbound_in(Mode::Route).is_some();
        self.owns_route |= routing;
        self.events.follow_routing(routing);
        self.events.forget();
        let addresses =
            self.netlink.addresses().await.map_err(during("read the node's addresses"))?;
        let survey = Survey::take(&self.config, &addresses, self.pins, &self.answers).await;

        let route = match routing {
            true => self.keep_route(&survey, &addresses).await,
            false => self.give_up_route().await,
        };
        self.pins = survey.pins();
        Ok(PinState { choice: survey.choice.map_err(|failure| failure.to_string()), route })
    }

    async fn keep_route(&mut self, survey: &Survey, addresses: &[NodeAddress]) -> RouteState {
        let fault = survey.choice.as_ref().err().map(ToString::to_string);
        let fault = fault.or(survey.refusal.as_ref().map(ToString::to_string));
        // An adopted route is not removed just because a name is slow to resolve.
        let undecided = fault.is_some() && self.answers.are_pending();
        let applied = apply::all(&self.netlink, &survey.intents, addresses, !undecided).await;
        let same_wish = self.intents == survey.intents;
        self.intents.clone_from(&survey.intents);
        match (applied, fault) {
            (Err(error), _) => RouteState::Broken(error.to_string()),
            (Ok(_), Some(fault)) => RouteState::Broken(fault),
            (Ok(applied), None) => {
                if same_wish && applied.iter().any(|family| family.changed) {
                    self.telemetry.metrics.route_repairs.inc();
                }
                RouteState::Holds(Applied::describe(&applied))
            }
        }
    }

    async fn give_up_route(&mut self) -> RouteState {
        self.intents.clear();
        if self.owns_route {
            if let Err(error) = apply::all(&self.netlink, &[], &[], true).await {
                return RouteState::Broken(error.to_string());
            }
            info!("removed the route, since `outbound` is no longer in `route` mode");
            self.owns_route = false;
        }
        RouteState::Off
    }
}

fn failed(error: &RouteError) -> PinState {
    PinState { choice: Err(error.to_string()), route: RouteState::Off }
}

fn publish(state: &watch::Sender<PinState>, now: PinState) {
    if *state.borrow() == now {
        return;
    }
    match (now.fault(), &now.choice, &now.route) {
        (Some(fault), ..) => warn!("not pinned: {fault}"),
        (_, Ok(choice), RouteState::Holds(route)) => info!("pinned {route}; it is {}", choice.why),
        (_, Ok(choice), _) => info!("pinned {}: {}", choice.pins, choice.why),
        (_, Err(_), _) => {}
    }
    state.send_replace(now);
}
